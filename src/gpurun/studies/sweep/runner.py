"""Starts or resumes a sweep: opens its folder and its executor, and runs its scheduler."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from gpurun.components.registry import discover
from gpurun.config.layers import Table
from gpurun.config.resolve import resolve_executor
from gpurun.contract import secrets, spelling
from gpurun.contract.component import load_callable
from gpurun.contract.errors import InputError, RunError
from gpurun.contract.executor import Executor
from gpurun.contract.messages import announce, note, warn
from gpurun.process import hash_seed, signals
from gpurun.process.context import RunContext
from gpurun.process.explain import explaining
from gpurun.store import catalog, hints, ids, locks, migrations
from gpurun.store.folder import RunFolder
from gpurun.store.records import SweepRecord
from gpurun.studies import statistics
from gpurun.studies.sweep import checking, preparing
from gpurun.studies.sweep.scheduler import Scheduler
from gpurun.studies.sweep.state import SweepState
from gpurun.usercode import copies
from gpurun.usercode.live import DEFINITIONS, LiveObjects
from gpurun.usercode.moving import relocated

# The fields of a sweep's record in which a path or a secret is needed again.
_WITH_SETTINGS = ("plan", "trials", "witnesses", "first_answers")


def start(
    resolved: preparing.Resolved,
    context: RunContext,
    dry_run: bool = False,
    choose_id: Callable[[], str] | None = None,
    given: Table | None = None,
) -> SweepRecord:
    """Checks every setting and runs the trials. A dry run only lists them, and writes nothing.

    A sweep that can be asked for again has `choose_id`, and records the settings `given`.
    """
    plan = preparing.with_last_run_named(resolved, context.runs_dir)
    plan, code = preparing.with_code(plan, resolved.named_files)
    for text in resolved.warnings:
        warn(text)
    statistics.preload()
    seed = hash_seed.for_workers()
    with _open_executor(plan.executor, context, seed) as executor, ExitStack() as cleanup:
        plan, checks, signatures = checking.check_all(plan, code, executor, context)
        if executor.shares_disk:
            plan, code = preparing.with_code(plan, resolved.named_files, checks)
        record = preparing.new_record(plan, resolved, checks, context)
        record.given = given
        if dry_run:
            folder = Path(resolved.name)
        elif choose_id:
            folder = cleanup.enter_context(ids.claim(context.runs_dir, choose_id()))
        else:
            folder = catalog.create(context.runs_dir, resolved.name)
        state = SweepState(folder, record, plan.objects)
        state.expect_data(signatures)
        if not plan.budget:
            for settings, check in zip(plan.to_check(), checks, strict=True):
                state.add(settings, check.metric)
        if dry_run:
            return record
        cleanup.callback(locks.acquire(folder).release)
        RunFolder(folder).write_files(code.files)
        copies.warn_of_secrets(code.files)
        return Scheduler(state, executor, context, overrides={}).run()


def resume(
    folder: Path,
    device: str | None,
    executor_options: Table,
    context: RunContext,
    retry_failed: bool = False,
    objects: LiveObjects | None = None,
    given: Table | None = None,
) -> SweepRecord:
    """Runs a stored sweep's trials that have not ended, and on request those that failed.

    `given` has the settings of a command that asks for the sweep again, with their secrets. Then
    even a finished sweep is refused if its data or its objects have changed.
    """
    # An unreadable or newer record is refused before the folder is touched.
    catalog.read_sweep(folder)
    with ExitStack() as cleanup:
        cleanup.callback(locks.acquire(folder).release)
        state = _read_state(folder, objects, given or {}, context)
        status = state.record.status
        has_work = retry_failed or status != "finished"
        if has_work:
            state.plan.objects.require(state.plan.choices())
            secrets.require([state.record.plan, copies.read_kept(folder).get(DEFINITIONS)])
        executor_table = state.plan.executor | executor_options
        seed = state.record.hash_seed or hash_seed.for_workers()
        executor = cleanup.enter_context(_open_executor(executor_table, context, seed))
        overrides: Table = {}
        if device:
            overrides["device.name"] = device
        scheduler = Scheduler(state, executor, context, overrides, restarts_damaged=retry_failed)
        if has_work or given:
            checking.require_same_objects(state.plan, state.record, executor, scheduler.check_of)
        if has_work:
            scheduler.adopt_jobs()
        elif given:
            checking.require_same_data(state.record, executor, scheduler.check_of)
        if not state.record.witnesses and (retry_failed or status == "interrupted"):
            scheduler.look_for_random_data()
        state.refresh_all()
        if retry_failed:
            state.retry_failed()
        elif {trial.status for trial in state.trials} - {"finished", "pruned"} == {"failed"}:
            note(f"Failed trials run again only with {spelling.switch('retry_failed')}.")
        state.set_aside_unrepeatable(scheduler.not_adopted(state.trials))
        return scheduler.run()


def _read_state(
    folder: Path, objects: LiveObjects | None, given: Table, context: RunContext
) -> SweepState:
    """Reads a stored sweep, with its secrets put back and its paths where they are now."""
    with explaining(InputError, f"{folder / catalog.SWEEP_FILE} is damaged"):
        stored = catalog.read_sweep(folder).as_json()
        settings = {name: stored[name] for name in _WITH_SETTINGS if name in stored}
        for key, value in stored.get("given", {}).items():
            if secrets.is_stored_in(json.dumps(value)):
                settings = secrets.restored(settings, secrets.recovered(value, given.get(key)))
        settings = relocated(secrets.restored(settings), folder)
        state = SweepState(folder, SweepRecord.model_validate(stored | settings), objects)
        if any(Path(trial.id).name != trial.id for trial in state.trials):
            raise InputError("a trial's id is not a folder's name")
    namesakes = migrations.namesakes_used_by(map(state.folder_of, state.trials), context.registry)
    state.plan = replace(state.plan, kept_namesakes=namesakes)
    return state


def cancel_jobs(record: SweepRecord) -> None:
    """Cancels the jobs that have outlived a sweep's process in a queue, such as Slurm's."""
    table = record.plan["executor"]
    registry = discover()
    for entry in registry.named(table["name"], "executor"):
        if getattr(load_callable(entry.component.build), "has_queue", False):
            with closing(resolve_executor(table, registry).build()) as executor:
                executor.attach(Path(record.path), announce)
                if executor.adopt():
                    announce("Cancelling them.")


def raise_unless_ended(record: SweepRecord) -> None:
    """Raises if the sweep has no result, or has trials left."""
    if record.status == "failed":
        raise RunError("every trial failed")
    if record.status == "interrupted":
        raise RunError(f"some trials were stopped. {hints.how_to_resume(record)}")


@contextmanager
def _open_executor(table: Table, context: RunContext, seed: str) -> Iterator[Executor]:
    """Opens an executor whose workers have one hash seed, and so order a set's strings alike."""
    part = resolve_executor(table, context.registry)
    with (
        hash_seed.for_children(seed),
        signals.raising(),
        explaining(RunError),
        closing(part.build()) as executor,
    ):
        executor.attach(context.runs_dir, announce)
        yield executor
