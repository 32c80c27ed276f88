"""Writes and removes files so that a crash leaves either the old file or the new one."""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gpurun.contract.errors import InputError, RunError

_SYNCS_AT_ONCE = 16
_PAUSE_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an OSError inside into a RunError that names the path."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {error.strerror or error}. What was saved before is intact."
        ) from error


def check_output(path: Path, suffixes: Sequence[str], shown: str) -> None:
    """Refuses a user's output file before the work is done. `shown` names it in the message."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{shown}: the name must end in {' or '.join(suffixes)}")
    with writing(path):
        if path.is_dir():
            raise InputError(f"{shown}: that is a folder. Name a file.")
        if not path.parent.is_dir():
            raise InputError(f"{shown}: there is no folder {path.parent}. Make it first.")


class _Change(NamedTuple):
    """A file to sync to the disk, and the rename or removal that follows."""

    to_sync: Path | None = None
    apply: Callable[[], object] = lambda: None


_batch: ContextVar[dict[Path, _Change] | None] = ContextVar("batch", default=None)


@contextmanager
def batched(wanted: bool = True) -> Iterator[None]:
    """Puts off this block's syncs, renames and removals to its end, and keeps their order.

    A disk takes many syncs at once in little more time than one. Until then, files read as before.
    """
    changes: dict[Path, _Change] = {}
    batch = changes if wanted else None
    token = _batch.set(batch)
    try:
        yield
    finally:
        _batch.reset(token)
        _commit(changes)


def _commit(changes: Mapping[Path, _Change]) -> None:
    """Syncs all the files, and then applies the changes in order."""
    try:
        _sync_all(changes)
        for path, change in changes.items():
            with writing(path):
                with_retries(change.apply)
    except BaseException:
        for path in changes:
            _drop_partial(path)
        raise


def _sync_all(changes: Mapping[Path, _Change]) -> None:
    def sync_one(path: Path) -> None:
        unsynced = changes[path].to_sync
        if unsynced:
            with writing(path), unsynced.open("ab") as file:
                os.fsync(file.fileno())

    if len(changes) > 1:
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
            list(pool.map(sync_one, changes))
    else:
        for path in changes:
            sync_one(path)


def with_retries(apply: Callable[[], object]) -> None:
    """Tries a rename or a removal again, as Windows refuses it while another program reads."""
    for pause in _PAUSE_SECONDS:
        with suppress(PermissionError):
            apply()
            return
        time.sleep(pause)
    apply()


def _submit(path: Path, change: _Change) -> None:
    """Commits a change now, or adds it to the batch that is open."""
    changes = _batch.get()
    if changes is None:
        _commit({path: change})
    else:
        # A later change to a file replaces the earlier one, and goes to the end.
        changes.pop(path, None)
        changes[path] = change


def _partial(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def _drop_partial(path: Path) -> None:
    with suppress(OSError):
        _partial(path).unlink(missing_ok=True)


def _is_ours_alone(path: Path) -> bool:
    """Tells whether a file can be written without changing another, such as a linked backup."""
    return not path.is_symlink() and path.stat().st_nlink == 1 and os.access(path, os.W_OK)


@contextmanager
def replacing(path: Path, keep_old_as: Path | None = None) -> Iterator[Path]:
    """Yields a file beside `path` to write, then syncs and renames it.

    The file may exist already, with any content. It is the one that `keep_old_as` would displace,
    so that no file is dropped: Google Drive would keep each in its trash, within the quota.
    """

    def rename() -> None:
        if keep_old_as and path.exists():
            path.replace(keep_old_as)
        _partial(path).replace(path)

    # Without `path`, the kept file is the only whole one.
    if keep_old_as and path.exists():
        with suppress(OSError):
            if _is_ours_alone(keep_old_as):
                keep_old_as.replace(_partial(path))
    try:
        with writing(path):
            yield _partial(path)
    except BaseException:
        # An earlier write in this batch has lost its file too.
        changes = _batch.get()
        if changes:
            changes.pop(path, None)
        _drop_partial(path)
        raise
    _submit(path, _Change(to_sync=_partial(path), apply=rename))


def sync(path: Path) -> None:
    """Syncs a file that was written in place, such as one that is appended to."""
    _submit(path, _Change(to_sync=path))


def remove(path: Path) -> None:
    """Removes a file. It is emptied first, so that it takes no room in a trash."""

    def empty_and_unlink() -> None:
        with suppress(OSError):
            if _is_ours_alone(path):
                os.truncate(path, 0)
        path.unlink(missing_ok=True)

    _submit(path, _Change(apply=empty_and_unlink))


def open_in_place(path: Path) -> BinaryIO:
    """Opens a file to write over, without emptying it. A reader that has mapped it would crash."""
    if path.exists() and _is_ours_alone(path):
        return path.open("r+b")
    path.unlink(missing_ok=True)
    return path.open("wb")


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def json_line(value: Any) -> bytes:
    return (json.dumps(value, allow_nan=False) + "\n").encode()


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json_line(value))
