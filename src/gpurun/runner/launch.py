"""Starts or resumes a run, after the checks that need no torch and so answer at once."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from gpurun.config.experiment import Experiment
from gpurun.config.layers import is_within, lookup
from gpurun.config.resolve import resolve
from gpurun.config.source import Source
from gpurun.contract import secrets, spelling
from gpurun.contract.errors import InputError, RunError
from gpurun.contract.messages import note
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
    """Builds the run without training it, and returns the record that it would have."""
    experiment = _resolve_new(source, context)
    context.import_torch(experiment)
    from gpurun.runner.run import dry_run

    return dry_run(experiment, context)


def start(source: Source, context: RunContext, profile: bool = False) -> RunRecord:
    """Runs an experiment to its end."""
    experiment = _resolve_new(source, context)
    if source.is_stored and experiment.model.component.defaults:
        note("The file's first line marks it as a run's own, so no model's defaults apply.")
    if profile:
        if not experiment.trains:
            problem = f"{spelling.switch('profile')} needs [train], with epochs to time"
            raise InputError(problem).at(source.label)
        experiment = resolve(source.overridden({"train.engine": "eager"}), context.registry)
    origin = provenance.origin(source.folder, is_a_command=context.owns_process)
    context.import_torch(experiment)
    from gpurun.runner.run import run

    with explaining(RunError):
        return run(experiment, context, origin, profile)


def _resolve_new(source: Source, context: RunContext) -> Experiment:
    experiment = resolve(source, context.registry)
    if context.may_relaunch and experiment.project_files():
        context.fix_hash_seed()
    return experiment


def resolve_stored(source: Source, record: RunRecord, context: RunContext) -> Experiment:
    """Resolves a run's own experiment. An error names the plugins that have changed since."""
    try:
        return resolve(source, context.registry)
    except InputError as error:
        installed = {entry.distribution: entry.version for entry in context.registry.installed}
        for name in record.plugins:
            then = record.versions.get(name)
            if installed.get(name) != then:
                now = f"{installed[name]} is installed" if name in installed else "it is missing"
                error.add_line(f"The run was made with {name} {then}, and {now}.")
        raise


def check_resume_options(
    record: RunRecord | SweepRecord, has_overrides: bool, jobs: int | None, retry_failed: bool
) -> None:
    """Refuses a run's options for a sweep, and a sweep's for a run."""
    if isinstance(record, SweepRecord):
        if has_overrides:
            raise InputError("a sweep's settings cannot change midway. Start a new sweep.")
    elif jobs:
        raise InputError(f"{spelling.option('jobs')} is for sweeps, and {record.id} is one run")
    elif retry_failed:
        raise InputError(
            f"{spelling.switch('retry_failed')} is for sweeps, and {record.id} is one run. "
            "Leave that out: a failed run resumes like a stopped one."
        )


def resume(
    folder: RunFolder,
    overrides: Mapping[str, Any],
    context: RunContext,
    objects: LiveObjects | None = None,
) -> RunRecord:
    """Goes on with a stopped run, or with a finished one that the overrides make longer."""
    with explaining(RunError), ExitStack() as cleanup:
        # An unreadable or newer record is refused before the folder is touched.
        record = folder.record()
        context.fix_hash_seed(record)
        if Ranks.from_environment().leads:
            cleanup.callback(locks.acquire(folder.path).release)
            record = folder.record()
        objects = objects or LiveObjects()
        experiment = stored_experiment(folder, overrides, context, objects)
        if record.status == "finished" and not _is_extended(record, experiment, overrides):
            note(f"It has finished. {_how_to_train_on(record, experiment)}")
            return record
        objects.require(experiment.document())
        context.import_torch(experiment)
        from gpurun.runner import run

        return run.resume(experiment, with_threads_of(record, context), folder)


def _length_unit(experiment: Experiment) -> str:
    return "steps" if experiment.train.steps else "epochs"


def _has_stopped_early(record: RunRecord) -> bool:
    return record.stopped_by not in (None, "pruning")


def _is_extended(record: RunRecord, experiment: Experiment, overrides: Mapping[str, Any]) -> bool:
    """Whether the overrides give a finished run more to do."""
    unit = _length_unit(experiment)
    if f"train.{unit}" not in overrides:
        return False
    if _has_stopped_early(record):
        raise InputError(
            f"{record.id} stopped early, so more {unit} would not run. "
            f"To train on, {how_to_start_from(record)}."
        )
    return bool(getattr(experiment.train, unit) > getattr(record, unit))


def _how_to_train_on(record: RunRecord, experiment: Experiment) -> str:
    scheduler = experiment.scheduler
    keeps_rates = not scheduler or scheduler.code or scheduler.core_name in _ENDLESS
    if experiment.trains and keeps_rates and not _has_stopped_early(record):
        longer = spelling.override(f"train.{_length_unit(experiment)}", "N")
        return f"{longer}, if higher, extends it."
    return f"To train on, {how_to_start_from(record)}."


def with_threads_of(record: RunRecord, context: RunContext) -> RunContext:
    """Gives a run its earlier number of threads if the cores allow, for the same last bits."""
    if record.threads > (os.cpu_count() or 1):
        return context
    return replace(context, slot=replace(context.slot, threads=record.threads))


def stored_experiment(
    folder: RunFolder, overrides: Mapping[str, Any], context: RunContext, objects: LiveObjects
) -> Experiment:
    """Reads a run's experiment, with those overrides that a run can take midway."""
    record = folder.record()
    advice = how_to_start_from(record)
    for key in overrides:
        is_a_secret = secrets.is_stored_in(lookup(record.experiment, key))
        if not (is_a_secret or any(is_within(key, allowed) for allowed in _CHANGEABLE)):
            raise InputError(
                f"a run cannot change {key} midway; only {', '.join(_CHANGEABLE)}. "
                f"For that, {advice}."
            )
    source = folder.source(objects)
    experiment = resolve_stored(source.overridden(overrides), record, context)
    has_trained = "train" in source.document and source.document["train"].get("epochs") != 0
    if has_trained and not experiment.trains:
        raise InputError(f"a run cannot be cut to 0. To score it, {advice}.", key="train.epochs")
    if not has_trained and (experiment.trains or "train.epochs" in overrides):
        raise InputError(f"{folder.path.name} only evaluated its model. To train it, {advice}.")
    return experiment
