"""Inside a worker: checks a setting, or trains its seeds."""

import gc
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from gpurun.assembly import loading
from gpurun.assembly.build import build
from gpurun.contract.errors import InputError
from gpurun.experiment.experiment import Experiment
from gpurun.experiment.resolve import resolve
from gpurun.process import signals
from gpurun.process.context import RunContext
from gpurun.process.explain import explain, explaining
from gpurun.process.workers import Worker
from gpurun.runner import launch
from gpurun.runner.recorder import Recorder
from gpurun.runner.resuming import reopen
from gpurun.store import locks, saving
from gpurun.store.folder import RunFolder
from gpurun.store.records import Trial
from gpurun.studies.sweep import lockstep
from gpurun.studies.sweep.jobs import HELD_OUT, Checked, Job
from gpurun.training.monitors import Pruning, selectable
from gpurun.training.runtime import Runtime, open_runtime

_FEWEST_ROWS_TO_SPARE = 50
_FEWEST_STACKED_SEEDS = 4
# A worker of a killed sweep may still be saving this trial.
_LOCK_WAIT_SECONDS = 30


def _experiment(job: Job, context: RunContext) -> Experiment:
    source = job.plan.source_for(job.settings, job.folder).overridden(job.changes)
    return resolve(source, context.registry)


def check(job: Job, context: RunContext) -> Checked:
    """Builds the setting, and says how it would be trained and ranked."""
    experiment, plan = _experiment(job, context), job.plan
    with open_runtime(experiment, context) as runtime, explaining(InputError, experiment.label):
        splits = loading.load(experiment, runtime).splits
        holds_out = (
            "validation" not in splits
            and not experiment.train.validation
            and len(splits["train"]) >= _FEWEST_ROWS_TO_SPARE
            and plan.metric != "train_loss"
        )
        if holds_out:
            train = experiment.train.model_copy(update={"validation": HELD_OUT})
            experiment = replace(experiment, train=train)
        if experiment.start_from:
            # The last seed, to warn if the earlier run has trained on its test rows.
            experiment = replace(experiment, seed=experiment.seed + plan.seeds - 1)
        may_stack = plan.seeds >= _FEWEST_STACKED_SEEDS and plan.budget is None
        training = build(experiment, runtime, seeds=plan.seeds if may_stack else 1)
        metrics = training.evaluator.metrics
        usual = next((m.name for m in metrics if m.name in ("accuracy", "rmse")), "loss")
        wanted = plan.metric or (usual if "validation" in training.splits else "train_loss")
        metric, direction = selectable("sweep.metric", wanted, training.splits, metrics)
        stacks = training.engine.name == "stacked" and plan.budget is None
        return Checked(holds_out, metric, direction, stacks, training.warnings)


def train(job: Job, context: RunContext) -> dict[str, str]:
    """Results go to the trials' folders. Returns the errors by id, which may not have."""
    assert job.folder
    experiment, errors = _experiment(job, context), dict[str, str]()
    with signals.deferred() as stop:
        for group in [job.trials] if job.stacks else [(trial,) for trial in job.trials]:
            first = RunFolder(job.folder / group[0].id)
            own = launch.with_threads_of(first.record(), context) if first.exists() else context
            with open_runtime(experiment, own) as runtime:
                failures, pruned = _train_together(job, group, experiment, runtime, stop)
                if failures:
                    # An error's traceback and the run hold each other, and with them its tensors.
                    gc.collect()
            errors |= failures
            if pruned or Worker.is_retiring:
                break
    return errors


def _train_together(
    job: Job, group: Sequence[Trial], experiment: Experiment, runtime: Runtime, stop: signals.Stop
) -> tuple[dict[str, str], bool]:
    """The errors by id, and whether the setting was pruned."""
    recorders, errors = [], {}
    with ExitStack() as cleanup:
        with lockstep.saving_together(experiment, len(group)):
            for trial in group:
                try:
                    if not stop.signal_number and (
                        recorder := _open(job, trial, experiment, runtime, cleanup)
                    ):
                        recorders.append(cleanup.enter_context(recorder))
                except (Exception, SystemExit) as error:
                    errors[trial.id] = str(explain(error))
        for cohort in lockstep.cohorts(recorders):
            lockstep.train(cohort, stop)
    records = [recorder.record for recorder in recorders]
    errors |= {record.id: record.error for record in records if record.error}
    return errors, any(record.stopped_by == "pruning" for record in records)


def _open(
    job: Job, trial: Trial, experiment: Experiment, runtime: Runtime, cleanup: ExitStack
) -> Recorder | None:
    """None if the trial turns out to be finished."""
    assert job.folder
    folder, began = RunFolder(job.folder / trial.id), time.perf_counter()
    # The plan's count, not this job's, so that a resumed trial gets the same threads.
    seeds, callbacks = job.plan.seeds if job.stacks else 1, []
    if job.is_hopeless and trial.seed == job.plan.first_seed:
        callbacks.append(Pruning(job.is_hopeless, experiment.train.epochs))
    if folder.exists():
        cleanup.callback(locks.acquire(folder.path, _LOCK_WAIT_SECONDS).release)
        if folder.record().status == "finished":
            return None
        changes = {key: value for key, value in job.changes.items() if key.startswith("device")}
        stored = launch.stored_experiment(folder, changes, runtime.context)
        return reopen(stored, runtime, folder, seeds, callbacks)
    seeded = replace(experiment, seed=trial.seed)
    training = build(seeded, runtime, seeds=seeds, callbacks=callbacks)
    with saving.writing(folder.path):
        folder.path.mkdir(exist_ok=True)
    return Recorder.create(training, job.origin, began, folder.path)
