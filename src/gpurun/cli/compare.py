from gpurun.cli import common
from gpurun.contract.errors import InputError
from gpurun.views import text


@common.command
@common.run_argument("references", nargs=-1, required=True, metavar="RUN RUN...")
@common.csv_option
def command(call: common.Call, references: tuple[str, ...], as_csv: bool) -> None:
    """Show the settings in which runs differ, beside their metrics and times."""
    from gpurun.store import catalog
    from gpurun.views import runs

    if len(references) < 2:
        raise InputError("compare needs two runs or more. `gpurun show` inspects one.")
    compared = runs.comparison([catalog.find_run(call.runs_dir, r).record() for r in references])
    rows = runs.comparison_rows(compared, formatted=not as_csv)
    form = text.as_csv if as_csv else text.table
    call.result(compared, lambda: form(rows, ["", *compared["runs"]]))
