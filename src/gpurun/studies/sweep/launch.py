"""Starts a sweep, or goes on with the one that has its id or that its batch job has begun."""

from functools import cached_property, partial
from pathlib import Path

from gpurun.config.layers import Table, flatten
from gpurun.config.resolve import resolve
from gpurun.contract import secrets
from gpurun.contract.errors import InputError, require
from gpurun.contract.messages import note
from gpurun.process import batch_job
from gpurun.process.context import RunContext
from gpurun.runner import same_settings
from gpurun.runner.same_settings import Request
from gpurun.store import catalog, ids
from gpurun.store.records import SweepRecord
from gpurun.studies.sweep import preparing, runner
from gpurun.studies.sweep.grid import Grid
from gpurun.studies.sweep.plan import Plan


def start(
    plan: Plan, context: RunContext, dry_run: bool = False, sweep_id: str | None = None
) -> SweepRecord:
    """Runs a sweep to its end. A dry run only lists its trials."""
    if plan.budget:
        require("optuna", "a search")
    resolved = preparing.resolve_all(plan, context)
    if sweep_id is not None:
        return _start_with_id(_AskedSweep(plan, resolved, context), sweep_id, context, dry_run)
    job = batch_job.current()
    if dry_run or not job:
        return runner.start(resolved, context, dry_run)

    asked = _AskedSweep(plan, resolved, context)
    identity = asked.identity()
    earlier_id = job.earlier_id(context.runs_dir, resolved.name, identity)
    if earlier_id:
        return _start_with_id(asked, earlier_id, context)
    new_id = partial(job.new_id, context.runs_dir, resolved.name, identity)
    return runner.start(resolved, context, choose_id=new_id, given=asked.given)


def _start_with_id(
    asked: "_AskedSweep", sweep_id: str, context: RunContext, dry_run: bool = False
) -> SweepRecord:
    """Starts the sweep with this id, goes on with it, or returns its record if it has finished."""
    record = _sweep_with_id(sweep_id, context)
    if record:
        asked.require_same(record)
    if dry_run or not record:
        return runner.start(asked.resolved, context, dry_run, lambda: sweep_id, asked.given)
    if record.status == "finished":
        note(f"{record.id} has finished already. This is its result.")
    return runner.resume(
        Path(record.path),
        asked.device,
        asked.plan.executor,
        context,
        objects=asked.plan.objects,
        given=asked.given,
    )


def _sweep_with_id(sweep_id: str, context: RunContext) -> SweepRecord | None:
    folder = ids.find(context.runs_dir, ids.check(sweep_id))
    if not folder:
        return None
    if not catalog.is_sweep(folder):
        raise InputError(f"{sweep_id} is one run, and this is a sweep. Choose another id.")
    return catalog.read_sweep(folder)


class _AskedSweep:
    """The sweep that a command asks for."""

    def __init__(self, plan: Plan, resolved: preparing.Resolved, context: RunContext) -> None:
        self.resolved = resolved
        self.plan = plan
        self._requests = []
        for grid in plan.grids:
            source = grid.source_for(grid.to_check()[0])
            self._requests.append(Request.of(source, resolve(source, context.registry)))

    @cached_property
    def device(self) -> str | None:
        """The device of all its trials, which may differ from the one that it began on."""
        names = {request.experiment.device.name for request in self._requests}
        varied = {key for grid in self.plan.grids for key in grid.space}
        if len(names) > 1 or varied & {"device", "device.name"}:
            return None
        return names.pop()

    @cached_property
    def given(self) -> Table:
        """The settings that the user has written, by dotted key."""
        given: Table = {"executor": self.plan.executor["name"]}
        for grid, request in zip(self.plan.grids, self._requests, strict=True):
            settings = request.given | _sweep_keys(grid)
            if self.device:
                del settings["device.name"]
            prefix = "".join(f"{name}." for name in grid.source.names.values())
            given |= {prefix + key: value for key, value in settings.items()}
        return given

    def identity(self) -> list[Table]:
        """Returns what tells this sweep from the others of a batch job."""
        return [secrets.blanked(self.given), *(each.identity() for each in self._requests)]

    def require_same(self, record: SweepRecord) -> None:
        """Refuses a stored sweep that has other settings, or other code."""
        same_settings.require_same(self.given, record)
        _, code = preparing.with_code(self.plan, self.resolved.named_files)
        same_settings.check_code(code.files, record, bool(self.plan.objects.by_name))


def _sweep_keys(grid: Grid) -> Table:
    """Returns a grid's [sweep] table, with the flags in it."""
    table = {
        "seeds": grid.seeds // (grid.folds or 1),
        "folds": grid.folds,
        "metric": grid.metric,
        "direction": grid.direction,
        "trials": grid.trials,
        "prune": grid.prune,
        **grid.space,
    }
    return {key: value for key, value in flatten(table, "sweep.").items() if value is not None}
