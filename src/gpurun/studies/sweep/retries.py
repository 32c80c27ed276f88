"""Readies a trial's folder for another try."""

import itertools
from contextlib import suppress

from gpurun.contract.errors import Error
from gpurun.store import locks, saving
from gpurun.store.folder import RunFolder

# A worker of a killed sweep may still be saving the trial.
LOCK_WAIT_SECONDS = 30
SHELF = "set-aside"


def forget_failure(folder: RunFolder) -> None:
    """The trial will go on from its checkpoint. A damaged folder shows its fault again then."""
    with suppress(Error):
        if folder.exists() and (record := folder.record()).status == "failed":
            record.status, record.error = "interrupted", None
            folder.write_record(record)


def set_aside(folder: RunFolder) -> None:
    """The trial will begin anew. What it had is kept, where the sweep does not look."""
    if folder.path.exists():
        locks.acquire(folder.path, LOCK_WAIT_SECONDS).release()
        shelf = folder.path.parent / SHELF
        places = (shelf / f"{folder.path.name}-{number}" for number in itertools.count(1))
        with saving.writing(folder.path):
            shelf.mkdir(exist_ok=True)
            folder.path.rename(next(place for place in places if not place.exists()))
