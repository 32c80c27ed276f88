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
        record = runner.resume(folder, device, jobs, context, retry_failed)
        show_outcome(call, record, as_csv=False)
        return
    if jobs:
        raise InputError(f"--jobs is for sweeps, and {folder.name} is one run")
    if retry_failed:
        raise InputError(
            f"--retry-failed is for sweeps, and {folder.name} is one run. Leave the flag out: "
            "a failed run resumes like a stopped one."
        )
    ended = launch.resume(RunFolder(folder), common.overrides(assignments, device), context)
    call.result(ended.as_json(), lambda: runs.summary(ended))
