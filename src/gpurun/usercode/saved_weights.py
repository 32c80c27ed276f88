"""Keeps a file that is being imported from overwriting weights that were saved earlier."""

import builtins
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from gpurun.usercode.patching import wrapping

# torch's files, pickles and safetensors all begin with their tensors' names.
_SIGNS_OF_WEIGHTS = re.compile(rb"\.weight|_forward_hooks|torch\._utils.*_metadata", re.DOTALL)
_BYTES_TO_READ = 2**20


@contextmanager
def sparing_saved_weights() -> Iterator[None]:
    """Sends a write to a file of weights elsewhere, from where the block can read it back."""
    with ExitStack() as undo:
        diversions = _Diversions(undo)
        undo.enter_context(wrapping(builtins, "open", diversions.open))
        undo.enter_context(wrapping(torch, "save", diversions.save))
        undo.enter_context(wrapping(safetensors.torch, "save_file", diversions.save_file))
        yield


class _Diversions:
    """Stands in for the functions that write and read files. They keep their parameters' names."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._scratch_files: dict[Path, Path] = {}

    def open(
        self, open: Callable[..., Any], file: Any, mode: str = "r", *rest: Any, **named: Any
    ) -> Any:
        if "w" in mode and "b" in mode:
            file = self._to_write(file)
        elif self._scratch_files and isinstance(file, str | os.PathLike):
            file = self._scratch_files.get(Path(file).resolve(), file)
        return open(file, mode, *rest, **named)

    def save(self, save: Callable[..., None], obj: Any, f: Any, *rest: Any, **named: Any) -> None:
        save(obj, self._to_write(f), *rest, **named)

    def save_file(
        self, save: Callable[..., None], tensors: Any, filename: Any, *rest: Any, **named: Any
    ) -> None:
        save(tensors, self._to_write(filename), *rest, **named)

    def _to_write(self, file: Any) -> Any:
        """Returns the file, or a scratch one if that holds weights."""
        if not isinstance(file, str | os.PathLike):
            return file
        path = Path(file).resolve()
        if path not in self._scratch_files and _holds_weights(path):
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory())
            self._scratch_files[path] = Path(folder, path.name)
        return self._scratch_files.get(path, file)


def _holds_weights(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_SIGNS_OF_WEIGHTS.search(file.read(_BYTES_TO_READ)))
