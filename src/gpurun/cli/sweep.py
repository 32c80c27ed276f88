from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpurun.cli import common
from gpurun.contract.errors import InputError, RunError

if TYPE_CHECKING:
    from gpurun.store.records import SweepRecord

_DRY_RUN_FIELDS = ("name", "metric", "direction", "notes", "trials")


@common.command
@click.argument("file", type=common.FILE)
@click.option("--vary", multiple=True, metavar="KEY=A,B", help="Values to try. Repeatable.")
@common.set_option
@common.device_option
@click.option("--seeds", type=int, help="Run each setting with so many seeds.")
@click.option("--trials", type=int, help="Search with Optuna, trying so many settings.")
@click.option("--jobs", type=int, help="Trials at once.")
@click.option("--executor", default="local", help="local, ray, or a plugin's.")
@click.option("--address", help="For ray: the cluster's HOST:PORT.")
@click.option("--dry-run", is_flag=True, help="Check the trials and list them.")
@common.csv_option
@common.quiet_option
def command(
    call: common.Call,
    file: Path,
    vary: tuple[str, ...],
    assignments: tuple[str, ...],
    device: str | None,
    seeds: int | None,
    trials: int | None,
    jobs: int | None,
    executor: str,
    address: str | None,
    dry_run: bool,
    as_csv: bool,
    quiet: bool,
) -> None:
    """Run the experiment in FILE with many settings and seeds, and rank the settings."""
    from gpurun.experiment.source import open_source, parse_alternatives, plain
    from gpurun.studies.sweep import runner
    from gpurun.studies.sweep.plan import make_plan
    from gpurun.views import sweeps

    flags = plain({"sweep.seeds": seeds, "sweep.trials": trials})
    source = open_source(file).overridden(common.overrides(assignments, device) | flags)
    varied = dict(parse_alternatives(text, "--vary") for text in vary)
    if len(varied) < len(vary):
        raise InputError("--vary names a key twice. List all its values in one: KEY=A,B,C")
    plan = make_plan(source, varied, plain({"name": executor, "jobs": jobs, "address": address}))
    record = runner.start(plan, call.context(quiet), dry_run)
    if dry_run:
        shown = {key: record.as_json()[key] for key in _DRY_RUN_FIELDS}
        call.result(shown, lambda: sweeps.trials_csv(record) if as_csv else sweeps.listed(record))
    else:
        show_outcome(call, record, as_csv)


def show_outcome(call: common.Call, record: "SweepRecord", as_csv: bool) -> None:
    from gpurun.views import sweeps

    call.result(
        record.as_json(), lambda: sweeps.trials_csv(record) if as_csv else sweeps.summary(record)
    )
    if record.status == "failed":
        raise RunError("every trial failed")
    if record.status == "interrupted":
        raise RunError(f"some trials were stopped. To go on: gpurun resume {record.id}")
