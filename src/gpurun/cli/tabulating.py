"""The command `table`, which runs no code from a run."""

import click

from gpurun.cli import common
from gpurun.contract.errors import InputError
from gpurun.views.table import formats, summary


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
    if call.as_json and format_name:
        raise InputError("give --json or --format, not both")
    result = summary.summarize(call.runs_dir, references, metrics)
    call.print_result(result, lambda: formats.formatted(result, format_name or "markdown"))
