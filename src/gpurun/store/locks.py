"""A folder's lock says that a process is at work in it. The system frees it when that dies."""

from pathlib import Path
from typing import TYPE_CHECKING

from gpurun.contract.errors import InputError
from gpurun.store.saving import writing

if TYPE_CHECKING:
    from filelock import BaseFileLock


def _lock(folder: Path) -> "BaseFileLock":
    from filelock import FileLock

    return FileLock(folder / "lock", thread_local=False)


def acquire(folder: Path, wait_seconds: float = 1.0) -> "BaseFileLock":
    """Takes a folder's lock. The short wait outlasts another process's `is_held`."""
    lock = _lock(folder)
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
    if not (folder / "lock").is_file():
        return False
    try:
        with _lock(folder).acquire(timeout=0):
            return False
    except TimeoutError:
        return True
    except OSError:
        return False
