"""Hands the trials to an executor, and keeps sweep.json."""

import math
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NoReturn

from gpurun.config.resolve import resolve_executor
from gpurun.config.source import Table
from gpurun.contract import spelling
from gpurun.contract.errors import Error, InputError, Interrupted, RunError, require
from gpurun.contract.executor import Executor, Outcome
from gpurun.process import signals
from gpurun.process.context import RunContext
from gpurun.process.explain import explaining
from gpurun.store import catalog, locks
from gpurun.store.folder import RunFolder
from gpurun.store.records import SweepRecord, Trial
from gpurun.studies import statistics
from gpurun.studies.sweep import preparing
from gpurun.studies.sweep.jobs import Job, pack
from gpurun.studies.sweep.plan import Plan
from gpurun.studies.sweep.search import Search
from gpurun.studies.sweep.state import ENDED, SweepState
from gpurun.studies.sweep.worker import work
from gpurun.usercode.live import LiveObjects

# Each seed in a stack holds a lock file open, and macOS allows 256 open files.
_LARGEST_STACK = 128


def start(plan: Plan, context: RunContext, dry_run: bool = False) -> SweepRecord:
    if plan.budget:
        require("optuna", "a search")
    plan, name, code = preparing.resolve_all(plan, context)
    statistics.preload()
    with _executor(plan, context) as executor, ExitStack() as cleanup:
        checks, witnesses = preparing.check_all(plan, code, executor, context)
        record = preparing.new_record(plan, name, checks)
        folder = Path(name) if dry_run else catalog.create(context.runs_dir, name)
        record.ranks_on_trained_rows = any(check.ranks_on_trained_rows for check in checks)
        state = SweepState(folder, record, plan.source.objects)
        state.hold_to(witnesses)
        for settings in [] if plan.budget else plan.grid():
            state.add(settings)
        if dry_run:
            return record
        cleanup.callback(locks.acquire(folder).release)
        RunFolder(folder).write_files(code.files)
        return SweepRunner(state, executor, context, {}).run()


def resume(
    folder: Path,
    device: str | None,
    slots: int | None,
    context: RunContext,
    retry_failed: bool = False,
    objects: LiveObjects | None = None,
) -> SweepRecord:
    catalog.read_sweep(folder)
    with ExitStack() as cleanup:
        cleanup.callback(locks.acquire(folder).release)
        with explaining(InputError, f"{folder / catalog.SWEEP_FILE} is damaged"):
            state = SweepState(folder, catalog.read_sweep(folder), objects)
            if any(Path(trial.id).name != trial.id for trial in state.trials):
                raise InputError("a trial's id is not a folder's name")
        if retry_failed or state.record.status != "finished":
            preparing.require_same_objects(state.plan)
        plan = replace(
            state.plan, executor=state.plan.executor | ({"jobs": slots} if slots else {})
        )
        executor = cleanup.enter_context(_executor(plan, context))
        changes = {"device.name": device} if device else {}
        runner = SweepRunner(state, executor, context, changes, retry_failed)
        if not state.record.witnesses and (retry_failed or state.record.status == "interrupted"):
            runner.look_for_random_data()
        state.refresh_all()
        if retry_failed:
            state.retry_failed()
        elif {t.status for t in state.trials} - {"finished", "pruned"} == {"failed"}:
            retry = spelling.switch("retry_failed")
            context.observer.note(f"Failed trials run again only with {retry}.")
        state.set_aside_unrepeatable()
        return runner.run()


def raise_unless_ended(record: SweepRecord) -> None:
    if record.status == "failed":
        raise RunError("every trial failed")
    if record.status == "interrupted":
        raise RunError(f"some trials were stopped. {catalog.how_to_resume(record)}")


@contextmanager
def _executor(plan: Plan, context: RunContext) -> Iterator[Executor]:
    choice = resolve_executor(plan.executor, context.registry)
    with ExitStack() as stack:
        if "PYTHONHASHSEED" not in os.environ:
            # Or data that follows the order of a set of strings would differ in each worker.
            os.environ["PYTHONHASHSEED"] = "0"
            stack.callback(os.environ.pop, "PYTHONHASHSEED")
        stack.enter_context(signals.raising())
        stack.enter_context(explaining(RunError))
        yield stack.enter_context(closing(choice.build()))


class SweepRunner:
    def __init__(
        self,
        state: SweepState,
        executor: Executor,
        context: RunContext,
        changes: Table,
        retries: bool = False,
    ) -> None:
        self.retries = retries
        self.state, self.executor, self.context, self.changes = state, executor, context, changes
        self.plan, record = state.plan, state.record
        self.left_over: list[Job] = []
        self.search = None
        if self.plan.budget:
            self.search = Search(self.plan, record.metric, record.direction, state.settings_count)

    def look_for_random_data(self) -> None:
        """For a sweep of gpurun 0.1, whose only witnesses are its trials."""
        distinct = {self.plan.data_key(settings): settings for settings in self.plan.to_check()}
        checking = (self.job(0, settings, [], stacks=False) for settings in distinct.values())
        checks = (
            preparing.done_of(outcome).checked for outcome in self.executor.run(work, checking)
        )
        witnesses = [check.witness for check in checks if check]
        self.state.hold_to([witness for witness in witnesses if witness.fingerprint is None])

    def run(self) -> SweepRecord:
        state, record = self.state, self.state.record
        record.id, record.path = state.folder.name, str(state.folder)
        total = self.plan.seeds * (self.plan.budget or state.settings_count)
        try:
            state.save()
            self.context.observer.note(
                f"{record.id}: {preparing.counted(total, 'trial')}, ranked by {record.metric}"
            )
            for outcome in self.outcomes():
                trials = self.take_in(outcome)
                if outcome.value and outcome.value.error:
                    self.halt(outcome.value.error)
                ended = sum(trial.status in ENDED for trial in state.trials)
                self.context.observer.trials_ended(trials, ended, total, record.metric)
                state.save(now=False)
        except KeyboardInterrupt as stop:
            self.stop()
            message = f"Stopped and saved. {catalog.how_to_resume(record)}"
            raise Interrupted(message, getattr(stop, "signal_number", signal.SIGINT)) from None
        status = (
            "finished" if all(trial.status in ENDED for trial in state.trials) else "interrupted"
        )
        state.save("failed" if all(trial.status == "failed" for trial in state.trials) else status)
        return record

    def stop(self) -> None:
        self.executor.close()
        self.state.refresh_all()
        self.state.save("interrupted")

    def halt(self, fault: Error) -> NoReturn:
        self.stop()
        way_on = catalog.how_to_resume(self.state.record)
        raise RunError(f"{fault}\nThe sweep has stopped, and no trial failed for this. {way_on}")

    def outcomes(self) -> Iterator[Outcome]:
        yield from self.executor.run(work, self.jobs())
        while self.left_over:
            again, self.left_over = self.left_over, []
            yield from self.executor.run(work, again)

    def jobs(self) -> Iterator[Job]:
        state, search = self.state, self.search
        for index in range(self.plan.budget or state.settings_count):
            if search and index < state.settings_count:
                search.ask(index, state.trials_of(index)[0].settings)
            elif search:
                state.add(search.ask(index))
                state.save()
            left = [trial for trial in state.trials_of(index) if trial.status not in ENDED]
            if search and not left:
                self.tell(index)
            stacks = index in state.record.stacked
            size = self.plan.seeds if search else self.stack_size(len(left)) if stacks else 1
            for at in range(0, len(left), size):
                yield self.job(index, left[0].settings, left[at : at + size], stacks)

    def stack_size(self, seeds: int) -> int:
        """As large as leaves no worker idle."""
        pieces = max(
            math.ceil(self.executor.slots / self.state.settings_count),
            math.ceil(seeds / _LARGEST_STACK),
        )
        return max(1, math.ceil(seeds / pieces))

    def job(self, index: int, settings: Table, trials: Sequence[Trial], stacks: bool) -> Job:
        needed = [*self.plan.code_folders.values(), *(trial.id for trial in trials)]
        return Job(
            plan=self.plan,
            index=index,
            settings=settings,
            runs_dir=self.context.runs_dir,
            folder=self.state.folder,
            trials=tuple(trials),
            stacks=stacks,
            changes=self.changes,
            origin=self.state.record.origin,
            retries=self.retries,
            witnesses={t.seed: w for t in trials if (w := self.state.witnesses.nearest(t))},
            is_hopeless=self.search.pruner(index) if self.search and trials else None,
            files=None if self.executor.shares_disk else pack(self.state.folder, needed),
        )

    def take_in(self, outcome: Outcome) -> list[Trial]:
        job, done = outcome.job, preparing.done_of(outcome)
        ids = {trial.id for trial in job.trials}
        RunFolder(self.state.folder).write_files(done.files)
        trials = [trial for trial in self.state.trials_of(job.index) if trial.id in ids]
        errors = dict.fromkeys(ids, outcome.error) if outcome.error else done.trial_errors
        self.state.refresh(trials, errors)
        left = [trial for trial in trials if trial.status not in ENDED]
        if 0 < len(left) < len(trials) and done.retired:
            self.left_over.append(self.job(job.index, job.settings, left, job.stacks))
        elif self.search:
            self.tell(job.index)
        return trials

    def tell(self, index: int) -> None:
        assert self.search
        trials, metric = self.state.trials_of(index), self.state.record.metric
        values = [trial.metrics.get(metric) for trial in trials if trial.status == "finished"]
        known = [value for value in values if value is not None]
        mean = fmean(known) if values and known == values else None
        self.search.tell(index, self.state.curve(index), mean, trials[0].status == "pruned")
