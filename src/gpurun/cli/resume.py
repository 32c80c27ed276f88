import click

from gpurun.cli import common


@common.command
@common.run_argument()
@common.set_option
@common.device_option
@click.option("--jobs", type=click.IntRange(1), help="For a sweep: trials at once.")
@common.quiet_option
def command(
    call: common.Call,
    run: str,
    assignments: tuple[str, ...],
    device: str | None,
    jobs: int | None,
    quiet: bool,
) -> None:
    """Go on with a stopped run or sweep. This runs the code that RUN names.

    RUN is an id, the start of one, a folder, or `last`. With --set train.epochs=N, a finished
    run trains on.
    """
    from gpurun.contract.errors import InputError
    from gpurun.runner import launch
    from gpurun.store import catalog
    from gpurun.store.folder import RunFolder
    from gpurun.views import runs

    folder, context = catalog.find(call.runs_dir, run), call.context(quiet)
    if catalog.is_sweep(folder):
        from gpurun.cli.sweep import show_outcome
        from gpurun.studies.sweep import runner

        if assignments:
            raise InputError("a sweep's settings cannot change midway. Start a new sweep.")
        show_outcome(call, runner.resume(folder, device, jobs, context), as_csv=False)
        return
    if jobs:
        raise InputError(f"--jobs is for sweeps, and {folder.name} is one run")
    record = launch.resume(RunFolder(folder), common.overrides(assignments, device), context)
    call.result(record.as_json(), lambda: runs.summary(record))
