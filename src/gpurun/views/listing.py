"""Picks and orders the runs that `runs` lists."""

import fnmatch
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gpurun.components import core_parts
from gpurun.config.layers import flatten
from gpurun.contract.errors import InputError, suggest
from gpurun.contract.messages import warn
from gpurun.store import catalog, hints
from gpurun.store.records import STATUSES, RunOrSweep, SweepRecord

ABOUT = ("id", "name", "created", "status", "engine", "steps")


def records_in(root: Path, trials: bool) -> list[RunOrSweep]:
    """Reads the records in a runs folder. With `trials`, a sweep's trials stand in its place."""
    records = _readable_records(root)
    for folder in catalog.half_removed_in(root):
        warn(f"a removal has not ended. To finish it:\n  {hints.command('rm', folder)}")
    if not trials:
        return records
    unfolded: list[RunOrSweep] = []
    for record in records:
        if isinstance(record, SweepRecord):
            unfolded += _trials_of(record)
        else:
            unfolded.append(record)
    return unfolded


def _trials_of(sweep: SweepRecord) -> list[RunOrSweep]:
    """Reads a sweep's trials, each with the sweep's tags beside its own."""
    trials = _readable_records(Path(sweep.path))
    for trial in trials:
        trial.tags = list(dict.fromkeys([*sweep.tags, *trial.tags]))
    return trials


def _readable_records(root: Path) -> list[RunOrSweep]:
    records, problems = catalog.listing(root)
    for problem in problems:
        warn(f"left out: {problem}")
    return records


def select(
    records: list[RunOrSweep],
    name: str | None,
    status: str | None,
    tags: Sequence[str],
    wanted: Mapping[str, Any],
    sort: str | None,
    reverse: bool,
    limit: int | None,
) -> list[RunOrSweep]:
    """Filters and orders the records. `limit` keeps the newest, or the first in `sort`'s order."""
    if limit is not None and (type(limit) is not int or limit < 0):
        raise InputError(f"give a number of runs, not {limit!r}", key="limit")
    if status and status not in STATUSES:
        raise InputError(f"there is no status {status!r}. {suggest(status, STATUSES)}")
    _check_keys(records, [key for key in (*wanted, sort) if key])
    if name:
        records = [record for record in records if fnmatch.fnmatchcase(record.name, name)]
    if status is not None:
        records = [record for record in records if record.status == status]
    records = [record for record in records if all(tag in record.tags for tag in tags)]
    for key, value in wanted.items():
        records = [record for record in records if fields(record).get(key) == value]
    if sort:
        return _sorted(records, sort, reverse)[:limit]
    newest_first = records[::-1][:limit]
    if reverse:
        return newest_first
    return newest_first[::-1]


def _check_keys(records: list[RunOrSweep], keys: list[str]) -> None:
    """Refuses a key that no run has, which is probably mistyped."""
    if not records or not keys:
        return
    known: set[str] = set()
    for record in records:
        known.update(fields(record))
    for key in keys:
        if key not in known:
            raise InputError(f"no run has {key!r}. {suggest(key, known)}")


def fields(record: RunOrSweep) -> dict[str, Any]:
    """Returns what a record can be filtered and sorted by, with its settings by dotted key."""
    about = {key: getattr(record, key, None) for key in ABOUT}
    about["seconds"] = record.seconds.total
    labels = {"tags": record.tags, "note": record.note}
    if isinstance(record, SweepRecord):
        return about | labels
    if record.variant:
        about["variant"] = record.variant
    # The first `about` puts its keys in front, and the second makes its values win.
    return about | dict(record.metrics) | flatten(record.experiment) | about | labels


def _sorted(records: list[RunOrSweep], key: str, reverse: bool) -> list[RunOrSweep]:
    """Sorts by a field, with a metric's best first. Runs that lack it come last either way."""
    if _is_higher_better(key):
        reverse = not reverse
    with_value = []
    without_value = []
    for record in records:
        value = fields(record).get(key)
        if value is None:
            without_value.append(record)
        else:
            with_value.append((_sort_key(value), record))
    with_value.sort(key=lambda pair: pair[0], reverse=reverse)
    return [record for _, record in with_value] + without_value


def _is_higher_better(key: str) -> bool:
    """Goes by the core's metrics alone, since listing runs loads no plugin."""
    names = [metric.name for metric in core_parts.gpurun_metrics() if metric.direction == "max"]
    return any(key.endswith(f"_{name.replace('-', '_')}") for name in names)


def _sort_key(value: Any) -> tuple[int, Any]:
    """Puts numbers first, and compares everything else as text."""
    if isinstance(value, int | float):
        return 0, value
    return 1, str(value)
