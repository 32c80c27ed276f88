"""Inside a worker: trains a setting's seeds."""

import gc
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from gpurun.callbacks.monitors import Pruning
from gpurun.config.experiment import Experiment
from gpurun.contract.errors import Error, InputError, RunError
from gpurun.contract.messages import Inbox
from gpurun.process import signals
from gpurun.process.context import RunContext
from gpurun.process.explain import explain
from gpurun.process.workers import Worker
from gpurun.runner import launch
from gpurun.runner.recorder import Recorder
from gpurun.runner.resuming import reopen
from gpurun.runtime.runtime import Runtime, open_runtime
from gpurun.setup.sharing import Shared
from gpurun.setup.stored import open_run
from gpurun.store import checkpoints, locks, saving
from gpurun.store.files import NewerFormat
from gpurun.store.folder import RunFolder
from gpurun.store.records import Json, Trial, Witness
from gpurun.store.tensors import sha256
from gpurun.studies.sweep import input_checks, lockstep
from gpurun.studies.sweep.jobs import Done, Job
from gpurun.studies.sweep.retries import LOCK_WAIT_SECONDS, SHELF, forget_failure, set_aside
from gpurun.training.build import build
from gpurun.training.training import Training


def train(job: Job, context: RunContext) -> Done:
    """Results go to the trials' folders."""
    errors = dict[str, str]()
    shared = Shared()
    with signals.deferred() as stop:
        for trials in [job.trials] if job.stacks else [(trial,) for trial in job.trials]:
            group = _Group(job, trials, stop, shared)
            group.run(context)
            errors |= group.errors
            if group.errors:
                # An error's traceback and the run hold each other, and with them its tensors.
                gc.collect()
            if group.fault or group.is_pruned or Worker.is_retiring:
                break
    return Done(error=RunError(group.fault) if group.fault else None, trial_errors=errors)


class _Group:
    """Trials that train together: one, or a stack."""

    def __init__(
        self, job: Job, trials: Sequence[Trial], stop: signals.Stop, shared: Shared
    ) -> None:
        self._shared = shared
        self._job, self._trials, self._stop = job, trials, stop
        self.errors: dict[str, str] = {}
        """By id, the trials' own. They may not have reached the folders."""
        self.fault: str | None = None
        """Of the surroundings."""
        self.is_pruned = False
        self._spared: list[Trial] = []
        self._streamed: list[tuple[Trial, Witness]] = []

    def _folder(self, trial: Trial) -> RunFolder:
        assert self._job.folder
        return RunFolder(self._job.folder / trial.id)

    def run(self, context: RunContext) -> None:
        try:
            for folder in map(self._folder, self._trials if self._job.retries else ()):
                if folder.exists() and _is_damaged(folder):
                    set_aside(folder)
            experiment = input_checks.experiment_of(self._job, self._job.settings, context)
            if (first := self._folder(self._trials[0])).exists():
                context = launch.with_threads_of(first.record(), context)
            with open_runtime(experiment, context) as runtime:
                self._train(experiment, runtime)
                if self._streamed and not runtime.device.fault():
                    self._check_streamed(runtime)
        except (Exception, SystemExit) as error:
            self._blame(self._trials, error, context)
        for trial in self._spared:
            self.errors.pop(trial.id, None)
            forget_failure(self._folder(trial))

    def _train(self, experiment: Experiment, runtime: Runtime) -> None:
        recorders = []
        with ExitStack() as cleanup:
            with lockstep.saving_together(experiment, len(self._trials)):
                for trial in self._trials:
                    if self._stop.signal_number or self.fault:
                        break
                    try:
                        if recorder := self._open(trial, experiment, runtime, cleanup):
                            recorders.append(cleanup.enter_context(recorder))
                    except (Exception, SystemExit) as error:
                        if runtime.device.fault():
                            self.errors[trial.id] = str(explain(error))
                        else:
                            self._blame([trial], error, runtime.context)
            lockstep.train(recorders, self._stop)
        records = [recorder.record for recorder in recorders]
        self.errors |= {record.id: record.error for record in records if record.error}
        self.is_pruned = any(record.stopped_by == "pruning" for record in records)

    def _blame(self, trials: Sequence[Trial], error: BaseException, context: RunContext) -> None:
        seed = trials[0].seed
        if not Worker.is_retiring and (
            fault := input_checks.to_blame(self._job, seed, error, context)
        ):
            self.fault = str(fault)
            self._spared += trials
        else:
            self.errors |= {trial.id: str(explain(error)) for trial in trials}

    def _check_streamed(self, runtime: Runtime) -> None:
        """A Dataset may read its files at each step, so they could change under the trial."""
        for trial, own in self._streamed:
            try:
                input_checks.require_unchanged(self._job, own, runtime)
            except input_checks.Unfit as fault:
                self.fault = str(fault)
                self._spared.append(trial)
                if isinstance(fault, input_checks.DataChanged):
                    set_aside(self._folder(trial))
                    self.fault += f" {trial.id} may have read both, and is moved to {SHELF}/."

    def _open(
        self, trial: Trial, experiment: Experiment, runtime: Runtime, cleanup: ExitStack
    ) -> Recorder | None:
        """None if the trial turns out to be finished."""
        job, folder, began = self._job, self._folder(trial), time.perf_counter()
        # The plan's count, not this job's, so that a resumed trial gets the same threads.
        seeds, callbacks = job.plan.seeds if job.stacks else 1, []
        if job.is_hopeless and trial.seed == job.plan.first_seed:
            callbacks.append(Pruning(job.is_hopeless, experiment.train))
        own = input_checks.seen(job, trial.seed, None)
        if folder.exists():
            try:
                cleanup.callback(locks.acquire(folder.path, LOCK_WAIT_SECONDS).release)
            except Error as error:
                raise input_checks.Unfit(str(error)) from None
            if folder.record().status == "finished":
                return None
            changes = {key: value for key, value in job.changes.items() if key.startswith("device")}
            stored = launch.stored_experiment(
                folder, changes, runtime.context, job.plan.source.objects
            )
            recorder = reopen(stored, runtime, folder, seeds, callbacks)
            self._hold_to_the_data(trial, own, recorder.training)
            return recorder
        seeded = replace(experiment, seed=trial.seed)
        training = build(seeded, runtime, seeds=seeds, shared=self._shared, callbacks=callbacks)
        self._hold_to_the_data(trial, own, training)
        input_checks.require_same_start(job, seeded, runtime.context)
        with saving.writing(folder.path):
            folder.path.mkdir(exist_ok=True)
        return Recorder.create(training, job.origin | _first_weights(training), began, folder.path)

    def _hold_to_the_data(self, trial: Trial, own: Witness, training: Training) -> None:
        witness = self._job.witnesses.get(trial.seed)
        if witness is None or witness.fingerprint:
            own.fingerprint = training.loaded.fingerprint
        elif witness.steady_fingerprint:
            own.steady_fingerprint = training.loaded.steady_fingerprint
        input_checks.require_same_data(self._job, own, training.runtime)
        if not training.loaded.is_in_memory:
            self._streamed.append((trial, own))


def _is_damaged(folder: RunFolder) -> bool:
    try:
        open_run(folder)
        with Inbox():
            checkpoints.load(folder)
    except InputError as error:
        return not isinstance(error, NewerFormat)
    return False


def _first_weights(training: Training) -> Json:
    """Nothing where the seeds share them on purpose: with start_from, or as constants."""
    weights = dict(training.learner.model.named_parameters())
    are_constant = all((each == each.flatten()[:1]).all() for each in weights.values())
    if training.experiment.start_from or are_constant:
        return {}
    return {"first_weights_sha256": sha256(weights)}
