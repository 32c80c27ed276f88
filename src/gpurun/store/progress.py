"""Keeps progress.json, in which a running run says how far it is between its checkpoints.

The file is for showing, and a resume never reads it. So it is not synced, and a fault in writing or
reading it is passed over.
"""

import math
import platform
import time
from contextlib import suppress
from pathlib import Path

from gpurun.contract.errors import Error
from gpurun.store import files, saving
from gpurun.store.records import Metrics, Record, RunProgress, RunRecord, Seconds, Whole

FILE = "progress.json"

_SHORTEST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 60.0
_PAUSE_PER_WRITING_TIME = 200
_FRESH_SECONDS = 2 * _LONGEST_PAUSE_SECONDS
_MAX_BYTES = 1 << 20


class Update(Record):
    """progress.json: the latest values of the record's fields of the same names."""

    epochs: Whole
    steps: Whole
    metrics: Metrics
    seconds: Seconds
    progress: RunProgress
    format: int
    host: str
    written_at: float
    """In seconds since 1970."""


class Timer:
    """Says when to write again: after a second, or later if the disk is slow."""

    def __init__(self) -> None:
        self._due_at = -math.inf

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def restart(self, writing_seconds: float) -> None:
        pause = max(_SHORTEST_PAUSE_SECONDS, _PAUSE_PER_WRITING_TIME * writing_seconds)
        self._due_at = time.monotonic() + min(pause, _LONGEST_PAUSE_SECONDS)


def write(
    folder: Path, epochs: int, steps: int, metrics: Metrics, seconds: Seconds, progress: RunProgress
) -> None:
    """Writes the update in place, since each replaced file would go to Google Drive's trash."""
    with suppress(OSError, ValueError):
        update = Update(
            format=files.FORMAT,
            epochs=epochs,
            steps=steps,
            metrics=metrics,
            seconds=seconds,
            progress=progress,
            host=platform.node(),
            written_at=time.time(),
        )
        line = saving.json_line(update.as_json())
        with saving.open_in_place(folder / FILE) as file:
            file.write(line)
            file.truncate()


def remove(folder: Path) -> None:
    with suppress(Error, OSError):
        if (folder / FILE).exists():
            saving.remove(folder / FILE)


def _read(folder: Path) -> Update | None:
    path = folder / FILE
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                # The end of a longer update may follow, until the writer has cut it off.
                update = Update.model_validate(files.parse_json(file.readline(_MAX_BYTES)))
            if update.format == files.FORMAT:
                return update
    return None


def _is_fresh_from_elsewhere(update: Update) -> bool:
    """Whether another machine has just written it. Not every shared disk shows that one's lock."""
    is_fresh = abs(time.time() - update.written_at) < _FRESH_SECONDS
    return is_fresh and update.host != platform.node()


def bring_up_to_date(record: RunRecord) -> None:
    """Adds to a running or a killed run's record what it has done since that was written."""
    if record.status not in ("running", "interrupted"):
        return
    update = _read(Path(record.path))
    if not update:
        return
    record.steps = max(record.steps, update.steps)
    if update.seconds.total >= record.seconds.total:
        record.epochs = update.epochs
        record.metrics = update.metrics
        record.seconds = update.seconds
    if _is_fresh_from_elsewhere(update):
        record.status = "running"
    if record.status == "running":
        record.progress = update.progress
