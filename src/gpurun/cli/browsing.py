"""The commands that look at runs, tag them and remove them. They run no code from a run."""

import sys
from pathlib import Path

import click

from gpurun.cli import common, paths
from gpurun.contract.errors import InputError
from gpurun.store import catalog, history
from gpurun.store.folder import RunFolder
from gpurun.store.records import STATUSES, RunRecord, SweepRecord
from gpurun.store.tags import change_tags
from gpurun.views import runs as run_views
from gpurun.views import text
from gpurun.views.table import formats


@common.command
@click.option("--name", metavar="PATTERN", help="Only runs with this name; * matches anything.")
@click.option("--status", type=click.Choice(STATUSES), help="Only runs in this state.")
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only runs with this tag.")
@click.option("--where", multiple=True, metavar="KEY=VALUE", help="Only runs with this setting.")
@click.option("--sort", metavar="KEY", help="A metric (best first), a setting or `seconds`.")
@click.option("--reverse", is_flag=True, help="The other way round.")
@click.option("--limit", type=click.IntRange(1), help="The newest so many; with --sort, the first.")
@click.option("--trials", is_flag=True, help="List a sweep's trials in its place.")
@common.csv_option
def runs(
    call: common.Call,
    name: str | None,
    status: str | None,
    tags: tuple[str, ...],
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
        tags=tags,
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
        call.print_result(record.as_json(), lambda: sweeps.as_text(record, as_csv))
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
@click.option("--code", is_flag=True, help="Show how their code differs, as a unified diff.")
@common.csv_option
def compare(call: common.Call, references: tuple[str, ...], code: bool, as_csv: bool) -> None:
    """Show the settings in which runs differ, beside their metrics and times."""
    if code and as_csv:
        raise InputError("give --code or --csv, not both")
    if code:
        _print_code_diff(call, references)
        return
    comparison = run_views.compare(call.runs_dir, references)
    rows = run_views.comparison_rows(comparison, formatted=not as_csv)
    headers = ["", *comparison["runs"]]
    if as_csv:
        call.print_result(comparison, lambda: text.as_csv(rows, headers))
    else:
        call.print_result(comparison, lambda: text.table(rows, headers))


def _print_code_diff(call: common.Call, references: tuple[str, ...]) -> None:
    from gpurun.views import code_diff

    comparison = code_diff.compare(call.runs_dir, references)
    if call.as_json:
        call.print_result(comparison, str)
    else:
        code_diff.write(comparison["diff"], call.stdout)


@common.command
@common.run_argument("references", nargs=-1, required=True, metavar="SWEEP_OR_RUN...")
@click.option(
    "--metric",
    "metrics",
    multiple=True,
    metavar="NAME",
    help="Repeatable. Default: the test score.",
)
@click.option(
    "--format", "format_name", type=click.Choice(formats.FORMATS), help="Default: markdown."
)
def table(
    call: common.Call,
    references: tuple[str, ...],
    metrics: tuple[str, ...],
    format_name: str | None,
) -> None:
    """Print a row for each setting: its mean and standard deviation over seeds, and their number.

    Runs and sweeps' trials that differ only in their seed make one row.
    """
    from gpurun.views.table import summary

    if call.as_json and format_name:
        raise InputError("give --json or --format, not both")
    result = summary.summarize(call.runs_dir, references, metrics)
    call.print_result(result, lambda: formats.formatted(result, format_name or "markdown"))


@common.command
@common.run_argument("references", nargs=-1, metavar="[RUN...]")
def watch(call: common.Call, references: tuple[str, ...]) -> None:
    """Follow runs and sweeps until they end: those named, or else all that are running.

    Ctrl-C ends only the watching. With --json, their records are printed at the end.
    """
    from gpurun.views import watching

    stream = sys.stderr if call.as_json else call.stdout
    records = watching.watch(call.runs_dir, references, stream)
    if call.as_json:
        call.print_result([record.as_json() for record in records], str)


@common.command
@common.run_argument()
@click.argument("tags", nargs=-1, metavar="[TAG...]")
@click.option("--remove", is_flag=True, help="Take these tags off.")
@click.option("--note", metavar="TEXT", help="Set its note. An empty one removes it.")
def tag(call: common.Call, run: str, tags: tuple[str, ...], remove: bool, note: str | None) -> None:
    """Give a run or a sweep tags or a note, and print those that it has."""
    record = catalog.read(catalog.find(call.runs_dir, run))
    change_tags(record, tags, remove, note)
    result = {"id": record.id, "tags": record.tags, "note": record.note}
    rows = [("run", record.id), *(run_views.label_rows(record) or [("tags", "-")])]
    call.print_result(result, lambda: text.table(rows, wrap_last=True))


@common.command
@common.run_argument("references", nargs=-1, required=True, metavar="RUN...")
@click.option("--checkpoints", is_flag=True, help="Only what finished runs need to train on.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
def rm(call: common.Call, references: tuple[str, ...], checkpoints: bool, yes: bool) -> None:
    """Remove runs and sweeps. It lists what goes, and asks.

    It refuses a running run, and one that another run needs. Then nothing is removed.
    """
    from gpurun.views import removing

    result = removing.remove(call.runs_dir, references, checkpoints, yes)
    call.print_result(result, lambda: removing.outcome(result, was_listed=not yes))


@common.command
@common.run_argument("references", nargs=-1, required=True, metavar="RUN...")
@click.option(
    "-o", "--output", required=True, type=paths.OUTPUT, metavar="FILE.html", help="The page."
)
def report(call: common.Call, references: tuple[str, ...], output: Path) -> None:
    """Write one HTML page about runs and sweeps. It needs no network and has no script."""
    from gpurun.views.report import writing

    folders = writing.write(call.runs_dir, references, output)
    result = {"path": str(output.absolute()), "runs": [folder.name for folder in folders]}
    size = text.size(output.stat().st_size)
    call.print_result(result, lambda: text.printable(f"Wrote {output} ({size})."))
