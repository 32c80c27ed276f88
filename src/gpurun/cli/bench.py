from pathlib import Path

import click

from gpurun.cli import common, paths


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
