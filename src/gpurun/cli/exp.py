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
def command(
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
