"""gpurun.sweep and gpurun.bench."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gpurun.api.calls import (
    PathLike,
    Settings,
    calling,
    given_options,
    optional_path,
    with_shorthands,
)
from gpurun.api.objects import with_history
from gpurun.api.results import Study, study_of_bench, study_of_sweep
from gpurun.config.files import open_variants
from gpurun.config.source import Source
from gpurun.contract.errors import InputError
from gpurun.contract.messages import warn
from gpurun.drafting.draft import open_file_or_script
from gpurun.views import bench as views


def sweep(
    experiment: PathLike | Settings | Sequence[PathLike | Settings],
    overrides: Settings | None = None,
    *,
    variant: str | Sequence[str] = (),
    vary: Settings | None = None,
    seeds: int | None = None,
    folds: int | None = None,
    trials: int | None = None,
    device: str | None = None,
    jobs: int | None = None,
    executor: str = "local",
    address: str | None = None,
    partition: str | None = None,
    time: str | int | None = None,
    gres: str | None = None,
    mem: str | int | None = None,
    account: str | None = None,
    sbatch: Sequence[str] | None = None,
    id: str | None = None,
    dry_run: bool = False,
    runs_dir: PathLike | None = None,
    quiet: bool = False,
) -> Study:
    """Run the variants, settings and seeds of an experiment or a list of them, and rank them.

        gpurun.sweep(experiment, vary={"optimizer.lr": [0.1, 0.01]}, seeds=5)

    `variant` names the only ones to run. `folds` cross-validates.
    With `trials`, Optuna searches, and a key's values may be a range:
    {"low": 1e-4, "high": 1, "log": True}. `jobs` trials run at once. Each trial gets its own copy
    of a module, so give the class for each seed to draw its own weights.
    With `id`, the call starts that sweep, goes on with it, or returns its result.

    `address` is for the executor "ray". "slurm" takes `partition`, `time`, `gres`, `mem` and
    `account` as sbatch does, and its other options as in sbatch=["qos=high"].
    """
    from gpurun.studies.sweep import launch, runner
    from gpurun.studies.sweep.grid import make_grid
    from gpurun.studies.sweep.plan import make_plan

    with calling(runs_dir, quiet) as call:
        changes = with_shorthands(overrides, seeds=seeds, folds=folds, trials=trials, device=device)
        grids = []
        for source in open_variants(_as_list(experiment), _as_list(variant)):
            source = with_history(source.overridden(changes))
            varied = _alternatives(source, "vary", vary)
            grids.append(make_grid(source, varied, call.context.registry))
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
        plan = make_plan(grids, {"name": executor, **options})
        plan.objects.pack()
        record = launch.start(plan, call.context, dry_run, id)
        if record.status == "failed":
            first = record.trials[0]
            warn(f"{first.id} failed: {first.error}")
        runner.raise_unless_ended(record)
        return study_of_sweep(record, plan.objects)


def bench(
    experiment: PathLike | Settings,
    overrides: Settings | None = None,
    *,
    contenders: Settings | Sequence[str] | None = None,
    vary: Settings | None = None,
    repeats: int | None = None,
    full: bool = False,
    save: PathLike | None = None,
    against: PathLike | None = None,
    plot: PathLike | None = None,
    runs_dir: PathLike | None = None,
    quiet: bool = False,
) -> Study:
    """Time an experiment on each device, and say which is faster. It trains only copies.

        gpurun.bench({"model": Net, "dataset": (x, y), "train": {}})

    `contenders` is a list of devices, or one key with its values; by default, every usable device.
    `vary` is one key with the sizes to compare them at. With `full`, whole runs are timed. `save`
    writes the result for another machine's `against`, and `plot` draws it as .png or .svg.
    For a bundled experiment, `against` may also be "h100".
    """
    from gpurun.studies.bench.runner import BenchRunner

    with calling(runs_dir, quiet) as call:
        source = open_file_or_script(experiment, with_shorthands(overrides), call.context)
        if isinstance(contenders, list | tuple):
            contenders = {"device.name": contenders}
        files = views.Files(save=optional_path(save), plot=optional_path(plot))
        files.check()
        runner = BenchRunner.of(
            source,
            call.context,
            contenders=list(_alternatives(source, "contenders", contenders).items()),
            vary=list(_alternatives(source, "vary", vary).items()),
            repeats=repeats,
            full=full,
            against=optional_path(against),
        )
        source.objects.pack()
        record = runner.run()
        if runner.stopped_by:
            warn(f"So far:\n{views.view(record).as_text()}")
        if runner.has_measured:
            files.write(record)
        runner.raise_unless_measured()
        return study_of_bench(record)


def _as_list(given: Any) -> list[Any]:
    if isinstance(given, list | tuple):
        return list(given)
    return [given]


def _alternatives(source: Source, keyword: str, given: Any) -> dict[str, Any]:
    """Checks `vary` or `contenders`, and returns each key's values as a file would have them."""
    refusal = InputError('give keys with lists, as in {"optimizer.lr": [0.1, 0.01]}', key=keyword)
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise refusal
    alternatives = {}
    for key, values in given.items():
        is_range = keyword == "vary" and isinstance(values, Mapping)
        if is_range:
            values = [values]
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise refusal
        alternatives[key] = [source.as_written(value, key) for value in values]
        if not alternatives[key]:
            raise refusal
    return alternatives
