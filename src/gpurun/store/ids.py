"""The folder of a run or a sweep whose id is chosen before it starts."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpurun.contract import spelling
from gpurun.contract.errors import InputError
from gpurun.store import catalog, locks, saving
from gpurun.usercode import copies

CLAIM = ".claim"
"""A subfolder, made before all else. It shows that a folder without a record is gpurun's."""
_LONGEST = 80
_SAFE = re.compile(r"\w([\w.-]*[\w-])?", re.ASCII)
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def check(run_id: object) -> str:
    """Returns the id. Refuses one that some system has no folder for, or that RUN misreads."""
    problem = _problem_with(run_id)
    if problem:
        raise InputError(f"{run_id!r:.100} {problem}").at(spelling.name("id"))
    return str(run_id)


def _problem_with(run_id: object) -> str | None:
    if not isinstance(run_id, str):
        return 'is not text. Give a name such as "baseline".'
    if len(run_id) > _LONGEST or not _SAFE.fullmatch(run_id):
        return (
            f"cannot name a folder. Use up to {_LONGEST} of a-z, A-Z, 0-9, _, - and dots, "
            "with no dot or - at the start and no dot at the end."
        )
    if _WINDOWS_DEVICE.fullmatch(run_id):
        return "cannot name a folder on Windows, where it is a device. Choose another."
    if run_id.lower() == "last":
        return "stands for the latest run. Choose another."
    sweep, _, number = run_id.rpartition(".")
    if sweep and number.isdecimal():
        return f"would be read as trial {number} of a sweep {sweep!r}. Write {sweep}_{number}."
    return None


def find(root: Path, run_id: str) -> Path | None:
    """Returns the folder of the run or the sweep with this id, or None if that is yet to start.

    Refuses a folder that holds anything else. Writes nothing.
    """
    folder = root / run_id
    try:
        # Listed first, since another process may be filling it: first with CLAIM, last a record.
        names = {path.name for path in folder.iterdir()}
    except OSError:
        if not (folder.is_symlink() or folder.exists()):
            return None
        raise _not_a_run(folder) from None
    if catalog.holds_record(folder):
        return folder
    if folder.is_symlink() or (names and CLAIM not in names):
        raise _not_a_run(folder)
    if any(name.endswith((".safetensors", ".jsonl")) for name in names):
        raise InputError(f"{folder} has trained, and has lost its record. Choose another id.")
    return None


def _not_a_run(folder: Path) -> InputError:
    return InputError(f"{folder} exists, and is not a run. Move it, or choose another id.")


@contextmanager
def claim(root: Path, run_id: str) -> Iterator[Path]:
    """Makes the folder for a new run or sweep, which no other process can claim during the block.

    Call it once the input has been checked, and write the record inside the block. The folder's own
    lock is left to the caller.
    """
    folder = root / run_id
    started = InputError(
        f"another process has just started {run_id}. Wait for it, or choose another id."
    )
    if find(root, run_id):
        raise started
    with catalog.making_a_folder_in(root):
        (folder / CLAIM).mkdir(parents=True, exist_ok=True)
    try:
        lock = locks.acquire(folder / CLAIM)
    except InputError:
        raise started from None
    try:
        if catalog.holds_record(folder):
            raise started
        _drop_first_files(folder)
        yield folder
    finally:
        lock.release()


def _drop_first_files(folder: Path) -> None:
    """Removes the copies that a killed start has left, which a resume would take for the run's."""
    with saving.writing(folder):
        for copy in (*copies.copies_in(folder), folder / "live", folder / "files"):
            if copy.is_dir() and not copy.is_symlink():
                shutil.rmtree(copy)
