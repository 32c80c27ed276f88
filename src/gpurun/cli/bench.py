from pathlib import Path

import click

from gpurun.cli import common
from gpurun.contract.errors import InputError, Interrupted


@common.command
@click.argument("file", type=common.FILE)
@click.option(
    "--contenders",
    multiple=True,
    metavar="KEY=A,B",
    help="What to compare. Default: every usable device.",
)
@click.option("--vary", multiple=True, metavar="KEY=A,B,C", help="The sizes to compare them at.")
@common.set_option
@click.option(
    "--repeats", type=click.IntRange(1, 1000), help="Turns each. Default: 9; with --full, 3."
)
@click.option("--full", is_flag=True, help="Time whole runs, and project nothing.")
@click.option("--save", type=common.FILE, help="Write the result, for --against.")
@click.option("--against", type=common.FILE, help="Add another machine's saved result.")
@click.option("--plot", type=common.FILE, help="Draw time against size, as .png or .svg.")
@common.quiet_option
def command(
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
    from gpurun.experiment.flags import read_alternatives
    from gpurun.experiment.source import open_source
    from gpurun.store import saving
    from gpurun.studies.bench.cells import read_saved
    from gpurun.studies.bench.runner import BenchRunner
    from gpurun.views import bench as views

    if len(contenders) > 1 or len(vary) > 1:
        raise InputError("bench takes one --contenders and one --vary")
    if plot and plot.suffix.lower() not in views.PLOT_ENDINGS:
        raise InputError(f"--plot {plot}: the name must end in {' or '.join(views.PLOT_ENDINGS)}")
    if save and save.suffix.lower() != ".json":
        raise InputError(f"--save {save}: the name must end in .json")
    for path in filter(None, (save, plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"{path}: give a file's name, in a folder that exists")
    context = call.context(quiet)
    source, alternatives = read_alternatives(
        open_source(file).overridden(common.overrides(assignments)),
        context.registry,
        [*(("--contenders", text) for text in contenders), *(("--vary", text) for text in vary)],
    )
    bench = BenchRunner(
        source=source,
        context=context,
        contenders=alternatives[0] if contenders else None,
        vary=alternatives[-1] if vary else None,
        repeats=repeats or (3 if full else 9),
        full=full,
        saved=read_saved(against) if against else [],
    )
    result = bench.run()
    if bench.stopped_by:
        common.say("")
    call.result(result, lambda: views.summary(result))
    measured = any(cell.is_measured for cell in bench.cells)
    if save and measured:
        saving.write_json(save, result)
    if plot and measured:
        views.plot(result, plot)
    if bench.stopped_by:
        raise Interrupted("Stopped. That is what was measured so far.", bench.stopped_by)
    if not measured:
        raise (
            type(bench.errors[0])("no contender could run")
            if bench.errors
            else InputError("no device is usable")
        )
