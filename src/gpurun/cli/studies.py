"""The commands `sweep` and `bench`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpurun.cli import common, paths
from gpurun.contract.errors import InputError

if TYPE_CHECKING:
    from gpurun.store.records import SweepRecord

_DRY_RUN_FIELDS = ("name", "metric", "direction", "notes", "trials")
_EXECUTOR_OPTIONS = (
    click.option("--jobs", type=int, help="Trials at once."),
    click.option("--address", help="For ray: the cluster's HOST:PORT."),
    click.option("--partition", help="For slurm: as for sbatch."),
    click.option("--time", help="For slurm: each job's limit, such as 4:00:00."),
    click.option("--gres", help="For slurm: such as gpu:1."),
    click.option("--mem", help="For slurm: such as 16G."),
    click.option("--account", help="For slurm: as for sbatch."),
    click.option(
        "--sbatch",
        multiple=True,
        metavar="NAME=VALUE",
        help="For slurm: any other option of sbatch. Repeatable.",
    ),
)


def executor_options(function: Callable[..., None]) -> Callable[..., None]:
    """Adds the options of the built-in executors to a command."""
    for option in reversed(_EXECUTOR_OPTIONS):
        function = option(function)
    return function


def given_options(options: dict[str, object]) -> dict[str, Any]:
    """Returns those of the executors' options that were given."""
    from gpurun.config.source import plain

    given: dict[str, Any] = plain({name: value for name, value in options.items() if value != ()})
    return given


@common.command
@click.argument("files", nargs=-1, required=True, metavar="FILE...", callback=paths.expand)
@click.option("--variant", "variants", multiple=True, metavar="NAME", help="Only this. Repeatable.")
@click.option("--vary", multiple=True, metavar="KEY=A,B", help="Values to try. Repeatable.")
@common.set_option
@common.device_option
@click.option("--seeds", type=int, help="Run each setting with so many seeds.")
@click.option("--folds", type=int, help="Cross-validate each setting on so many folds.")
@click.option("--trials", type=int, help="Search with Optuna, trying so many settings.")
@click.option("--executor", default="local", help="local, slurm, ray, or a plugin's.")
@executor_options
@click.option("--id", "sweep_id", metavar="NAME", help="Start the sweep with this id, or go on.")
@click.option("--dry-run", is_flag=True, help="Check the trials and list them.")
@common.csv_option
@common.quiet_option
def sweep(
    call: common.Call,
    files: tuple[str, ...],
    variants: tuple[str, ...],
    vary: tuple[str, ...],
    assignments: tuple[str, ...],
    device: str | None,
    seeds: int | None,
    folds: int | None,
    trials: int | None,
    executor: str,
    sweep_id: str | None,
    dry_run: bool,
    as_csv: bool,
    **for_the_executor: object,
) -> None:
    """Run each FILE's variants, settings and seeds, and rank the settings."""
    if executor == "local":
        _start_first_worker()
    from gpurun.config.files import open_variants
    from gpurun.config.flags import read_alternatives
    from gpurun.studies.sweep import launch
    from gpurun.studies.sweep.grid import make_grid
    from gpurun.studies.sweep.plan import make_plan

    overrides = common.overrides(
        assignments, device=device, seeds=seeds, folds=folds, trials=trials
    )
    context = call.context()
    grids = []
    for source in open_variants(files, variants):
        source = source.overridden(overrides)
        source, alternatives = read_alternatives(source, context.registry, _flags("--vary", vary))
        varied = dict(alternatives)
        if len(varied) < len(vary):
            raise InputError("--vary names a key twice. List all its values in one: KEY=A,B,C")
        grids.append(make_grid(source, varied, context.registry))
    executor_table = {"name": executor, **given_options(for_the_executor)}
    record = launch.start(make_plan(grids, executor_table), context, dry_run, sweep_id)
    print_sweep_result(call, record, as_csv)


def _start_first_worker() -> None:
    """Lets a worker start up during this process's own imports, which take as long."""
    from gpurun.process import hash_seed, workers

    with hash_seed.for_children(hash_seed.for_workers()):
        early_start = workers.starting_early("gpurun.studies.sweep.worker")
        click.get_current_context().with_resource(early_start)


def print_sweep_result(call: common.Call, record: "SweepRecord", as_csv: bool) -> None:
    """Prints the ranking or the trials, and then raises if the sweep was stopped or failed."""
    from gpurun.studies.sweep import runner
    from gpurun.views import sweeps

    result = record.without_secrets()
    if not record.path:
        result = {key: result[key] for key in _DRY_RUN_FIELDS}
    call.print_result(result, lambda: sweeps.as_text(record, as_csv))
    runner.raise_unless_ended(record)


@common.command
@click.argument("file", type=paths.INPUT)
@common.script_args_argument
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
@click.option(
    "--against",
    type=paths.INPUT,
    metavar="FILE",
    help="Add another machine's saved result, or h100's.",
)
@click.option("--plot", type=paths.OUTPUT, help="Draw time against size, as .png or .svg.")
@common.quiet_option
def bench(
    call: common.Call,
    file: Path,
    script_args: tuple[str, ...],
    contenders: tuple[str, ...],
    vary: tuple[str, ...],
    assignments: tuple[str, ...],
    repeats: int | None,
    full: bool,
    save: Path | None,
    against: Path | None,
    plot: Path | None,
) -> None:
    """Time the experiment in FILE on each device, and say which is faster.

    FILE may be a training script, whose own arguments go after `--`.
    """
    from gpurun.config.flags import read_alternatives
    from gpurun.drafting.draft import open_file_or_script
    from gpurun.studies.bench.runner import BenchRunner
    from gpurun.views import bench as views

    common.refuse_script_args(file, script_args)
    files = views.Files(save=save, plot=plot)
    files.check()
    context = call.context()
    source = open_file_or_script(file, common.overrides(assignments, script_args), context)
    flags = _flags("--contenders", contenders) + _flags("--vary", vary)
    source, alternatives = read_alternatives(source, context.registry, flags)
    runner = BenchRunner.of(
        source,
        context,
        contenders=alternatives[: len(contenders)],
        vary=alternatives[len(contenders) :],
        repeats=repeats,
        full=full,
        against=against,
    )
    result = runner.run()
    if runner.stopped_by:
        # The table must not start on the line where the terminal has echoed ^C.
        common.print_to_stderr("")
    call.print_result(result, lambda: views.view(result).as_text())
    if runner.has_measured:
        files.write(result)
    runner.raise_unless_measured()


def _flags(flag: str, assignments: tuple[str, ...]) -> list[tuple[str, str]]:
    """Pairs each KEY=A,B with the flag that gave it."""
    return [(flag, assignment) for assignment in assignments]
