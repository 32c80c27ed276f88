"""Inside a worker: trains a setting's seeds."""

import gc
import json
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from gpurun.callbacks.monitors import Pruning, RankedBy
from gpurun.config.experiment import Experiment
from gpurun.config.layers import flatten
from gpurun.contract import secrets
from gpurun.contract.callback import Callback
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
from gpurun.store.folder import SET_ASIDE, RunFolder
from gpurun.store.records import DataSignature, Json, RunRecord, Trial
from gpurun.store.tensors import sha256
from gpurun.studies.sweep import lockstep, outside_faults
from gpurun.studies.sweep.jobs import Job, JobResult
from gpurun.studies.sweep.outside_faults import DataChanged, OutsideFault
from gpurun.studies.sweep.state import (
    LOCK_WAIT_SECONDS,
    forget_failure,
    set_aside,
    set_aside_if_unrepeatable,
)
from gpurun.training.build import build
from gpurun.training.training import Training


def train(job: Job, context: RunContext) -> JobResult:
    """Trains a job's trials, as one stack or one by one. Their results go to their folders."""
    groups = [job.trials]
    if not job.is_stacked:
        groups = [(trial,) for trial in job.trials]
    errors: dict[str, str] = {}
    warnings: list[str] = []
    shared = Shared()
    with signals.deferred() as stop:
        for trials in groups:
            group = _TrialGroup(job, trials, stop, shared)
            group.run(context)
            errors |= group.errors
            warnings += group.warnings
            if group.errors:
                # An error's traceback and the run hold each other, and with them its tensors.
                gc.collect()
            if group.outside_fault:
                return JobResult(error=RunError(group.outside_fault), trial_errors=errors)
            if group.is_pruned or Worker.is_retiring:
                break
    return JobResult(trial_errors=errors, warnings=warnings)


class _TrialGroup:
    """Trials that train together: one, or a stack."""

    def __init__(
        self, job: Job, trials: Sequence[Trial], stop: signals.Stop, shared: Shared
    ) -> None:
        self.errors: dict[str, str] = {}
        """By id, the trials' own. They may not have reached the folders."""
        self.warnings: list[str] = []
        """Of trackers that have failed."""
        self.outside_fault: str | None = None
        self.is_pruned = False
        self._job = job
        self._trials = trials
        self._stop = stop
        self._shared = shared
        self._blameless: list[Trial] = []
        """Those that the outside fault has stopped, which must not count as failed."""
        self._read_while_training: list[tuple[Trial, DataSignature]] = []
        """Those whose data is not in memory, with what it was at their start."""

    def _folder(self, trial: Trial) -> RunFolder:
        assert self._job.folder
        return RunFolder(self._job.folder / trial.id)

    def run(self, context: RunContext) -> None:
        try:
            self._set_aside_those_that_cannot_go_on()
            experiment = outside_faults.experiment_of(self._job, self._job.settings, context)
            first_folder = self._folder(self._trials[0])
            if first_folder.exists():
                context = launch.with_threads_of(first_folder.record(), context)
            with open_runtime(experiment, context) as runtime:
                self._train(experiment, runtime)
                if self._read_while_training and not runtime.device.fault():
                    self._check_data_afterwards(runtime)
        except (Exception, SystemExit) as error:
            self._assign_blame(self._trials, error, context)
        for trial in self._blameless:
            self.errors.pop(trial.id, None)
            forget_failure(self._folder(trial))

    def _set_aside_those_that_cannot_go_on(self) -> None:
        for trial in self._trials:
            folder = self._folder(trial)
            if not folder.exists():
                continue
            if self._job.restarts_damaged and _is_damaged(folder):
                set_aside(folder)
            else:
                set_aside_if_unrepeatable(folder, self._job.expected_data.get(trial.seed))

    def _train(self, experiment: Experiment, runtime: Runtime) -> None:
        with ExitStack() as cleanup:
            with lockstep.saving_together(experiment, len(self._trials)):
                recorders = self._start_all(experiment, runtime, cleanup)
            lockstep.train(recorders, self._stop)
        self.warnings = [text for recorder in recorders for text in recorder.trackers.warnings]
        records = [recorder.record for recorder in recorders]
        self.errors |= {record.id: record.error for record in records if record.error}
        self.is_pruned |= any(record.stopped_by == "pruning" for record in records)

    def _start_all(
        self, experiment: Experiment, runtime: Runtime, cleanup: ExitStack
    ) -> list[Recorder]:
        """Builds or reopens each trial, and returns the recorders of those that are to train."""
        recorders = []
        for trial in self._trials:
            if self._stop.signal_number or self.outside_fault:
                break
            try:
                if self._folder(trial).exists():
                    recorder = self._reopen(trial, experiment, runtime, cleanup)
                else:
                    recorder = self._create(trial, experiment, runtime)
                if recorder:
                    recorders.append(cleanup.enter_context(recorder))
            except (Exception, SystemExit) as error:
                if runtime.device.fault():
                    self.errors[trial.id] = str(explain(error))
                else:
                    self._assign_blame([trial], error, runtime.context)
        return recorders

    def _create(self, trial: Trial, experiment: Experiment, runtime: Runtime) -> Recorder:
        job = self._job
        began = time.perf_counter()
        signature = outside_faults.signature_of(job, trial.seed, fingerprint=None)
        seeded = replace(experiment, seed=trial.seed)
        training = build(
            seeded,
            runtime,
            seeds=job.stacked_seeds,
            shared=self._shared,
            callbacks=self._callbacks(trial, experiment),
        )
        self._check_data(trial, signature, training)
        outside_faults.require_same_start(job, seeded, runtime.context)
        path = self._folder(trial).path
        with saving.writing(path):
            path.mkdir(exist_ok=True)
        return Recorder.create(training, job.origin | _first_weights_field(training), began, path)

    def _reopen(
        self, trial: Trial, experiment: Experiment, runtime: Runtime, cleanup: ExitStack
    ) -> Recorder | None:
        """Rebuilds a trial that has begun, or returns None if it turns out to be finished."""
        job = self._job
        folder = self._folder(trial)
        signature = outside_faults.signature_of(job, trial.seed, fingerprint=None)
        try:
            cleanup.callback(locks.acquire(folder.path, LOCK_WAIT_SECONDS).release)
        except Error as error:
            raise OutsideFault(str(error)) from None
        record = folder.record()
        if record.status == "finished":
            # A cluster may run a job again from its start.
            self.is_pruned = record.stopped_by == "pruning"
            return None
        overrides = {key: value for key, value in job.overrides.items() if key.startswith("device")}
        objects = job.plan.objects
        with_secrets = _masked_settings(record, experiment)
        stored = launch.stored_experiment(folder, overrides, runtime.context, objects, with_secrets)
        callbacks = self._callbacks(trial, experiment)
        recorder = reopen(stored, runtime, folder, job.stacked_seeds, callbacks)
        self._check_data(trial, signature, recorder.training)
        return recorder

    def _callbacks(self, trial: Trial, experiment: Experiment) -> list[Callback]:
        """Returns the callbacks that guard this trial's score, and prune it if one should.

        A search judges a setting by its first seed.
        """
        grid = self._job.grid
        callbacks: list[Callback] = []
        if grid.metric and grid.direction:
            callbacks.append(RankedBy(grid.metric))
        if self._job.should_prune and trial.seed == grid.first_seed:
            callbacks.append(Pruning(self._job.should_prune, experiment.train))
        return callbacks

    def _check_data(self, trial: Trial, signature: DataSignature, training: Training) -> None:
        """Completes the signature of the data that a trial has loaded, and compares it."""
        expected = self._job.expected_data.get(trial.seed)
        if expected is None or expected.fingerprint:
            signature.fingerprint = training.loaded.fingerprint
        elif expected.steady_fingerprint:
            signature.steady_fingerprint = training.loaded.steady_fingerprint
        outside_faults.require_same_data(self._job, signature, training.runtime)
        if not training.loaded.is_in_memory:
            self._read_while_training.append((trial, signature))

    def _check_data_afterwards(self, runtime: Runtime) -> None:
        """Checks that the trials' data is still what it was when they began.

        A Dataset may read its files at each step, so they could change under the trial.
        """
        for trial, signature in self._read_while_training:
            try:
                outside_faults.require_unchanged(self._job, signature, runtime)
            except OutsideFault as fault:
                self.outside_fault = str(fault)
                self._blameless.append(trial)
                if isinstance(fault, DataChanged):
                    set_aside(self._folder(trial))
                    self.outside_fault += (
                        f" {trial.id} may have read both, and is moved to {SET_ASIDE}/."
                    )

    def _assign_blame(
        self, trials: Sequence[Trial], error: BaseException, context: RunContext
    ) -> None:
        """Counts an error as these trials' own, unless something outside them has caused it."""
        fault = None
        if not Worker.is_retiring:
            fault = outside_faults.outside_cause(self._job, trials[0].seed, error, context)
        if fault:
            self.outside_fault = str(fault)
            self._blameless += trials
        else:
            self.errors |= {trial.id: str(explain(error)) for trial in trials}


def _masked_settings(record: RunRecord, experiment: Experiment) -> Json:
    """Returns the sweep's values of the settings in which a trial's record masks a secret."""
    settings = flatten(experiment.document())
    return {
        key: settings[key]
        for key, stored in flatten(record.experiment).items()
        if key in settings and secrets.is_stored_in(json.dumps(stored))
    }


def _is_damaged(folder: RunFolder) -> bool:
    try:
        open_run(folder)
        with Inbox():
            checkpoints.load(folder)
    except InputError as error:
        return not isinstance(error, NewerFormat)
    return False


def _first_weights_field(training: Training) -> Json:
    """Returns the record's digest of the first weights, which shows seeds that share them.

    There is none where they do so on purpose: with start_from, or as constants.
    """
    weights = dict(training.learner.model.named_parameters())
    are_constant = all((each == each.flatten()[:1]).all() for each in weights.values())
    if training.experiment.start_from or are_constant:
        return {}
    return {"first_weights_sha256": sha256(weights)}
