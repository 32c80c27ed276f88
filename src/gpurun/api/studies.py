"""gpurun.sweep and gpurun.bench."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gpurun.api.calls import PathLike, Settings, calling, with_shorthands
from gpurun.api.results import Study, study_of
from gpurun.config.source import Source, open_source, plain
from gpurun.contract.errors import InputError
from gpurun.usercode import live
from gpurun.views import bench as views
from gpurun.views.keywords import as_keywords


def sweep(
    experiment: PathLike | Settings,
    overrides: Settings | None = None,
    *,
    vary: Settings | None = None,
    seeds: int | None = None,
    folds: int | None = None,
    trials: int | None = None,
    device: str | None = None,
    jobs: int | None = None,
    executor: str = "local",
    address: str | None = None,
    dry_run: bool = False,
    runs_dir: PathLike | None = None,
    quiet: bool = False,
) -> Study:
    """Run an experiment with many settings and seeds, and rank the settings.

        gpurun.sweep(experiment, vary={"optimizer.lr": [0.1, 0.01]}, seeds=5)

    `folds` cross-validates. With `trials`, Optuna searches, and a key's values may be a range:
    {"low": 1e-4, "high": 1, "log": True}. `jobs` trials run at once. Each trial gets its own copy
    of a module, so give the class for each seed to draw its own weights.
    """
    from gpurun.studies.sweep import runner
    from gpurun.studies.sweep.plan import make_plan

    with calling(runs_dir, quiet) as call:
        counts = {"sweep.seeds": seeds, "sweep.folds": folds, "sweep.trials": trials}
        source = _source(experiment, with_shorthands(overrides, counts | {"device.name": device}))
        varied = _alternatives(source, "vary", vary)
        plan = make_plan(
            source, varied, plain({"name": executor, "jobs": jobs, "address": address})
        )
        call.unstored = live.unstored(plan.choices())
        source.objects.pack()
        record = runner.start(plan, call.context, dry_run)
        if record.status == "failed":
            call.observer.warn(f"{record.trials[0].id} failed: {record.trials[0].error}")
        runner.raise_unless_ended(record)
        return study_of(record, source.objects)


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
    """
    import pandas as pd

    from gpurun.studies.bench.runner import BenchRunner

    with calling(runs_dir, quiet) as call:
        source = _source(experiment, with_shorthands(overrides, {}))
        if isinstance(contenders, list | tuple):
            contenders = {"device.name": contenders}
        files = views.Files(*(None if each is None else Path(each) for each in (save, plot)))
        files.check()
        runner = BenchRunner.of(
            source,
            call.context,
            list(_alternatives(source, "contenders", contenders).items()),
            list(_alternatives(source, "vary", vary).items()),
            repeats,
            full,
            None if against is None else Path(against),
        )
        source.objects.pack()
        record = runner.run()
        study = Study(
            table=pd.DataFrame(views.measured_rows(record)),
            verdict=as_keywords("\n".join(views.conclusions(record))),
            record=record,
        )
        if runner.stopped_by:
            call.observer.warn(f"So far:\n{views.view(record).as_text()}")
        if runner.has_measured:
            files.write(record)
        runner.raise_unless_measured()
        return study


def _source(experiment: PathLike | Settings, overrides: Settings) -> Source:
    source = open_source(experiment).overridden(overrides)
    # A worker has no such module, so the object goes along.
    for key, name in live.names_in(source.merged(), places=("__main__",)):
        source.objects.take_from_main(name, key.removeprefix("sweep."))
    return source


def _alternatives(source: Source, keyword: str, given: Any) -> dict[str, Any]:
    def refusal() -> InputError:
        return InputError(f'{keyword}: give keys with lists, as in {{"optimizer.lr": [0.1, 0.01]}}')

    if not isinstance(given, Mapping | None):
        raise refusal()
    found = {}
    for key, values in (given or {}).items():
        if isinstance(values, Mapping) and keyword == "vary":
            values = [values]
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise refusal()
        found[key] = [source.as_written(each, key) for each in values]
        if not found[key]:
            raise refusal()
    return found
