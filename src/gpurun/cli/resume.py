import click

from gpurun.cli import common


@common.command
@common.run_argument()
@common.set_option
@common.device_option
@click.option("--jobs", type=click.IntRange(1), help="For a sweep: trials at once.")
@click.option("--retry-failed", is_flag=True, help="For a sweep: run its failed trials again.")
@common.quiet_option
def command(
    call: common.Call,
    run: str,
    assignments: tuple[str, ...],
    device: str | None,
    jobs: int | None,
    retry_failed: bool,
    quiet: bool,
) -> None:
    """Go on with a stopped run or sweep. This runs the code that RUN names.

    RUN is an id, the start of one, a folder, or `last`. With --set train.epochs=N or
    train.steps=N, a finished run trains on.
    """
    from gpurun.runner import launch
    from gpurun.store import catalog
    from gpurun.store.folder import RunFolder
    from gpurun.views import runs

    folder, context = catalog.find(call.runs_dir, run), call.context(quiet)
    launch.check_resume_options(catalog.read(folder), bool(assignments), jobs, retry_failed)
    if catalog.is_sweep(folder):
        from gpurun.cli.sweep import show_outcome
        from gpurun.studies.sweep import runner

        show_outcome(call, runner.resume(folder, device, jobs, context, retry_failed), as_csv=False)
        return
    ended = launch.resume(RunFolder(folder), common.overrides(assignments, device), context)
    call.result(ended.as_json(), lambda: runs.summary(ended))
