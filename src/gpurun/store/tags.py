"""Keeps tags.json: a run's or a sweep's tags and note, once the user has changed them.

It overrides those in the record. No process that trains writes it, so none can undo a change.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpurun.config.settings import LONGEST_TAG
from gpurun.contract import secrets, spelling
from gpurun.contract.errors import InputError, suggest
from gpurun.contract.messages import warn
from gpurun.store import files, locks, saving
from gpurun.store.records import FolderRecord, Record

FILE = "tags.json"
LOCK = "tags.lock"

_WAIT_SECONDS = 30


class Tags(Record):
    """tags.json."""

    format: int
    tags: list[str]
    note: str | None


def _read(folder: Path) -> Tags | None:
    """Returns the changed tags and note, or None if they are still the record's."""
    path = folder / FILE
    with suppress(OSError):
        if path.exists():
            return Tags.checked(files.read_json(path), path)
    return None


def bring_up_to_date(record: FolderRecord) -> None:
    """Gives a record its changed tags and note. A damaged file must not close the run."""
    try:
        changed = _read(Path(record.path))
    except InputError as error:
        warn(f"{error}. The run has its earlier tags and note.")
        return
    if changed:
        record.tags = changed.tags
        record.note = changed.note


def change_tags(record: FolderRecord, names: Sequence[str], remove: bool, note: str | None) -> None:
    """Adds or removes tags and sets the note, on disk and in the record. An empty note is none."""
    _check(names, remove, note)
    if not names and note is None:
        return
    folder = Path(record.path)
    with locks.turn_at(folder / LOCK, _WAIT_SECONDS):
        try:
            current = _read(folder) or record
        except InputError as error:
            error.add_line("Mend or delete that file first.")
            raise
        names = secrets.masked(list(names))
        if remove:
            new_tags = _without(current.tags, names, record.id)
        else:
            new_tags = list(dict.fromkeys([*current.tags, *names]))
        if note is None:
            note = current.note
        changed = Tags(format=files.FORMAT, tags=new_tags, note=note or None)
        saving.write_json(folder / FILE, secrets.masked(changed.as_json()))
        bring_up_to_date(record)


def _check(names: Sequence[object], remove: bool, note: object) -> None:
    for name in names:
        if not (isinstance(name, str) and name.strip() and len(name) <= LONGEST_TAG):
            raise InputError(f"{name!r:.60} is no tag. Give 1 to {LONGEST_TAG} characters.")
    if not isinstance(note, str | None):
        raise InputError(f"{note!r:.60} is no note. Give a text.")
    if remove and not names:
        clear = spelling.option("note", '""')
        raise InputError(f"name the tags to remove. {clear} removes the note.")


def _without(present: Sequence[str], names: Sequence[str], run_id: str) -> list[str]:
    for name in names:
        if name not in present:
            raise InputError(f"{run_id} has no tag {name!r}. {suggest(name, present)}")
    return [name for name in present if name not in names]
