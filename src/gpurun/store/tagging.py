"""Changes a run's or a sweep's tags and note."""

from collections.abc import Sequence
from pathlib import Path

from gpurun.config.settings import LONGEST_TAG
from gpurun.contract import secrets, spelling
from gpurun.contract.errors import InputError, suggest
from gpurun.store import catalog, locks, tags
from gpurun.store.records import RunRecord, SweepRecord

_WAIT_SECONDS = 30


def change(
    folder: Path, names: Sequence[str], remove: bool, note: str | None
) -> RunRecord | SweepRecord:
    """Adds or removes tags and sets the note, and returns the record. An empty note is none."""
    _check(names, remove, note)
    record = catalog.read(folder)
    if not names and note is None:
        return record
    with locks.turn_at(folder / tags.LOCK, _WAIT_SECONDS):
        try:
            current = tags.read(folder) or record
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
        tags.write(folder, new_tags, note or None)
        return catalog.read(folder)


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
