from gpurun.cli import common
from gpurun.views import text


@common.command
@common.run_argument("references", nargs=-1, required=True, metavar="RUN RUN...")
@common.csv_option
def command(call: common.Call, references: tuple[str, ...], as_csv: bool) -> None:
    """Show the settings in which runs differ, beside their metrics and times."""
    from gpurun.views import runs

    compared = runs.compare(call.runs_dir, references)
    rows = runs.comparison_rows(compared, formatted=not as_csv)
    form = text.as_csv if as_csv else text.table
    call.result(compared, lambda: form(rows, ["", *compared["runs"]]))
