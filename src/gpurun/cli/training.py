"""The commands `exp` and `resume`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpurun.cli import common, paths
from gpurun.cli.studies import executor_options, given_options, print_sweep_result
from gpurun.contract.messages import note

if TYPE_CHECKING:
    from gpurun.store.records import RunRecord

_DRY_RUN_FIELDS = (
    "name",
    "experiment",
    "device",
    "engine",
    "epochs",
    "steps",
    "parameters",
    "notes",
)


@common.command
@click.argument("file", type=paths.INPUT)
@common.script_args_argument
@click.option("--variant", metavar="NAME", help="Run this one of the file's variants.")
@common.set_option
@common.device_option
@click.option("--seed", type=int, help="Override the file's seed.")
@click.option(
    "--id", "run_id", metavar="NAME", help="Start this run, go on with it, or print its result."
)
@click.option("--dry-run", is_flag=True, help="Check everything and print the resolved file.")
@click.option("--profile", is_flag=True, help="Time the parts of a step, and write a trace.")
@common.quiet_option
def exp(
    call: common.Call,
    file: Path,
    script_args: tuple[str, ...],
    variant: str | None,
    assignments: tuple[str, ...],
    device: str | None,
    seed: int | None,
    run_id: str | None,
    dry_run: bool,
    profile: bool,
) -> None:
    """Run the experiment in FILE. To change a key for one run: --set train.epochs=3

    FILE may be an installed experiment's name, such as xor, or a training script, whose own
    arguments go after `--`.
    """
    from gpurun.drafting.draft import open_file_or_script
    from gpurun.runner import launch
    from gpurun.store import ids

    common.refuse_script_args(file, script_args)
    if run_id is not None:
        ids.check(run_id)
    context = call.context()
    # A pipe cannot be read a second time.
    if os.path.exists(file):  # noqa: PTH110
        context.may_relaunch &= file.is_file() or file.is_dir()
    overrides = common.overrides(assignments, script_args, device=device, seed=seed)
    source = open_file_or_script(file, overrides, context).as_one_run(variant)
    if dry_run:
        with source.naming_causes():
            record = launch.check(source, context, run_id)
        _print_dry_run(call, record)
    else:
        with source.naming_causes():
            record = launch.start(source, context, profile, run_id)
        _print_summary(call, record)


@common.command
@common.run_argument()
@common.set_option
@common.device_option
@executor_options
@click.option("--retry-failed", is_flag=True, help="For a sweep: run its failed trials again.")
@common.quiet_option
def resume(
    call: common.Call,
    run: str,
    assignments: tuple[str, ...],
    device: str | None,
    retry_failed: bool,
    **for_the_executor: object,
) -> None:
    """Go on with a stopped run or sweep. This runs the code that RUN names.

    RUN is an id, the start of one, a folder, or `last`. With --set train.epochs=N or
    train.steps=N, a finished run trains on. A sweep takes its executor's options anew.
    """
    from gpurun.runner import launch
    from gpurun.store import catalog
    from gpurun.store.folder import RunFolder

    folder = catalog.find(call.runs_dir, run)
    context = call.context()
    options = given_options(for_the_executor)
    launch.check_resume_options(catalog.read(folder), bool(assignments), options, retry_failed)
    if catalog.is_sweep(folder):
        from gpurun.studies.sweep import runner

        sweep_record = runner.resume(folder, device, options, context, retry_failed)
        print_sweep_result(call, sweep_record, as_csv=False)
    else:
        overrides = common.overrides(assignments, device=device)
        record = launch.resume(RunFolder(folder), overrides, context)
        _print_summary(call, record)


def _print_summary(call: common.Call, record: "RunRecord") -> None:
    from gpurun.views import runs

    call.print_result(record.without_secrets(), lambda: runs.summary(record))


def _print_dry_run(call: common.Call, record: "RunRecord") -> None:
    """Shows the notes and the size that the run would have, and prints the resolved file."""
    import tomli_w

    for text in record.notes:
        note(text)
    note(
        f"It would take {record.steps:,} steps on {record.device.id} with the "
        f"{record.engine} engine, and has {record.parameters:,} parameters."
    )
    fields = record.as_json()
    result = {key: fields[key] for key in _DRY_RUN_FIELDS}
    call.print_result(result, lambda: tomli_w.dumps(record.experiment))
