from pathlib import Path

import click

from gpurun.cli import common, paths


@common.command
@click.argument("file", type=paths.INPUT)
@common.set_option
@common.device_option
@click.option("--seed", type=int, help="Override the file's seed.")
@click.option("--dry-run", is_flag=True, help="Check everything and print the resolved file.")
@click.option("--profile", is_flag=True, help="Time the parts of a step, and write a trace.")
@common.quiet_option
def exp(
    call: common.Call,
    file: Path,
    assignments: tuple[str, ...],
    device: str | None,
    seed: int | None,
    dry_run: bool,
    profile: bool,
    quiet: bool,
) -> None:
    """Run the experiment in FILE. To change a key for one run: --set train.epochs=3"""
    import tomli_w

    from gpurun.config.source import open_source
    from gpurun.runner import launch
    from gpurun.views import runs

    context = call.context(quiet)
    overrides = common.overrides(assignments, device) | common.shorthand("--seed", "seed", seed)
    source = open_source(file).overridden(overrides).as_one_run()
    if not dry_run:
        with common.blaming_flags(source):
            record = launch.start(source, context, profile)
        call.result(record.as_json(), lambda: runs.summary(record))
        return
    with common.blaming_flags(source):
        checked = launch.check(source, context)
    for note in checked.notes:
        context.observer.note(note)
    context.observer.note(
        f"It would take {checked.steps:,} steps on {checked.device.id} with the "
        f"{checked.engine} engine, and has {checked.parameters:,} parameters."
    )
    keys = ("name", "experiment", "device", "engine", "epochs", "steps", "parameters", "notes")
    call.result(
        {key: checked.as_json()[key] for key in keys}, lambda: tomli_w.dumps(checked.experiment)
    )


@common.command
@common.run_argument()
@common.set_option
@common.device_option
@click.option("--jobs", type=click.IntRange(1), help="For a sweep: trials at once.")
@click.option("--retry-failed", is_flag=True, help="For a sweep: run its failed trials again.")
@common.quiet_option
def resume(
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
        from gpurun.cli.studies import show_outcome
        from gpurun.studies.sweep import runner

        show_outcome(call, runner.resume(folder, device, jobs, context, retry_failed), as_csv=False)
        return
    ended = launch.resume(RunFolder(folder), common.overrides(assignments, device), context)
    call.result(ended.as_json(), lambda: runs.summary(ended))
