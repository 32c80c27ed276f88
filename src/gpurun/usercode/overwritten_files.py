"""Puts back the user's files that a script overwrites or deletes while it is imported.

A script that is stopped early would not get to write its logs and its weights again.
"""

import builtins
import io
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
import torch

from gpurun.contract.messages import warn
from gpurun.usercode.libraries import is_installed
from gpurun.usercode.patching import wrapping

# The functions that replace or remove a file, with that argument's position and name.
_DESTRUCTIVE = (
    (os, "remove", 0, "path"),
    (os, "unlink", 0, "path"),
    (shutil, "rmtree", 0, "path"),
    (torch, "save", 1, "f"),
    (torch.jit._script.RecursiveScriptModule, "save", 1, "f"),
    (safetensors.torch, "save_file", 1, "filename"),
)
# torch's files, pickles and safetensors all begin with their tensors' names.
_SIGNS_OF_WEIGHTS = re.compile(rb"\.weight|_forward_hooks|torch\._utils.*_metadata", re.DOTALL)
_BYTES_TO_READ = 2**20
_is_watching = ContextVar("is_watching", default=True)


@contextmanager
def _unwatched() -> Iterator[None]:
    """Hides gpurun's own copying, also from the import that this one may be inside."""
    token = _is_watching.set(False)
    try:
        yield
    finally:
        _is_watching.reset(token)


class Originals:
    """Copies each file or folder aside before the script changes it, and at the end keeps one.

    The new one stays if the file was not stopped, or has read it back, as with a cache of its data.
    Weights always go back.
    """

    def __init__(self) -> None:
        self.has_begun_training = False
        """From then on the script writes only results, which are all undone."""
        self._copies: dict[Path, Path] = {}
        self._new: set[Path] = set()
        self._results: set[Path] = set()
        self._read: set[Path] = set()
        """What the script has changed and then read: a file, or a folder with that file in it."""
        self._locks = ExitStack()
        self._lock_file = Path(tempfile.gettempdir(), f"gpurun-import-{Path.home().name}.lock")

    @contextmanager
    def kept(self) -> Iterator[None]:
        with self._locks, ExitStack() as undo:
            undo.callback(self._put_back)
            for module in (builtins, io):
                undo.enter_context(wrapping(module, "open", self._open))
            for function in ("open", "mkdir"):
                undo.enter_context(wrapping(os, function, self._make))
            for function in ("rename", "replace"):
                undo.enter_context(wrapping(os, function, self._move))
            for owner, function, position, name in _DESTRUCTIVE:
                undo.enter_context(wrapping(owner, function, partial(self._change, position, name)))
            yield

    def _open(
        self, open: Callable[..., Any], file: Any, mode: str = "r", *rest: Any, **named: Any
    ) -> Any:
        if set(mode) & set("wax+"):
            self._keep(file)
        elif self._copies and _is_watching.get() and isinstance(file, str | os.PathLike):
            path = Path(file).resolve()
            self._read |= self._copies.keys() & {path, *path.parents}
        return open(file, mode, *rest, **named)

    def _make(self, make: Callable[..., Any], path: Any, *rest: Any, **named: Any) -> Any:
        """Notes a folder or a temporary file that the script makes, and so may remove again."""
        is_a_path = isinstance(path, str | os.PathLike) and not named.get("dir_fd")
        if is_a_path and not Path(path).exists():
            self._keep(path)
        return make(path, *rest, **named)

    def _move(self, move: Callable[..., None], src: Any, dst: Any, **named: Any) -> None:
        """Keeps the file that is replaced. If that may be undone, the moved one is kept too."""
        self._keep(dst)
        is_a_path = isinstance(dst, str | os.PathLike)
        if is_a_path and Path(dst).resolve() in self._copies.keys() | self._results:
            self._keep(src)
        move(src, dst, **named)

    def _change(
        self, position: int, name: str, change: Callable[..., Any], /, *args: Any, **named: Any
    ) -> Any:
        # rmtree, whose folder has been kept, removes each file by its bare name.
        if named.get("dir_fd") is None:
            self._keep(args[position] if position < len(args) else named.get(name))
        return change(*args, **named)

    def _keep(self, file: Any) -> None:
        if not _is_watching.get() or not isinstance(file, str | os.PathLike):
            return
        path = Path(file).resolve()
        is_known = any(each in self._copies or each in self._new for each in (path, *path.parents))
        if _is_a_librarys(path):
            return
        is_new = not path.exists()
        if self.has_begun_training and (is_new or path in self._copies or not is_known):
            self._results.add(path)
        if is_new:
            self._new.add(path)
        elif not is_known and (path.is_file() or path.is_dir()):
            self._copy_aside(path)

    @_unwatched()
    def _copy_aside(self, path: Path) -> None:
        # Or a sweep's other worker could take this one's new file for the user's.
        self._locks.enter_context(filelock.FileLock(self._lock_file, is_singleton=True))
        copy = path.with_name(f".{path.name}.{uuid.uuid4().hex[:6]}.gpurun-kept")
        if path.is_dir():
            shutil.copytree(path, copy, symlinks=True)
        else:
            shutil.copy2(path, copy)
        self._copies[path] = copy

    @_unwatched()
    def _put_back(self) -> None:
        """Removes the script's results, and restores each file unless the new one may be data."""
        for path in self._results & self._new:
            # Not a folder, in which another program may be at work by now.
            if path.is_file():
                path.unlink()
        # A Dataset reads the files of its folder one at a time, and has not got to most of them.
        kinds_read = {
            (path.parent, path.suffix) for path in self._read if path.parent != Path.cwd()
        }
        for path, copy in reversed(self._copies.items()):
            is_read = path in self._read or (path.parent, path.suffix) in kinds_read
            may_be_data = not self.has_begun_training or (is_read and path not in self._results)
            try:
                if may_be_data and not _holds_weights(copy):
                    _remove(copy)
                else:
                    _remove(path)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    copy.replace(path)
            except OSError as error:
                warn(f"The script has changed {path}. It is kept as {copy}: {error.strerror}.")


def _is_a_librarys(path: Path) -> bool:
    """Whether it lies among the installed libraries, or in a hidden folder such as ~/.cache."""
    outside = set(path.parents) - {Path.cwd(), *Path.cwd().parents}
    return is_installed(str(path)) or any(folder.name.startswith(".") for folder in outside)


def _holds_weights(path: Path) -> bool:
    if path.is_dir():
        return any(map(_holds_weights, path.iterdir()))
    with path.open("rb") as file:
        return bool(_SIGNS_OF_WEIGHTS.search(file.read(_BYTES_TO_READ)))


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
