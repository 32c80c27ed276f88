"""Keeps tags.json: a run's or a sweep's tags and note, once the user has changed them.

It overrides those in the record. No process that trains writes it, so none can undo a change.
"""

from contextlib import suppress
from pathlib import Path

from gpurun.contract import secrets
from gpurun.contract.errors import InputError
from gpurun.contract.messages import warn
from gpurun.store import files, saving
from gpurun.store.records import FolderRecord, Record

FILE = "tags.json"
LOCK = "tags.lock"


class Tags(Record):
    """tags.json."""

    format: int
    tags: list[str]
    note: str | None


def read(folder: Path) -> Tags | None:
    """Returns the changed tags and note, or None if they are still the record's."""
    path = folder / FILE
    with suppress(OSError):
        if path.exists():
            return Tags.checked(files.read_json(path), path)
    return None


def write(folder: Path, tags: list[str], note: str | None) -> None:
    """Stores the tags and the note. The caller holds LOCK."""
    stored = Tags(format=files.FORMAT, tags=tags, note=note)
    saving.write_json(folder / FILE, secrets.masked(stored.as_json()))


def bring_up_to_date(record: FolderRecord) -> None:
    """Gives a record its changed tags and note. A damaged file must not close the run."""
    try:
        changed = read(Path(record.path))
    except InputError as error:
        warn(f"{error}. The run has its earlier tags and note.")
        return
    if changed:
        record.tags = changed.tags
        record.note = changed.note
