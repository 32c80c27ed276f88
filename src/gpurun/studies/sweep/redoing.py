"""Readies a trial's folder for another try."""

import shutil
from contextlib import suppress

from gpurun.contract.errors import Error
from gpurun.store import locks, saving
from gpurun.store.folder import RunFolder

# A worker of a killed sweep may still be saving the trial.
LOCK_WAIT_SECONDS = 30


def forget_failure(folder: RunFolder) -> None:
    """The trial will go on from its checkpoint. A damaged folder shows its fault again then."""
    with suppress(Error):
        if folder.exists() and (record := folder.record()).status == "failed":
            record.status, record.error = "interrupted", None
            folder.write_record(record)


def discard(folder: RunFolder) -> None:
    """The trial will begin anew."""
    if folder.path.exists():
        locks.acquire(folder.path, LOCK_WAIT_SECONDS).release()
        with saving.writing(folder.path):
            shutil.rmtree(folder.path)
