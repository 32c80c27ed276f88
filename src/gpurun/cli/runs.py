import fnmatch
from pathlib import Path
from typing import Any

import click

from gpurun.cli import common
from gpurun.contract.errors import InputError, suggest
from gpurun.store.records import RunRecord, SweepRecord
from gpurun.views import text

Listed = RunRecord | SweepRecord

STATUSES = ("running", "finished", "interrupted", "failed")


@common.command
@click.option("--name", metavar="PATTERN", help="Only runs with this name; * matches anything.")
@click.option("--status", type=click.Choice(STATUSES), help="Only runs in this state.")
@click.option("--where", multiple=True, metavar="KEY=VALUE", help="Only runs with this setting.")
@click.option("--sort", metavar="KEY", help="A metric (best first), a setting or `seconds`.")
@click.option("--reverse", is_flag=True, help="The other way round.")
@click.option("--limit", type=click.IntRange(1), help="Only the first so many.")
@click.option("--trials", is_flag=True, help="List a sweep's trials in its place.")
@common.csv_option
def command(
    call: common.Call,
    name: str | None,
    status: str | None,
    where: tuple[str, ...],
    sort: str | None,
    reverse: bool,
    limit: int | None,
    trials: bool,
    as_csv: bool,
) -> None:
    """List the runs, oldest first. A sweep is one line."""
    from gpurun.experiment.source import parse_settings
    from gpurun.store import catalog
    from gpurun.views import runs

    records, problems = catalog.listing(call.runs_dir)
    if trials:
        unfolded = []
        for record in records:
            is_sweep = isinstance(record, SweepRecord)
            found = catalog.listing(Path(record.path)) if is_sweep else ([record], [])
            unfolded += found[0]
            problems += found[1]
        records = unfolded
    for problem in problems:
        common.say(f"Warning: left out: {problem}")
    wanted = parse_settings(where)
    if records and (wanted or sort):
        known = {key for record in records for key in _fields(record)}
        if unknown := next((key for key in (*wanted, sort) if key and key not in known), None):
            raise InputError(f"no run has {unknown!r}. {suggest(unknown, known)}")
    records = [
        record
        for record in records
        if (not name or fnmatch.fnmatchcase(record.name, name))
        and status in (None, record.status)
        and all(_fields(record).get(key) == value for key, value in wanted.items())
    ]
    records = _sorted(records, sort, reverse)[:limit]
    if not records:
        common.say(f"No runs to list in {call.runs_dir}.")
    as_json = [record.as_json() for record in records] if call.as_json else None
    call.result(as_json, lambda: _csv(records) if as_csv else runs.listing(records, sort))


def _fields(record: Listed) -> dict[str, Any]:
    from gpurun.experiment.source import flatten

    about = {
        key: getattr(record, key, None)
        for key in ("id", "name", "created", "status", "engine", "steps")
    }
    about["seconds"] = record.seconds.total
    if isinstance(record, SweepRecord):
        return about
    return about | dict(record.metrics) | flatten(record.experiment) | about


def _sorted(records: list[Listed], key: str | None, reverse: bool) -> list[Listed]:
    """Runs that lack the key come last either way."""
    if not key:
        return records[::-1] if reverse else records
    reverse ^= key.endswith(("_accuracy", "_macro_f1", "_r2"))
    valued = [(_fields(record).get(key), record) for record in records]
    present = sorted(
        (pair for pair in valued if pair[0] is not None),
        key=lambda pair: (0, pair[0]) if isinstance(pair[0], int | float) else (1, str(pair[0])),
        reverse=reverse,
    )
    return [record for _, record in present] + [r for value, r in valued if value is None]


def _csv(records: list[Listed]) -> str:
    rows = [_fields(record) for record in records]
    headers = list(dict.fromkeys(key for row in rows for key in row))
    return text.as_csv([[row.get(key) for key in headers] for row in rows], headers)
