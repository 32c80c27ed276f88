"""Inside a worker: checks a setting, or trains its seeds."""

import functools
import gc
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpurun import signals
from gpurun.assembly import loading
from gpurun.assembly.stage import Stage, staged
from gpurun.assembly.watches import selectable
from gpurun.contract.errors import InputError
from gpurun.engines import stacked
from gpurun.experiment.experiment import Experiment
from gpurun.experiment.resolve import resolve
from gpurun.experiment.usercode import Loader
from gpurun.explain import explain, explaining
from gpurun.host import Host
from gpurun.runner import opening, single, starting
from gpurun.runner.driver import drive
from gpurun.runner.session import Session, saving_together
from gpurun.store import locks, saving
from gpurun.store.folder import RunFolder
from gpurun.studies.sweep.jobs import HELD_OUT, Job, Trial
from gpurun.training.randomness import Generators
from gpurun.workers import Worker

_FEWEST_ROWS_TO_SPARE = 50
_FEWEST_STACKED_SEEDS = 4
# A worker of a killed sweep may still be saving this trial.
_LOCK_WAIT_SECONDS = 30


def _experiment(job: Job, host: Host) -> Experiment:
    source = job.plan.source_for(job.settings, job.folder).overridden(job.changes)
    return resolve(source, host.registry)


def check(job: Job, host: Host) -> dict[str, Any]:
    """Builds the setting, and says how it would be trained and ranked."""
    experiment = _experiment(job, host)
    with staged(experiment, host) as stage, explaining(InputError, experiment.label):
        splits = loading.load(experiment, Loader(), Generators(stage.placement), host).splits
        holds_out = (
            "validation" not in splits
            and not experiment.train.validation
            and len(splits["train"]) >= _FEWEST_ROWS_TO_SPARE
            and job.plan.metric != "train_loss"
        )
        if holds_out:
            train = experiment.train.model_copy(update={"validation": HELD_OUT})
            experiment = replace(experiment, train=train)
        many = job.plan.seeds >= _FEWEST_STACKED_SEEDS and job.plan.budget is None
        if experiment.start_from:
            # The last seed, to warn if the earlier run has trained on its test rows.
            experiment = replace(experiment, seed=experiment.seed + job.plan.seeds - 1)
        assembly = starting.assemble_from_start(experiment, stage, job.plan.seeds if many else 1)
        training = assembly.training
        metrics = training.evaluate.metrics
        usual = next((m.name for m in metrics if m.name in ("accuracy", "rmse")), "loss")
        wanted = job.plan.metric or (usual if "validation" in training.splits else "train_loss")
        metric, direction = selectable("sweep.metric", wanted, training.splits, metrics)
        stacks = training.engine.name == "stacked" and job.plan.budget is None
        return {
            "holds_out": holds_out,
            "metric": metric,
            "direction": direction,
            "stacks": stacks,
            "warnings": assembly.warnings,
        }


def train(job: Job, host: Host) -> dict[str, str]:
    """Results go to the trials' folders. Returns, by id, the errors that could not."""
    experiment, errors = _experiment(job, host), dict[str, str]()
    with signals.deferred() as stop:
        for group in [job.trials] if job.stacks else [(trial,) for trial in job.trials]:
            with staged(experiment, _with_own_threads(job, group, host)) as stage:
                failures, pruned = _train_together(job, group, experiment, stage, stop)
                if failures:
                    # An error's traceback and the run hold each other, and with them its tensors.
                    gc.collect()
            errors |= failures
            if pruned or Worker.is_retiring:
                break
    return errors


def _train_together(
    job: Job, group: Sequence[Trial], experiment: Experiment, stage: Stage, stop: signals.Stop
) -> tuple[dict[str, str], bool]:
    """The errors by id, and whether the setting was pruned."""
    sessions, errors = [], {}
    with ExitStack() as cleanup:
        with saving_together(experiment, len(group)):
            for trial in group:
                try:
                    if not stop.signal_number:
                        sessions += _open(job, trial, experiment, stage, cleanup)
                except (Exception, SystemExit) as error:
                    errors[trial.id] = str(explain(error))
        if job.is_hopeless and sessions and group[0].seed == job.plan.first_seed:
            sessions[0].is_hopeless = job.is_hopeless
        for cohort in _cohorts(sessions):
            drive(cohort, stop)
    errors |= {s.folder.path.name: str(s.error) for s in sessions if s.error}
    return errors, any(session.record.get("stopped_by") == "pruning" for session in sessions)


def _with_own_threads(job: Job, group: Sequence[Trial], host: Host) -> Host:
    assert job.folder
    folder = RunFolder(job.folder / group[0].id)
    return single.with_threads_of(folder.record(), host) if folder.exists() else host


def _open(
    job: Job, trial: Trial, experiment: Experiment, stage: Stage, cleanup: ExitStack
) -> list[Session]:
    """Empty if the trial turns out to be finished."""
    assert job.folder
    folder, began = RunFolder(job.folder / trial.id), time.perf_counter()
    # The plan's count, not this job's, so that a resumed trial gets the same threads.
    seeds = job.plan.seeds if job.stacks else 1
    if folder.exists():
        cleanup.callback(locks.acquire(folder.path, _LOCK_WAIT_SECONDS).release)
        if (record := folder.record())["status"] == "finished":
            return []
        changes = {key: value for key, value in job.changes.items() if key.startswith("device")}
        stored = single.stored_experiment(folder, record, changes, stage.host)
        return [opening.open_again(stored, stage, folder, record, seeds)]
    assembly = starting.assemble_from_start(replace(experiment, seed=trial.seed), stage, seeds)
    make_folder = functools.partial(_made, folder.path)
    setup = time.perf_counter() - began
    return [opening.open_new(assembly, stage, make_folder, job.origin, setup, cleanup)]


def _made(folder: Path) -> Path:
    with saving.writing(folder):
        folder.mkdir(exist_ok=True)
    return folder


def _cohorts(sessions: Sequence[Session]) -> list[list[Session]]:
    """Those that can take their steps together, joined into stacks."""
    cohorts: dict[object, list[Session]] = defaultdict(list)
    for session in sessions:
        engine, step = session.training.engine, session.training.progress.step
        key = (step, stacked.shapes(engine)) if isinstance(engine, stacked.Stacked) else session
        cohorts[key].append(session)
    for cohort in cohorts.values():
        engines = (session.training.engine for session in cohort)
        if members := [engine for engine in engines if isinstance(engine, stacked.Stacked)]:
            stacked.join(members)
    return list(cohorts.values())
