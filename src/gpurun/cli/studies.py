from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpurun.cli import common, paths
from gpurun.contract.errors import InputError

if TYPE_CHECKING:
    from gpurun.store.records import SweepRecord

_DRY_RUN_FIELDS = ("name", "metric", "direction", "notes", "trials")


@common.command
@click.argument("file", type=paths.INPUT)
@click.option("--vary", multiple=True, metavar="KEY=A,B", help="Values to try. Repeatable.")
@common.set_option
@common.device_option
@click.option("--seeds", type=int, help="Run each setting with so many seeds.")
@click.option("--folds", type=int, help="Cross-validate each setting on so many folds.")
@click.option("--trials", type=int, help="Search with Optuna, trying so many settings.")
@click.option("--jobs", type=int, help="Trials at once.")
@click.option("--executor", default="local", help="local, ray, or a plugin's.")
@click.option("--address", help="For ray: the cluster's HOST:PORT.")
@click.option("--dry-run", is_flag=True, help="Check the trials and list them.")
@common.csv_option
@common.quiet_option
def sweep(
    call: common.Call,
    file: Path,
    vary: tuple[str, ...],
    assignments: tuple[str, ...],
    device: str | None,
    seeds: int | None,
    folds: int | None,
    trials: int | None,
    jobs: int | None,
    executor: str,
    address: str | None,
    dry_run: bool,
    as_csv: bool,
    quiet: bool,
) -> None:
    """Run the experiment in FILE with many settings and seeds, and rank the settings."""
    from gpurun.config.flags import read_alternatives
    from gpurun.config.source import open_source, plain
    from gpurun.studies.sweep import runner
    from gpurun.studies.sweep.plan import make_plan
    from gpurun.views import sweeps

    flags = common.overrides(assignments, device)
    flags |= common.shorthand("--seeds", "sweep.seeds", seeds)
    flags |= common.shorthand("--folds", "sweep.folds", folds)
    flags |= common.shorthand("--trials", "sweep.trials", trials)
    context = call.context(quiet)
    source, alternatives = read_alternatives(
        open_source(file).overridden(flags), context.registry, (("--vary", text) for text in vary)
    )
    varied = dict(alternatives)
    if len(varied) < len(vary):
        raise InputError("--vary names a key twice. List all its values in one: KEY=A,B,C")
    plan = make_plan(source, varied, plain({"name": executor, "jobs": jobs, "address": address}))
    with common.blaming_flags(source):
        record = runner.start(plan, context, dry_run)
    if dry_run:
        shown = {key: record.as_json()[key] for key in _DRY_RUN_FIELDS}
        call.result(
            shown, lambda: sweeps.trials_csv(record) if as_csv else sweeps.planned(record).as_text()
        )
    else:
        show_outcome(call, record, as_csv)


def show_outcome(call: common.Call, record: "SweepRecord", as_csv: bool) -> None:
    from gpurun.studies.sweep import runner
    from gpurun.views import sweeps

    call.result(
        record.as_json(),
        lambda: sweeps.trials_csv(record) if as_csv else sweeps.view(record).as_text(),
    )
    runner.raise_unless_ended(record)


@common.command
@click.argument("file", type=paths.INPUT)
@click.option(
    "--contenders",
    multiple=True,
    metavar="KEY=A,B",
    help="What to compare. Default: every usable device.",
)
@click.option("--vary", multiple=True, metavar="KEY=A,B,C", help="The sizes to compare them at.")
@common.set_option
@click.option("--repeats", type=int, help="Turns each. Default: 9; with --full, 3.")
@click.option("--full", is_flag=True, help="Time whole runs, and project nothing.")
@click.option("--save", type=paths.OUTPUT, help="Write the result, for --against.")
@click.option("--against", type=paths.INPUT, help="Add another machine's saved result.")
@click.option("--plot", type=paths.OUTPUT, help="Draw time against size, as .png or .svg.")
@common.quiet_option
def bench(
    call: common.Call,
    file: Path,
    contenders: tuple[str, ...],
    vary: tuple[str, ...],
    assignments: tuple[str, ...],
    repeats: int | None,
    full: bool,
    save: Path | None,
    against: Path | None,
    plot: Path | None,
    quiet: bool,
) -> None:
    """Time the experiment in FILE on each device, and say which is faster."""
    from gpurun.config.flags import read_alternatives
    from gpurun.config.source import open_source
    from gpurun.studies.bench.runner import BenchRunner
    from gpurun.views import bench as views

    files = views.Files(save, plot)
    files.check()
    context = call.context(quiet)
    source, alternatives = read_alternatives(
        open_source(file).overridden(common.overrides(assignments)),
        context.registry,
        [*(("--contenders", text) for text in contenders), *(("--vary", text) for text in vary)],
    )
    rivals, sizes = alternatives[: len(contenders)], alternatives[len(contenders) :]
    bench = BenchRunner.of(source, context, rivals, sizes, repeats, full, against)
    result = bench.run()
    if bench.stopped_by:
        common.say("")
    call.result(result, lambda: views.view(result).as_text())
    if bench.has_measured:
        files.write(result)
    bench.raise_unless_measured()
