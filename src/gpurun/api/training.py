"""gpurun.run and gpurun.resume."""

from collections.abc import Sequence
from typing import Any

from gpurun.api.calls import PathLike, Reference, Settings, calling, given_options, with_shorthands
from gpurun.api.objects import (
    give_weights_to_model,
    lending,
    load_weights_into,
    passed_again,
    with_history,
)
from gpurun.api.results import Result, Study, result_of, study_of_sweep
from gpurun.drafting.draft import open_file_or_script
from gpurun.runner import launch
from gpurun.store import catalog
from gpurun.store.folder import RunFolder
from gpurun.store.records import SweepRecord


def run(
    experiment: PathLike | Settings,
    overrides: Settings | None = None,
    *,
    variant: str | None = None,
    device: str | None = None,
    seed: int | None = None,
    id: str | None = None,
    profile: bool = False,
    runs_dir: PathLike | None = None,
    quiet: bool = False,
) -> Result:
    """Run an experiment file, a dict of the same shape, or a training script.

        gpurun.run({"model": net, "dataset": (x, y), "train": {"epochs": 5}})

    A module, a class, a function, tensors, a Dataset, a DataLoader, a Data or a Callback may stand
    in place of a name. A module is trained in place. `overrides` has dotted keys, such as
    {"optimizer.lr": 0.1}. Ctrl-C saves the run, and raises gpurun.Interrupted.

    With `id`, the same call starts that run, goes on with it, or returns its result.
    """
    with calling(runs_dir, quiet) as call:
        changes = with_shorthands(overrides, device=device, seed=seed)
        source = open_file_or_script(experiment, changes, call.context)
        source = with_history(source.as_one_run(variant))
        with lending(source.objects), source.naming_causes():
            record = launch.start(source, call.context, profile, id)
        if record.steps and (id or record.given):
            give_weights_to_model(source.objects, record)
        return result_of(record, source.objects)


def resume(
    run: Reference,
    overrides: Settings | None = None,
    *,
    device: str | None = None,
    jobs: int | None = None,
    address: str | None = None,
    partition: str | None = None,
    time: str | int | None = None,
    gres: str | None = None,
    mem: str | int | None = None,
    account: str | None = None,
    sbatch: Sequence[str] | None = None,
    retry_failed: bool = False,
    runs_dir: PathLike | None = None,
    quiet: bool = False,
    **objects: Any,
) -> Result | Study:
    """Go on with a stopped run, or with a sweep, which gives a Study. This runs the run's code.

    `run` is a Result, an id, the start of one, a folder, or "last". With {"train.epochs": N} for
    `overrides`, a finished run trains on. Pass again what the run has no copy of, by its key:
    `model=`, `dataset=`, `loss=`, `callbacks=` and so on. `retry_failed` is for sweeps, as are
    the executors' options, which replace those that the sweep began with.
    """
    with calling(runs_dir, quiet) as call:
        folder = call.find(run)
        record = catalog.read(folder)
        options = given_options(
            jobs=jobs,
            address=address,
            partition=partition,
            time=time,
            gres=gres,
            mem=mem,
            account=account,
            sbatch=sbatch,
        )
        launch.check_resume_options(record, bool(overrides), options, retry_failed)
        given = passed_again(catalog.settings_of(record), objects, run)
        if isinstance(record, SweepRecord):
            from gpurun.studies.sweep import runner

            swept = runner.resume(folder, device, options, call.context, retry_failed, given)
            runner.raise_unless_ended(swept)
            return study_of_sweep(swept, given)
        changes = with_shorthands(overrides, device=device)
        with lending(given):
            resumed = launch.resume(RunFolder(folder), changes, call.context, given)
        if resumed == record:
            # The run had finished and was left as it is, so nothing has loaded its weights.
            load_weights_into(objects.get("model"), RunFolder(folder))
        return result_of(resumed, given)
