"""Shares a machine's devices among gpurun's processes, whoever has started them.

A process holds a device by locking one of its seats, which are empty files in a folder that all
users have. The system frees a lock when its process ends. The locks only guide a choice, so one
that cannot be had never stops a run.

filelock does not fit here: it opens its file to write, which another user's file does not allow.
"""

import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_SEATS = 64
_PATIENCE_SECONDS = 5.0
_POLL_SECONDS = 0.005
# Another user may have put a link or a pipe in a seat's place.
_TO_READ = os.O_RDONLY | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)

_open_descriptors: set[int] = set()


def _close_in_child() -> None:
    """Keeps a forked process, such as a DataLoader's worker, from holding its parent's locks."""
    while _open_descriptors:
        os.close(_open_descriptors.pop())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_in_child)


@contextmanager
def holding_one(identities: Sequence[str], may_take: Callable[[str], bool]) -> Iterator[int]:
    """Holds the first of the devices that the fewest processes hold, and yields its position.

    A device for which `may_take` is false is taken only if all are such.
    """
    with ExitStack() as held:
        with _taking_turns():
            by_holders = sorted(identities, key=_count_holders)
            chosen = next(filter(may_take, by_holders), by_holders[0])
            _take_a_seat(chosen, held)
        yield identities.index(chosen)


@contextmanager
def _taking_turns() -> Iterator[None]:
    """Lets one process choose at a time. One that was suspended in its turn is waited out."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with ExitStack() as turn:
        descriptors = (_open(path, turn, create=True) for path in _seats("the turn"))
        descriptor = next((each for each in descriptors if each is not None), None)
        while descriptor is not None and _is_locked(descriptor) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        yield


def _count_holders(identity: str) -> int:
    count = 0
    for path in _seats(identity):
        with ExitStack() as look:
            descriptor = _open(path, look)
            if descriptor is not None and _is_locked(descriptor):
                count += 1
    return count


def _take_a_seat(identity: str, held: ExitStack) -> None:
    for path in _seats(identity):
        with ExitStack() as seat:
            descriptor = _open(path, seat, create=True)
            if descriptor is not None and not _is_locked(descriptor):
                held.enter_context(seat.pop_all())
                return


def _seats(identity: str) -> list[Path]:
    """Returns a device's files. They have no folder of their own, which one user would own."""
    digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
    folder = _folder()
    return [folder / f"gpurun-{digest}-{number}.lock" for number in range(_SEATS)]


def _folder() -> Path:
    """Returns the folder for the locks. It is not TMPDIR, which differs between users and jobs."""
    given = os.environ.get("GPURUN_LOCK_DIR")
    if given:
        return Path(given).expanduser()
    if sys.platform == "win32":
        return Path(os.environ.get("PROGRAMDATA", "C:/ProgramData"))
    return Path("/tmp")


def _open(path: Path, cleanup: ExitStack, create: bool = False) -> int | None:
    """Opens a file until the cleanup, which frees its lock. Returns None if that is not allowed."""
    if create:
        _create(path)
    try:
        descriptor = os.open(path, _TO_READ)
    except OSError:
        return None
    _open_descriptors.add(descriptor)
    cleanup.callback(_close, descriptor, os.getpid())
    return descriptor


def _create(path: Path) -> None:
    """Makes an empty file that every user can open, unless something has its name."""
    with suppress(OSError), path.open("xb") as file:
        if sys.platform != "win32":
            os.fchmod(file.fileno(), 0o644)


def _close(descriptor: int, opened_by: int) -> None:
    if opened_by == os.getpid():
        _open_descriptors.discard(descriptor)
        os.close(descriptor)


def _is_locked(descriptor: int) -> bool:
    """Tells whether another has the file's lock. If not, this descriptor has it from now on."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    except OSError:
        # This file system has no locks.
        return False
    return False
