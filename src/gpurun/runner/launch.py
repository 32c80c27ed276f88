"""Starts or resumes a run, after the checks that need no torch and so answer at once."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpurun.config.experiment import Experiment
from gpurun.config.layers import is_within, lookup
from gpurun.config.resolve import resolve
from gpurun.config.settings import CONDITIONS, LENGTHS
from gpurun.config.source import Source
from gpurun.contract import secrets, spelling
from gpurun.contract.errors import InputError, RunError
from gpurun.contract.messages import note, warn
from gpurun.process import batch_job
from gpurun.process.batch_job import BatchJob
from gpurun.process.context import RunContext
from gpurun.process.explain import explaining
from gpurun.process.ranks import Ranks
from gpurun.runner import same_settings
from gpurun.runner.same_settings import Changes, Request
from gpurun.store import catalog, ids, locks, provenance
from gpurun.store.folder import RunFolder
from gpurun.store.hints import how_to_start_from
from gpurun.store.records import RunOrSweep, RunRecord, SweepRecord
from gpurun.usercode.live import LiveObjects

# The data's options too, since its fingerprint guards the rows: the files may have moved.
_CHANGEABLE = (*LENGTHS, *CONDITIONS, "dataset")
# The schedulers whose rates do not depend on the run's length.
_ENDLESS = ("step", "plateau", "constant")


def check(source: Source, context: RunContext, run_id: str | None = None) -> RunRecord:
    """Builds the run without training it, and returns the record that it would have."""
    experiment = _resolve_new(source, context)
    if run_id is not None:
        record = _run_with_id(run_id, context)
        if record:
            _compare(Request.of(source, experiment), record)
            note(f"{run_id} has these settings, and is {record.status} at step {record.steps:,}.")
    context.import_torch(experiment)
    from gpurun.runner.run import dry_run

    return dry_run(experiment, context)


def start(
    source: Source, context: RunContext, profile: bool = False, run_id: str | None = None
) -> RunRecord:
    """Runs an experiment to its end.

    If a run has `run_id`, or a restarted batch job has begun one for this command, that goes on.
    """
    experiment = _resolve_new(source, context)
    if profile and not experiment.trains:
        problem = f"{spelling.switch('profile')} needs [train], with epochs to time"
        raise InputError(problem).at(source.label)
    if run_id is not None:
        return _start_with_id(Request.of(source, experiment), context, profile, run_id)
    job = batch_job.current()
    if job or Ranks.from_environment().size > 1:
        return _start_in_job(Request.of(source, experiment), context, profile, job)
    return _start_new(source, experiment, context, profile)


def _start_new(
    source: Source,
    experiment: Experiment,
    context: RunContext,
    profile: bool,
    choose_id: Callable[[], str] | None = None,
    given: Mapping[str, Any] | None = None,
) -> RunRecord:
    if source.is_stored and experiment.model.component.defaults:
        note("The file's first line marks it as a run's own, so no model's defaults apply.")
    origin = provenance.origin(source.users_folder, is_a_command=context.owns_process)
    origin["given"] = given
    if profile:
        experiment = resolve(source.overridden({"train.engine": "eager"}), context.registry)
    context.import_torch(experiment)
    from gpurun.runner.run import run

    with explaining(RunError):
        return run(experiment, context, origin, profile, choose_id)


# A run that is asked for again


def _start_with_id(request: Request, context: RunContext, profile: bool, run_id: str) -> RunRecord:
    """Starts the run with this id, goes on with it, or returns its record if it has finished."""
    record = _run_with_id(run_id, context)
    if not record:
        return _start_new(
            request.source, request.experiment, context, profile, lambda: run_id, request.given
        )
    context.fix_hash_seed(record)
    changes = _compare(request, record)
    if record.status != "running":
        _verify(request, record, changes, context)
    return _go_on(request, record, changes, context)


def _run_with_id(run_id: str, context: RunContext) -> RunRecord | None:
    folder = ids.find(context.runs_dir, ids.check(run_id))
    if not folder:
        return None
    if catalog.is_sweep(folder):
        raise InputError(f"{run_id} is a sweep, and this is one run. Choose another id.")
    return RunFolder(folder).record()


def _compare(request: Request, record: RunRecord) -> Changes:
    """Returns what changes in a run that goes on. Refuses other settings, and other code."""
    changes = request.changes_to(record)
    same_settings.refuse(record, changes.refused)
    same_settings.check_code(request.code, record, bool(request.source.objects.by_name))
    return changes


def _verify(request: Request, record: RunRecord, changes: Changes, context: RunContext) -> None:
    """Refuses what no setting shows to differ: other data, first weights or objects.

    It works on copies, so a module that is refused keeps its weights.
    """
    context.import_torch(request.experiment)
    from gpurun.runner.run import verify, with_copied_modules

    folder = RunFolder(Path(record.path))
    copied = with_copied_modules(request.source.objects)
    experiment = stored_experiment(folder, changes.overrides, context, copied, changes.secrets)
    with explaining(RunError):
        verify(experiment, with_threads_of(record, context), folder)


def _go_on(request: Request, record: RunRecord, changes: Changes, context: RunContext) -> RunRecord:
    """Resumes a run with the changes, or returns its record if it has no more to do."""
    is_longer = any(key in changes.overrides for key in LENGTHS)
    if record.status == "finished" and not is_longer:
        note(f"{record.id} has finished already. This is its result.")
        return record
    if record.status != "running":
        note(f"Going on with {record.id}.")
    folder = RunFolder(Path(record.path))
    return resume(folder, changes.overrides, context, request.source.objects, changes.secrets)


def _start_in_job(
    request: Request, context: RunContext, profile: bool, job: BatchJob | None
) -> RunRecord:
    """Goes on with the run that an earlier attempt of the job began, or else starts one.

    Among ranks, the leader chooses.
    """
    ranks = Ranks.from_environment()
    if ranks.size > 1:
        context.import_torch(request.experiment)
    # A process that started again would take the job's next run.
    context = replace(context, may_relaunch=False)
    run_id = ""
    if job and ranks.leads:
        run_id = _earlier_id(request, context, job)
    with explaining(RunError):
        run_id = ranks.from_leader(run_id)
    record = None
    if run_id:
        record = _run_with_id(run_id, context)
    if record:
        same_settings.warn_of_edits(request.code, record)
        return _go_on(request, record, _changes_in_job(request, record), context)
    if not job:
        return _start_new(request.source, request.experiment, context, profile)

    def choose_id() -> str:
        return run_id or job.new_id(context.runs_dir, request.experiment.name, request.identity())

    return _start_new(
        request.source, request.experiment, context, profile, choose_id, request.given
    )


def _earlier_id(request: Request, context: RunContext, job: BatchJob) -> str:
    """Returns the id that this command had in the job's earlier attempt, or "" for none."""
    while True:
        run_id = job.earlier_id(context.runs_dir, request.experiment.name, request.identity())
        if not run_id:
            return ""
        record = _run_with_id(run_id, context)
        try:
            if record:
                _verify(request, record, _changes_in_job(request, record), context)
        except InputError as error:
            warn(f"The job does not go on with {run_id}: {error}")
        else:
            return run_id


def _changes_in_job(request: Request, record: RunRecord) -> Changes:
    """Returns the changes but for the length, which the user may have changed by a resume."""
    changes = request.changes_to(record)
    for key in LENGTHS:
        changes.overrides.pop(key, None)
    return changes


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
    record: RunOrSweep,
    has_overrides: bool,
    executor_options: Mapping[str, Any],
    retry_failed: bool,
) -> None:
    """Refuses a run's options for a sweep, and a sweep's for a run."""
    if isinstance(record, SweepRecord):
        if has_overrides:
            raise InputError("a sweep's settings cannot change midway. Start a new sweep.")
    elif executor_options:
        option = spelling.option(next(iter(executor_options)))
        raise InputError(f"{option} is for sweeps, and {record.id} is one run")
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
    with_secrets: Mapping[str, Any] | None = None,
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
        experiment = stored_experiment(folder, overrides, context, objects, with_secrets)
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
    can_go_on = RunFolder(Path(record.path)).has_checkpoint() and not _has_stopped_early(record)
    if experiment.trains and keeps_rates and can_go_on:
        longer = spelling.override(f"train.{_length_unit(experiment)}", "N")
        return f"{longer}, if higher, extends it."
    return f"To train on, {how_to_start_from(record)}."


def with_threads_of(record: RunRecord, context: RunContext) -> RunContext:
    """Gives a run its earlier number of threads if the cores allow, for the same last bits."""
    if record.threads > (os.cpu_count() or 1):
        return context
    return replace(context, slot=replace(context.slot, threads=record.threads))


def stored_experiment(
    folder: RunFolder,
    overrides: Mapping[str, Any],
    context: RunContext,
    objects: LiveObjects,
    with_secrets: Mapping[str, Any] | None = None,
) -> Experiment:
    """Reads a run's experiment, with those overrides that a run can take midway.

    `with_secrets` has some of the run's own settings as they were before they were masked.
    """
    record = folder.record()
    advice = how_to_start_from(record)
    for key in overrides:
        is_a_secret = secrets.is_stored_in(lookup(record.experiment, key))
        if not (is_a_secret or is_within(key, *_CHANGEABLE)):
            raise InputError(
                f"a run cannot change {key} midway; only {', '.join(_CHANGEABLE)}. "
                f"For that, {advice}."
            )
    source = folder.source(objects).overridden(with_secrets or {}, str(folder.path))
    experiment = resolve_stored(source.overridden(overrides), record, context)
    has_trained = "train" in source.document and source.document["train"].get("epochs") != 0
    if has_trained and not experiment.trains:
        raise InputError(f"a run cannot be cut to 0. To score it, {advice}.", key="train.epochs")
    if not has_trained and (experiment.trains or "train.epochs" in overrides):
        raise InputError(f"{folder.path.name} only evaluated its model. To train it, {advice}.")
    return experiment
