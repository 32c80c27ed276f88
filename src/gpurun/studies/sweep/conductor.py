"""Checks every setting, hands the trials to an executor, and keeps the book."""

import math
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from gpurun import signals
from gpurun.contract.errors import InputError, Interrupted, RunError, require
from gpurun.contract.executor import Executor, Outcome
from gpurun.experiment.resolve import resolve, resolve_executor
from gpurun.experiment.source import Table
from gpurun.experiment.usercode import Snapshot, snapshot
from gpurun.explain import OUT_OF_MEMORY, TOO_LARGE, explaining
from gpurun.host import Host
from gpurun.runner.single import how_to_resume
from gpurun.store import catalog, files, locks, provenance
from gpurun.store.folder import Record, RunFolder
from gpurun.studies import statistics
from gpurun.studies.sweep import jobs
from gpurun.studies.sweep.book import ENDED, Book
from gpurun.studies.sweep.jobs import Job, Trial
from gpurun.studies.sweep.plan import Plan
from gpurun.studies.sweep.search import Search

# Each seed in a stack holds a lock file open, and macOS allows 256 open files.
_LARGEST_STACK = 128


def start(plan: Plan, host: Host, dry_run: bool = False) -> Record:
    if plan.budget:
        require("optuna", "a search")
    plan, name, code = _resolve_all(plan, host)
    statistics.preload()
    with _executor(plan, host) as executor, ExitStack() as cleanup:
        checks = _check_all(plan, code, executor, host)
        record = _new_record(plan, name, checks)
        folder = Path(name) if dry_run else catalog.create(host.runs_dir, name)
        book = Book(folder, record)
        for settings in [] if plan.budget else plan.grid():
            book.add(settings)
        if dry_run:
            return record
        cleanup.callback(locks.acquire(folder).release)
        RunFolder(folder).write_files(code.files)
        return _Conductor(book, executor, host, {}).conduct()


def resume(folder: Path, device: str | None, slots: int | None, host: Host) -> Record:
    catalog.read(folder)
    with ExitStack() as cleanup:
        cleanup.callback(locks.acquire(folder).release)
        with explaining(InputError, f"{folder / catalog.SWEEP_FILE} is damaged"):
            book = Book(folder, catalog.read(folder))
            if any(Path(row["id"]).name != row["id"] for row in book.rows):
                raise InputError("a trial's id is not a folder's name")
        plan = replace(book.plan, executor=book.plan.executor | ({"jobs": slots} if slots else {}))
        for index in range(book.settings_count):
            book.refresh(book.rows_of(index))
        executor = cleanup.enter_context(_executor(plan, host))
        return _Conductor(book, executor, host, {"device.name": device} if device else {}).conduct()


@contextmanager
def _executor(plan: Plan, host: Host) -> Iterator[Executor]:
    choice = resolve_executor(plan.executor, host.registry)
    with signals.raising(), explaining(RunError), closing(choice.build()) as executor:
        yield executor


def _resolve_all(plan: Plan, host: Host) -> tuple[Plan, str, Snapshot]:
    """The checks that need no torch."""
    code_files: dict[Path, None] = {}
    for settings in plan.to_check():
        experiment = resolve(plan.source_for(settings), host.registry)
        if not experiment.trains:
            raise InputError(f"{experiment.label}: a sweep ranks trained models, and needs [train]")
        code_files |= dict.fromkeys(experiment.code_files)
    if experiment.start_from == "last" and "start_from" not in plan.space:
        # In a moment, the last will be this sweep.
        first = {"start_from": catalog.find_run(host.runs_dir, "last").path}
        plan = replace(plan, source=plan.source.overridden(first))
    code = snapshot(code_files)
    folders = {str(folder): name for folder, name in code.folders.items()}
    return replace(plan, first_seed=experiment.seed, code_folders=folders), experiment.name, code


def _check_all(plan: Plan, code: Snapshot, executor: Executor, host: Host) -> list[Table]:
    parcel = None if executor.shares_disk else code.files
    to_check = plan.to_check()
    host.observer.note(f"Checking {len(to_check):,} setting{'s' * (len(to_check) > 1)}")

    def indices() -> Iterator[int]:
        yield from range(len(to_check))
        # Workers that would be idle repeat a check, so that all import torch at the same time.
        trials = plan.seeds * (plan.budget or len(to_check))
        yield from [0] * (min(executor.slots, trials) - len(to_check))

    checking = (
        Job(plan=plan, index=index, settings=to_check[index], runs_dir=host.runs_dir, parcel=parcel)
        for index in indices()
    )
    checks, problems = {}, []
    for outcome in executor.run(jobs.work, checking):
        if outcome.error is None:
            checks[outcome.job.index] = outcome.value.value
        # Too large for this machine is a result, not a mistake.
        elif not any(sign in outcome.error for sign in (OUT_OF_MEMORY, TOO_LARGE, "its process")):
            problems.append(_with_settings(outcome))
            break
        else:
            host.observer.warn(last := _with_settings(outcome))
    if problems or not checks:
        raise InputError(f"{problems[0] if problems else last}\nNo trial was started.")
    usual = next(iter(checks.values()))
    if len({(check["metric"], check["holds_out"]) for check in checks.values()}) > 1:
        raise InputError(
            "the settings differ in their validation rows or metric, so they cannot be "
            "ranked together. Set train.validation and sweep.metric."
        )
    return [checks.get(index, usual | {"stacks": False}) for index in range(len(to_check))]


def _with_settings(outcome: Outcome) -> str:
    chosen = ", ".join(f"{key} = {value}" for key, value in outcome.job.settings.items())
    return f"with {chosen}: {outcome.error}" if chosen else str(outcome.error)


def _new_record(plan: Plan, name: str, checks: Sequence[Table]) -> Record:
    first = checks[0]
    notes = list(dict.fromkeys(f"Warning: {text}" for c in checks for text in c["warnings"]))
    if first["holds_out"]:
        plan = replace(plan, source=plan.source.overridden({"train.validation": jobs.HELD_OUT}))
        notes.append("A tenth of the training rows is held out to rank on.")
    if first["metric"] == "train_loss" and not plan.metric:
        notes.append(
            "There are too few rows to spare for validation, so this ranks on training loss."
        )
    return {
        "format": files.FORMAT,
        "kind": "sweep",
        "id": "",
        "name": name,
        "path": "",
        "status": "running",
        "created": provenance.now(),
        "metric": first["metric"],
        "direction": first["direction"],
        "notes": notes,
        "seconds": {"total": 0.0},
        "trials": [],
        "plan": plan.stored(),
        "stacked": [index for index, check in enumerate(checks) if check["stacks"]],
        "origin": provenance.origin(plan.source.folder),
    }


class _Conductor:
    def __init__(self, book: Book, executor: Executor, host: Host, changes: Table) -> None:
        self.book, self.executor, self.host, self.changes = book, executor, host, changes
        self.plan, record = book.plan, book.record
        self.left_over: list[Job] = []
        self.search = None
        if self.plan.budget:
            self.search = Search(
                self.plan, record["metric"], record["direction"], book.settings_count
            )

    def conduct(self) -> Record:
        book, record = self.book, self.book.record
        record |= {"id": book.folder.name, "path": str(book.folder)}
        total = self.plan.seeds * (self.plan.budget or book.settings_count)
        try:
            book.save()
            self.host.observer.note(
                f"{record['id']}: {total:,} trial{'s' * (total > 1)}, ranked by {record['metric']}"
            )
            for outcome in self.outcomes():
                rows = self.take_in(outcome)
                ended = sum(row["status"] in ENDED for row in book.rows)
                self.host.observer.trials_ended(rows, ended, total, record["metric"])
                book.save(now=False)
        except KeyboardInterrupt as stop:
            self.executor.close()
            for index in range(book.settings_count):
                book.refresh(book.rows_of(index))
            book.save("interrupted")
            message = f"Stopped and saved. {how_to_resume(record)}"
            raise Interrupted(message, getattr(stop, "signal_number", signal.SIGINT)) from None
        status = "finished" if all(row["status"] in ENDED for row in book.rows) else "interrupted"
        book.save("failed" if all(row["status"] == "failed" for row in book.rows) else status)
        return record

    def outcomes(self) -> Iterator[Outcome]:
        yield from self.executor.run(jobs.work, self.jobs())
        while self.left_over:
            again, self.left_over = self.left_over, []
            yield from self.executor.run(jobs.work, again)

    def jobs(self) -> Iterator[Job]:
        book, search = self.book, self.search
        for index in range(self.plan.budget or book.settings_count):
            if search and index < book.settings_count:
                search.ask(index, book.rows_of(index)[0]["settings"])
            elif search:
                book.add(search.ask(index))
                book.save()
            left = [row for row in book.rows_of(index) if row["status"] not in ENDED]
            if search and not left:
                self.tell(index)
            stacks = index in book.record["stacked"]
            size = self.plan.seeds if search else self.stack_size(len(left)) if stacks else 1
            for at in range(0, len(left), size):
                yield self.job(index, left[at : at + size], stacks)

    def stack_size(self, seeds: int) -> int:
        """As large as leaves no worker idle."""
        pieces = max(
            math.ceil(self.executor.slots / self.book.settings_count),
            math.ceil(seeds / _LARGEST_STACK),
        )
        return max(1, math.ceil(seeds / pieces))

    def job(self, index: int, rows: Sequence[Record], stacks: bool) -> Job:
        needed = [*self.plan.code_folders.values(), *(row["id"] for row in rows)]
        return Job(
            plan=self.plan,
            index=index,
            settings=rows[0]["settings"],
            runs_dir=self.host.runs_dir,
            folder=self.book.folder,
            trials=tuple(Trial(row["id"], row["seed"]) for row in rows),
            stacks=stacks,
            changes=self.changes,
            origin=self.book.record["origin"],
            is_hopeless=self.search.pruner(index) if self.search else None,
            parcel=None if self.executor.shares_disk else jobs.pack(self.book.folder, needed),
        )

    def take_in(self, outcome: Outcome) -> list[Record]:
        job, ids = outcome.job, {trial.id for trial in outcome.job.trials}
        if outcome.error is None:
            RunFolder(self.book.folder).write_files(outcome.value.parcel)
        errors = outcome.value.value if outcome.error is None else dict.fromkeys(ids, outcome.error)
        rows = [row for row in self.book.rows_of(job.index) if row["id"] in ids]
        self.book.refresh(rows, errors)
        left = [row for row in rows if row["status"] not in ENDED]
        if 0 < len(left) < len(rows) and outcome.value and outcome.value.retired:
            self.left_over.append(self.job(job.index, left, job.stacks))
        elif self.search:
            self.tell(job.index)
        return rows

    def tell(self, index: int) -> None:
        assert self.search
        rows, metric = self.book.rows_of(index), self.book.record["metric"]
        values = [row["metrics"].get(metric) for row in rows if row["status"] == "finished"]
        mean = fmean(values) if values and None not in values else None
        self.search.tell(index, self.book.curve(index), mean, rows[0]["status"] == "pruned")
