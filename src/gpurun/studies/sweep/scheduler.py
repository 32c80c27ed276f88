"""Hands a sweep's trials to an executor as jobs, and takes in their results."""

import math
import signal
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import NoReturn

from gpurun.config.layers import Table
from gpurun.contract.errors import Error, InputError, Interrupted, RunError, counted
from gpurun.contract.executor import MOST_ATTEMPTS, Executor, Outcome
from gpurun.contract.messages import announce, warn
from gpurun.process.context import RunContext
from gpurun.store import hints
from gpurun.store.folder import RunFolder
from gpurun.store.records import ENDED, SweepRecord, Trial
from gpurun.studies.sweep.jobs import Job, read_folders, result_of
from gpurun.studies.sweep.search import Search
from gpurun.studies.sweep.state import SweepState
from gpurun.studies.sweep.worker import work

# Each seed in a stack holds a lock file open, and macOS allows 256 open files.
_LARGEST_STACK = 128


class _JobQueue(Iterator[Job]):
    """The jobs for an executor. What an earlier job has left over goes before any new one."""

    def __init__(self, new_jobs: Iterator[Job]) -> None:
        self.left_over: deque[Job] = deque()
        self._new_jobs = new_jobs

    def __next__(self) -> Job:
        if self.left_over:
            return self.left_over.popleft()
        return next(self._new_jobs)


class Scheduler:
    """Makes jobs of the trials that have not ended, and takes in their results."""

    def __init__(
        self,
        state: SweepState,
        executor: Executor,
        context: RunContext,
        overrides: Table,
        restarts_damaged: bool = False,
    ) -> None:
        self._state = state
        self._plan = state.plan
        self._executor = executor
        self._context = context
        self._overrides = overrides
        self._restarts_damaged = restarts_damaged
        self._origin = state.record.without_secrets()["origin"]
        self._queue = _JobQueue(self._jobs())
        self._adopted: dict[str, str] = {}
        """For each trial that a job from before the resume still has, that job's `str`."""
        self._search = None
        if state.plan.budget:
            self._search = Search(
                state.plan.grids[0],
                metric=state.record.metric,
                direction=state.record.direction,
                tried=state.settings_count,
            )
        executor.attach(state.folder, announce)

    def adopt_jobs(self) -> None:
        """Takes over the jobs that have outlived the sweep's earlier process."""
        for job_name in self._executor.adopt():
            self._adopted |= dict.fromkeys(job_name.splitlines(), job_name)

    def not_adopted(self, trials: Sequence[Trial]) -> list[Trial]:
        return [trial for trial in trials if trial.id not in self._adopted]

    def check_of(self, settings: Table) -> Job:
        """Returns the job that builds a setting, and trains nothing."""
        return self._job(0, settings, trials=[])

    def look_for_random_data(self) -> None:
        """Finds the data that differs at each load, for a sweep of gpurun 0.1, which kept none."""
        by_data = {self._plan.data_key(settings): settings for settings in self._plan.to_check()}
        jobs = map(self.check_of, by_data.values())
        random_data = []
        for outcome in self._executor.run_checks(work, jobs):
            checked = result_of(outcome).checked
            if checked and checked.data.fingerprint is None:
                random_data.append(checked.data)
        self._state.expect_data(random_data)

    def run(self) -> SweepRecord:
        """Runs the trials that are left, and saves the record however that ends."""
        state = self._state
        record = state.record
        record.id = state.folder.name
        record.path = str(state.folder)
        try:
            self._run_trials()
        except KeyboardInterrupt as stop:
            self._stop()
            message = f"Stopped and saved. {hints.how_to_resume(record)}"
            raise Interrupted(message, getattr(stop, "signal_number", signal.SIGINT)) from None
        except InputError as refusal:
            self._stop()
            refusal.add_line(f"The sweep has stopped. {hints.how_to_resume(record)}")
            raise
        if all(trial.status == "failed" for trial in state.trials):
            state.save("failed")
        elif all(trial.status in ENDED for trial in state.trials):
            state.save("finished")
        else:
            state.save("interrupted")
        return record

    def _run_trials(self) -> None:
        state = self._state
        metric = state.record.metric
        total = self._plan.trial_count
        state.save()
        heading = f"{state.record.id}: {counted(total, 'trial')}"
        if self._plan.ranks:
            heading += f", ranked by {metric}"
        announce(heading)
        for outcome in self._outcomes():
            trials = self._take_in(outcome)
            if outcome.value and outcome.value.error:
                self._halt(outcome.value.error)
            ended = sum(trial.status in ENDED for trial in state.trials)
            if trials:
                self._context.observer.trials_ended(trials, ended, total, metric)
            state.save_if_due()

    def _stop(self) -> None:
        self._executor.close()
        self._state.refresh_all()
        self._state.save("interrupted")

    def _halt(self, fault: Error) -> NoReturn:
        """Stops the sweep for a fault that is no trial's own, such as changed data."""
        self._stop()
        advice = hints.how_to_resume(self._state.record)
        raise RunError(f"{fault}\nThe sweep has stopped, and no trial failed for this. {advice}")

    def _outcomes(self) -> Iterator[Outcome]:
        yield from self._executor.run(work, self._queue)
        # An executor need not ask again once it has been told that there is no job.
        while self._queue.left_over:
            yield from self._executor.run(work, self._queue)

    def _jobs(self) -> Iterator[Job]:
        """Yields the jobs. A search chooses each setting only once a worker is free for it."""
        state = self._state
        for index in range(self._plan.budget or state.settings_count):
            if self._search:
                self._choose_setting(self._search, index)
            left = [trial for trial in state.trials_of(index) if trial.status not in ENDED]
            if self._search and not left:
                self._tell_result(self._search, index)
            is_stacked = index in state.record.stacked
            for trials in self._grouped(index, left, is_stacked):
                yield self._job(index, trials[0].settings, trials, is_stacked)

    def _grouped(self, index: int, left: list[Trial], is_stacked: bool) -> list[list[Trial]]:
        """Divides a setting's trials that are left among jobs. An adopted job keeps its own."""
        adopted_jobs = [self._adopted[trial.id] for trial in left if trial.id in self._adopted]
        groups = []
        for job_name in dict.fromkeys(adopted_jobs):
            trial_ids = job_name.splitlines()
            groups.append(
                [trial for trial in self._state.trials_of(index) if trial.id in trial_ids]
            )
        if groups and self._search:
            # A search's setting has one job at a time. Any other seeds are left over from it.
            return groups
        others = self.not_adopted(left)
        size = self._trials_in_a_job(len(others), is_stacked)
        return groups + [others[start : start + size] for start in range(0, len(others), size)]

    def _choose_setting(self, search: Search, index: int) -> None:
        state = self._state
        if index < state.settings_count:
            search.replay(index, state.trials_of(index)[0].settings)
        else:
            state.add(search.ask(index))
            state.save()

    def _trials_in_a_job(self, trials_left: int, is_stacked: bool) -> int:
        """Returns how many of a setting's trials go to a worker at once.

        A search keeps a setting's seeds together. A stack is as large as leaves no one idle.
        """
        if self._search:
            return self._plan.grids[0].seeds
        if not is_stacked:
            return 1
        stacks = max(1, math.ceil(trials_left / _LARGEST_STACK))
        if not self._executor.has_queue:
            stacks = max(stacks, math.ceil(self._executor.slots / self._state.settings_count))
        return max(1, math.ceil(trials_left / stacks))

    def _job(
        self, index: int, settings: Table, trials: Sequence[Trial], is_stacked: bool = False
    ) -> Job:
        state = self._state
        expected_data = {}
        for trial in trials:
            signature = state.known_data.expected_for(trial)
            if signature:
                expected_data[trial.seed] = signature
        should_prune = None
        if self._search and trials:
            should_prune = self._search.pruner(index)
        files = None
        if not self._executor.shares_disk:
            needed = [*self._plan.code_folders.values(), *(trial.id for trial in trials)]
            files = read_folders(state.folder, needed)
        return Job(
            plan=self._plan,
            index=index,
            settings=settings,
            runs_dir=self._context.runs_dir,
            folder=state.folder,
            trials=tuple(trials),
            is_stacked=is_stacked,
            overrides=self._overrides,
            origin=self._origin,
            restarts_damaged=self._restarts_damaged,
            expected_data=expected_data,
            should_prune=should_prune,
            files=files,
            sweep_created=state.record.created,
        )

    def _take_in(self, outcome: Outcome) -> list[Trial]:
        """Brings a job's trials up to date. Returns them, less those that get another job."""
        state = self._state
        job = outcome.job
        result = result_of(outcome)
        RunFolder(state.folder).write_files(result.files)
        self._pass_on(result.warnings)
        trial_ids = {trial.id for trial in job.trials}
        trials = [trial for trial in state.trials_of(job.index) if trial.id in trial_ids]
        errors = result.trial_errors
        if outcome.error and not outcome.may_retry:
            errors = dict.fromkeys(trial_ids, outcome.error)
        state.refresh(trials, errors)
        if self._search:
            trials = state.trials_of(job.index)
        left = [trial for trial in trials if trial.status not in ENDED]

        next_job = None
        if 0 < len(left) < len(trial_ids) and result.has_worker_retired:
            next_job = self._job(job.index, job.settings, left, job.is_stacked)
        elif left and outcome.may_retry and (outcome.error or not result.error):
            next_job = self._next_attempt(outcome, left)
        if next_job:
            self._queue.left_over.append(next_job)
            return [trial for trial in trials if trial.status in ENDED]
        if self._search:
            self._tell_result(self._search, job.index)
        return trials

    def _next_attempt(self, outcome: Outcome, left: list[Trial]) -> Job | None:
        """Returns the job that goes on with trials that were cut short, or else fails them."""
        job = outcome.job
        cause = outcome.error or "it was told to stop, as before a time limit"
        saved_steps = sum(_saved_steps(self._state.folder_of(trial)) for trial in left)
        vain_attempts = 0
        if len(left) == len(job.trials) and saved_steps <= job.saved_steps:
            saved_steps = job.saved_steps
            vain_attempts = job.vain_attempts + 1
        if vain_attempts == MOST_ATTEMPTS:
            error = f"it was cut short {vain_attempts} times with no new step saved: {cause}"
            self._state.refresh(left, {trial.id: error for trial in left})
            return None
        announce(f"{left[0].id} was cut short, and runs again: {cause}")
        self._state.set_aside_unrepeatable(left)
        next_job = self._job(job.index, job.settings, left, job.is_stacked)
        return replace(next_job, saved_steps=saved_steps, vain_attempts=vain_attempts)

    def _pass_on(self, warnings: Sequence[str]) -> None:
        """Shows and records a tracker's first failure. The later trials' differ only in detail."""
        notes = self._state.record.notes
        for text in warnings:
            subject = text.partition(":")[0]
            if not any(subject in earlier for earlier in notes):
                warn(text)
                notes.append(f"Warning: {text}")

    def _tell_result(self, search: Search, index: int) -> None:
        """Gives the search a setting's mean score, if every finished seed has a score."""
        trials = self._state.trials_of(index)
        metric = self._state.record.metric
        values = [trial.metrics.get(metric) for trial in trials if trial.status == "finished"]
        scores = [value for value in values if value is not None]
        mean = None
        if scores and len(scores) == len(values):
            mean = fmean(scores)
        search.tell(index, self._state.curve(index), mean, is_pruned=trials[0].status == "pruned")


def _saved_steps(folder: RunFolder) -> int:
    """Returns the step of a trial's latest save. Its history may have got further."""
    with suppress(Error):
        return folder.saved_record().steps
    return 0
