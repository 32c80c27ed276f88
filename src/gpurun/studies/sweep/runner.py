"""Checks every setting, hands the trials to an executor, and keeps sweep.json."""

import math
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NoReturn

from gpurun.contract.errors import Error, InputError, Interrupted, OutOfMemory, RunError, require
from gpurun.contract.executor import Executor, Outcome
from gpurun.experiment.resolve import resolve, resolve_executor
from gpurun.experiment.source import Table
from gpurun.experiment.usercode import CodeSnapshot, snapshot
from gpurun.process import signals
from gpurun.process.context import RunContext
from gpurun.process.explain import explaining
from gpurun.store import catalog, locks, provenance
from gpurun.store.files import FORMAT
from gpurun.store.folder import RunFolder
from gpurun.store.records import SweepRecord, Total, Trial, Witness
from gpurun.studies import statistics
from gpurun.studies.sweep.jobs import HELD_OUT, Checked, Done, Job, pack
from gpurun.studies.sweep.plan import Plan
from gpurun.studies.sweep.search import Search
from gpurun.studies.sweep.state import ENDED, SweepState
from gpurun.studies.sweep.witnesses import agreed, data_key
from gpurun.studies.sweep.worker import work

# Each seed in a stack holds a lock file open, and macOS allows 256 open files.
_LARGEST_STACK = 128


def start(plan: Plan, context: RunContext, dry_run: bool = False) -> SweepRecord:
    if plan.budget:
        require("optuna", "a search")
    plan, name, code = _resolve_all(plan, context)
    statistics.preload()
    with _executor(plan, context) as executor, ExitStack() as cleanup:
        checks, witnesses = _check_all(plan, code, executor, context)
        record = _new_record(plan, name, checks)
        folder = Path(name) if dry_run else catalog.create(context.runs_dir, name)
        state = SweepState(folder, record)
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
) -> SweepRecord:
    catalog.read_sweep(folder)
    with ExitStack() as cleanup:
        cleanup.callback(locks.acquire(folder).release)
        with explaining(InputError, f"{folder / catalog.SWEEP_FILE} is damaged"):
            state = SweepState(folder, catalog.read_sweep(folder))
            if any(Path(trial.id).name != trial.id for trial in state.trials):
                raise InputError("a trial's id is not a folder's name")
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
            context.observer.note("Failed trials run again only with --retry-failed.")
        state.discard_unrepeatable()
        return runner.run()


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


def _resolve_all(plan: Plan, context: RunContext) -> tuple[Plan, str, CodeSnapshot]:
    """The checks that need no torch."""
    code_files: dict[Path, None] = {}
    for settings in plan.to_check():
        experiment = resolve(plan.source_for(settings), context.registry)
        if not experiment.trains:
            raise InputError(f"{experiment.label}: a sweep ranks trained models, and needs [train]")
        code_files |= dict.fromkeys(experiment.code_files)
    if experiment.start_from == "last" and "start_from" not in plan.space:
        # In a moment, the last will be this sweep.
        first = {"start_from": catalog.find_run(context.runs_dir, "last").path}
        plan = replace(plan, source=plan.source.overridden(first))
    code = snapshot(code_files)
    folders = {str(folder): name for folder, name in code.folders.items()}
    return replace(plan, first_seed=experiment.seed, code_folders=folders), experiment.name, code


def _check_all(
    plan: Plan, code: CodeSnapshot, executor: Executor, context: RunContext
) -> tuple[list[Checked], list[Witness]]:
    files = None if executor.shares_disk else code.files
    to_check = plan.to_check()
    context.observer.note(f"Checking {_counted(len(to_check), 'setting')}")

    def indices() -> Iterator[int]:
        yield from range(len(to_check))
        # Workers that would be idle repeat a check, so that all import torch at the same time.
        trials = plan.seeds * (plan.budget or len(to_check))
        yield from [0] * (min(executor.slots, trials) - len(to_check))

    checking = (
        Job(plan=plan, index=at, settings=to_check[at], runs_dir=context.runs_dir, files=files)
        for at in indices()
    )
    checks: dict[int, Checked] = {}
    repeated_too = []
    for outcome in executor.run(work, checking):
        done, job = _done(outcome), outcome.job
        if done.checked:
            checks[job.index] = done.checked
            repeated_too.append(done.checked)
            continue
        chosen = ", ".join(f"{key} = {value}" for key, value in job.settings.items())
        problem = f"with {chosen}: {done.error}" if chosen else str(done.error)
        # Too large for this machine is a result, not a mistake; and it may kill the worker.
        if outcome.error is None and not isinstance(done.error, OutOfMemory):
            raise InputError(f"{problem}\nNo trial was started.")
        context.observer.warn(problem)
    if not checks:
        raise InputError(f"{problem}\nNo trial was started.")
    if len({(check.metric, check.holds_out) for check in checks.values()}) > 1:
        raise InputError(
            "the settings differ in their validation rows or metric, so they cannot be "
            "ranked together. Set train.validation and sweep.metric."
        )
    unchecked = replace(next(iter(checks.values())), stacks=False)
    return [checks.get(at, unchecked) for at in range(len(to_check))], agreed(repeated_too)


def _done(outcome: Outcome) -> Done:
    done: Done = outcome.value if outcome.error is None else Done(error=RunError(outcome.error))
    return done


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' if number > 1 else ''}"


def _new_record(plan: Plan, name: str, checks: Sequence[Checked]) -> SweepRecord:
    first = checks[0]
    notes = list(dict.fromkeys(f"Warning: {text}" for c in checks for text in c.warnings))
    if first.holds_out:
        plan = replace(plan, source=plan.source.overridden({"train.validation": HELD_OUT}))
        notes.append("A tenth of the training rows is held out to rank on.")
    if first.metric == "train_loss" and not plan.metric:
        notes.append(
            "There are too few rows to spare for validation, so this ranks on training loss."
        )
    return SweepRecord(
        format=FORMAT,
        kind="sweep",
        id="",
        name=name,
        path="",
        status="running",
        created=provenance.now(),
        metric=first.metric,
        direction=first.direction,
        metrics={},
        notes=notes,
        seconds=Total(total=0),
        trials=[],
        groups=[],
        best=None,
        ahead=None,
        verdict="",
        plan=plan.stored(),
        stacked=[index for index, check in enumerate(checks) if check.stacks],
        origin=provenance.origin(plan.source.folder),
    )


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
        distinct = {data_key(settings): settings for settings in self.plan.to_check()}
        checking = (self.job(0, settings, [], stacks=False) for settings in distinct.values())
        checks = (_done(outcome).checked for outcome in self.executor.run(work, checking))
        witnesses = [check.witness for check in checks if check]
        self.state.hold_to([witness for witness in witnesses if witness.fingerprint is None])

    def run(self) -> SweepRecord:
        state, record = self.state, self.state.record
        record.id, record.path = state.folder.name, str(state.folder)
        total = self.plan.seeds * (self.plan.budget or state.settings_count)
        try:
            state.save()
            self.context.observer.note(
                f"{record.id}: {_counted(total, 'trial')}, ranked by {record.metric}"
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
        job, done = outcome.job, _done(outcome)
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
