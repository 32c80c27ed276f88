"""The commands `runs`, `show`, `compare` and `report`, which run no code from a run."""

from pathlib import Path

import click

from gpurun.cli import common, paths
from gpurun.contract.errors import InputError
from gpurun.store import catalog, history
from gpurun.store.folder import RunFolder
from gpurun.store.records import STATUSES, RunRecord, SweepRecord
from gpurun.views import runs as run_views
from gpurun.views import text


@common.command
@click.option("--name", metavar="PATTERN", help="Only runs with this name; * matches anything.")
@click.option("--status", type=click.Choice(STATUSES), help="Only runs in this state.")
@click.option("--where", multiple=True, metavar="KEY=VALUE", help="Only runs with this setting.")
@click.option("--sort", metavar="KEY", help="A metric (best first), a setting or `seconds`.")
@click.option("--reverse", is_flag=True, help="The other way round.")
@click.option("--limit", type=click.IntRange(1), help="Only the first so many.")
@click.option("--trials", is_flag=True, help="List a sweep's trials in its place.")
@common.csv_option
def runs(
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
    from gpurun.config.source import parse_settings
    from gpurun.views import listing

    records = listing.select(
        listing.records_in(call.runs_dir, trials),
        name=name,
        status=status,
        wanted=parse_settings(where),
        sort=sort,
        reverse=reverse,
        limit=limit,
    )
    if not records:
        common.print_to_stderr(f"No runs to list in {call.runs_dir}.")

    def as_text() -> str:
        if as_csv:
            return text.dicts_as_csv([listing.fields(record) for record in records])
        return run_views.listing(records, sort)

    # With many runs, converting every record takes time.
    result = None
    if call.as_json:
        result = [record.as_json() for record in records]
    call.print_result(result, as_text)


@common.command
@common.run_argument()
@common.csv_option
def show(call: common.Call, run: str, as_csv: bool) -> None:
    """Inspect RUN: an id, the start of one, a folder, or `last`.

    With --csv: a run's metrics at each step, or a sweep's trials.
    """
    from gpurun.views import sweeps

    folder = catalog.find(call.runs_dir, run)
    record = catalog.read(folder)
    if isinstance(record, SweepRecord):
        if as_csv:
            call.print_result(record.as_json(), lambda: sweeps.trials_csv(record))
        else:
            call.print_result(record.as_json(), lambda: sweeps.view(record).as_text())
    elif as_csv:
        _print_history(call, RunFolder(folder), record)
    else:
        call.print_result(record.as_json(), lambda: run_views.details(record))


def _print_history(call: common.Call, folder: RunFolder, record: RunRecord) -> None:
    """Prints a run's logged metrics as CSV, a piece at a time."""
    from gpurun.views.history import csv_pieces

    pieces = csv_pieces(history.lines(folder.history_file))
    header = next(pieces, None)
    if not header:
        raise InputError(f"{record.id} has logged nothing yet")
    call.stdout.write(header)
    call.stdout.writelines(pieces)
    call.stdout.flush()


@common.command
@common.run_argument("references", nargs=-1, required=True, metavar="RUN RUN...")
@common.csv_option
def compare(call: common.Call, references: tuple[str, ...], as_csv: bool) -> None:
    """Show the settings in which runs differ, beside their metrics and times."""
    comparison = run_views.compare(call.runs_dir, references)
    rows = run_views.comparison_rows(comparison, formatted=not as_csv)
    headers = ["", *comparison["runs"]]
    if as_csv:
        call.print_result(comparison, lambda: text.as_csv(rows, headers))
    else:
        call.print_result(comparison, lambda: text.table(rows, headers))


@common.command
@common.run_argument("references", nargs=-1, required=True, metavar="RUN...")
@click.option("-o", "--output", required=True, type=paths.OUTPUT, metavar="FILE.html")
def report(call: common.Call, references: tuple[str, ...], output: Path) -> None:
    """Write one HTML page about runs and sweeps. It needs no network and has no script."""
    from gpurun.views.report import writing

    folders = writing.write(call.runs_dir, references, output)
    result = {"path": str(output.absolute()), "runs": [folder.name for folder in folders]}
    size = text.size(output.stat().st_size)
    call.print_result(result, lambda: text.printable(f"Wrote {output} ({size})."))
