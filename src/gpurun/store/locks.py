"""A folder's lock says that a process is at work in it. The system frees it when that dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from gpurun.contract.errors import InputError, RunError
from gpurun.store.saving import writing

if TYPE_CHECKING:
    from filelock import BaseFileLock


FILE = "lock"


def _lock(path: Path) -> "BaseFileLock":
    from filelock import FileLock

    # Older releases of filelock would empty the file that it leads to.
    if path.is_symlink():
        raise InputError(f"{path} is a link, which a lock cannot be. Delete it.")
    return FileLock(path, thread_local=False)


def acquire(folder: Path, wait_seconds: float = 1.0) -> "BaseFileLock":
    """Takes a folder's lock. The short wait outlasts another process's `is_held`."""
    lock = _lock(folder / FILE)
    with writing(folder):
        try:
            lock.acquire(timeout=wait_seconds)
        except TimeoutError:
            raise InputError(
                f"{folder.name} is running in another process. Wait for it, or stop it first."
            ) from None
    return lock


def is_held(folder: Path) -> bool:
    """Tells whether some process has the folder's lock, by trying to take it."""
    path = folder / FILE
    if not path.is_file() or path.is_symlink():
        return False
    try:
        with _lock(path).acquire(timeout=0):
            return False
    except TimeoutError:
        return True
    except OSError:
        return False


@contextmanager
def turn_at(path: Path, wait_seconds: float) -> Iterator[None]:
    """Holds a lock that processes take in turns, each for a moment."""
    lock = _lock(path)
    with writing(path):
        try:
            lock.acquire(timeout=wait_seconds)
        except TimeoutError:
            raise RunError(f"another process holds {path}. Wait for it, or stop it.") from None
    try:
        yield
    finally:
        lock.release()
