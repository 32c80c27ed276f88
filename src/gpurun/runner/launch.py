"""Starts or resumes a run, after the checks that need no torch and so answer at once."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from gpurun.config.experiment import Experiment
from gpurun.config.resolve import resolve
from gpurun.config.source import Source, open_source
from gpurun.contract import spelling
from gpurun.contract.errors import InputError, RunError
from gpurun.process.context import RunContext
from gpurun.process.explain import explaining
from gpurun.process.ranks import Ranks
from gpurun.store import locks, provenance
from gpurun.store.catalog import how_to_start_from
from gpurun.store.folder import RunFolder
from gpurun.store.records import RunRecord, SweepRecord
from gpurun.usercode.live import LiveObjects

# The data's options too, since its fingerprint guards the rows: the files may have moved.
_CHANGEABLE = (
    "train.epochs",
    "train.steps",
    "train.workers",
    "train.cache",
    "train.worker_timeout_seconds",
    "train.engine",
    "train.checkpoint_every_seconds",
    "trackers",
    "device",
    "dataset",
)
# The schedulers whose rates do not depend on the run's length.
_ENDLESS = ("step", "plateau", "constant")


def check(source: Source, context: RunContext) -> RunRecord:
    experiment = resolve(source, context.registry)
    context.import_torch(experiment)
    from gpurun.runner.run import dry_run

    return dry_run(experiment, context)


def start(source: Source, context: RunContext, profile: bool = False) -> RunRecord:
    experiment = resolve(source, context.registry)
    if source.is_stored and experiment.model.component.defaults:
        context.observer.note(
            "The file's first line marks it as a run's own, so no model's defaults apply."
        )
    if profile:
        if not experiment.trains:
            problem = f"{spelling.switch('profile')} needs [train], with epochs to time"
            raise InputError(problem).at(source.label)
        experiment = resolve(source.overridden({"train.engine": "eager"}), context.registry)
    origin = provenance.origin(source.folder)
    context.import_torch(experiment)
    from gpurun.runner.run import run

    with explaining(RunError):
        return run(experiment, context, origin, profile)


def check_resume_options(
    record: RunRecord | SweepRecord, has_overrides: bool, jobs: int | None, retry_failed: bool
) -> None:
    if isinstance(record, SweepRecord):
        if has_overrides:
            raise InputError("a sweep's settings cannot change midway. Start a new sweep.")
    elif jobs:
        raise InputError(f"--jobs is for sweeps, and {record.id} is one run")
    elif retry_failed:
        raise InputError(
            f"--retry-failed is for sweeps, and {record.id} is one run. Leave that out: "
            "a failed run resumes like a stopped one."
        )


def resume(
    folder: RunFolder,
    overrides: Mapping[str, Any],
    context: RunContext,
    objects: LiveObjects | None = None,
) -> RunRecord:
    with explaining(RunError), ExitStack() as cleanup:
        # An unreadable or newer record is refused before the folder is touched.
        record = folder.record()
        if Ranks.from_environment().leads:
            cleanup.callback(locks.acquire(folder.path).release)
            record = folder.record()
        objects = objects or LiveObjects()
        experiment = stored_experiment(folder, overrides, context, objects)
        if record.status == "finished":
            train, way_out = experiment.train, how_to_start_from(record)
            unit = "steps" if train.steps else "epochs"
            extends = f"train.{unit}" in overrides
            has_stopped = record.stopped_by not in (None, "pruning")
            if extends and has_stopped:
                raise InputError(
                    f"{record.id} stopped early, so more {unit} would not run. "
                    f"To train on, {way_out}."
                )
            if not (extends and getattr(train, unit) > getattr(record, unit)):
                scheduler = experiment.scheduler
                keeps_rates = not scheduler or scheduler.code or scheduler.core_name in _ENDLESS
                advice = f"To train on, {way_out}."
                if experiment.trains and keeps_rates and not has_stopped:
                    advice = f"--set train.{unit}=N, if higher, extends it."
                context.observer.note(f"It has finished. {advice}")
                return record
        objects.require(experiment.document())
        context.import_torch(experiment)
        from gpurun.runner import run

        return run.resume(experiment, with_threads_of(record, context), folder)


def with_threads_of(record: RunRecord, context: RunContext) -> RunContext:
    """The last bits depend on the thread count, so a run keeps its own where the cores allow."""
    if record.threads > (os.cpu_count() or 1):
        return context
    return replace(context, slot=replace(context.slot, threads=record.threads))


def stored_experiment(
    folder: RunFolder, overrides: Mapping[str, Any], context: RunContext, objects: LiveObjects
) -> Experiment:
    way_out = how_to_start_from(folder.record())
    for key in overrides:
        if not any(f"{key}.".startswith(f"{allowed}.") for allowed in _CHANGEABLE):
            raise InputError(
                f"a run cannot change {key} midway; only {', '.join(_CHANGEABLE)}. "
                f"For that, {way_out}."
            )
    source = replace(open_source(folder.experiment_file), is_stored=True, objects=objects)
    experiment = resolve(source.overridden(overrides), context.registry)
    trained = "train" in source.document and source.document["train"].get("epochs") != 0
    if trained and not experiment.trains:
        raise InputError(f"a run cannot be cut to 0. To score it, {way_out}.", key="train.epochs")
    if not trained and (experiment.trains or "train.epochs" in overrides):
        raise InputError(f"{folder.path.name} only evaluated its model. To train it, {way_out}.")
    return experiment
