"""Picks and orders the runs that `runs` lists."""

import fnmatch
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpurun.config.source import flatten
from gpurun.contract.errors import InputError, suggest
from gpurun.contract.messages import warn
from gpurun.store import catalog
from gpurun.store.records import STATUSES, RunRecord, SweepRecord

Listed = RunRecord | SweepRecord

ABOUT = ("id", "name", "created", "status", "engine", "steps")


def records_in(root: Path, trials: bool) -> list[Listed]:
    """With `trials`, a sweep's trials stand in its place."""
    records, problems = catalog.listing(root)
    if trials:
        unfolded = []
        for record in records:
            is_sweep = isinstance(record, SweepRecord)
            found = catalog.listing(Path(record.path)) if is_sweep else ([record], [])
            unfolded += found[0]
            problems += found[1]
        records = unfolded
    for problem in problems:
        warn(f"left out: {problem}")
    return records


def select(
    records: list[Listed],
    name: str | None,
    status: str | None,
    wanted: Mapping[str, Any],
    sort: str | None,
    reverse: bool,
    limit: int | None,
) -> list[Listed]:
    if status and status not in STATUSES:
        raise InputError(f"there is no status {status!r}. {suggest(status, STATUSES)}")
    if records and (wanted or sort):
        known = {key for record in records for key in fields(record)}
        if unknown := next((key for key in (*wanted, sort) if key and key not in known), None):
            raise InputError(f"no run has {unknown!r}. {suggest(unknown, known)}")
    records = [
        record
        for record in records
        if (not name or fnmatch.fnmatchcase(record.name, name))
        and status in (None, record.status)
        and all(fields(record).get(key) == value for key, value in wanted.items())
    ]
    return _sorted(records, sort, reverse)[:limit]


def fields(record: Listed) -> dict[str, Any]:
    about = {key: getattr(record, key, None) for key in ABOUT}
    about["seconds"] = record.seconds.total
    if isinstance(record, SweepRecord):
        return about
    return about | dict(record.metrics) | flatten(record.experiment) | about


def _sorted(records: list[Listed], key: str | None, reverse: bool) -> list[Listed]:
    """Runs that lack the key come last either way."""
    if not key:
        return records[::-1] if reverse else records
    reverse ^= key.endswith(("_accuracy", "_macro_f1", "_r2", "_auc"))
    valued = [(fields(record).get(key), record) for record in records]
    present = sorted(
        (pair for pair in valued if pair[0] is not None),
        key=lambda pair: (0, pair[0]) if isinstance(pair[0], int | float) else (1, str(pair[0])),
        reverse=reverse,
    )
    return [record for _, record in present] + [r for value, r in valued if value is None]
