"""Before the first trial: checks every setting, and begins the sweep's record."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpurun.config.experiment import Experiment
from gpurun.config.layers import Table
from gpurun.config.resolve import resolve
from gpurun.config.source import Source, absolute
from gpurun.contract.errors import InputError, OutOfMemory
from gpurun.contract.executor import Executor, Outcome
from gpurun.contract.messages import announce, warn
from gpurun.process import hash_seed
from gpurun.process.context import RunContext
from gpurun.store import catalog, provenance
from gpurun.store.files import FORMAT
from gpurun.store.records import DataSignature, Json, SweepRecord, Total
from gpurun.studies.sweep.data_identity import agreed_signatures
from gpurun.studies.sweep.grid import Grid
from gpurun.studies.sweep.jobs import HELD_OUT, UNCHECKED, CheckedSetting, Job, result_of
from gpurun.studies.sweep.plan import Plan
from gpurun.studies.sweep.worker import work
from gpurun.usercode import live
from gpurun.usercode.copies import CodeSnapshot, SourceFile, lay_out


class Resolved(NamedTuple):
    """What a sweep's experiments say of it."""

    plan: Plan
    name: str
    tags: list[str]
    note: str | None
    named_files: list[SourceFile]


def resolve_all(plan: Plan, context: RunContext) -> Resolved:
    """Makes the checks that need no torch, and completes the grids."""
    grids = []
    experiments = []
    for grid in plan.grids:
        its_own = [_resolve(grid.source_for(settings), context) for settings in grid.to_check()]
        grids.append(_completed(grid, its_own, context.runs_dir))
        experiments += its_own
    names = dict.fromkeys(map(_name_of_the_file, experiments))
    notes = dict.fromkeys(each.note for each in experiments if each.note)
    return Resolved(
        plan=replace(plan, grids=tuple(grids)),
        name="-".join(names),
        tags=list(dict.fromkeys(tag for each in experiments for tag in each.tags)),
        note="\n".join(notes) or None,
        named_files=list(
            dict.fromkeys(file for each in experiments for file in each.project_files())
        ),
    )


def _resolve(source: Source, context: RunContext) -> Experiment:
    experiment = resolve(source, context.registry)
    if not experiment.trains:
        raise InputError("a sweep needs [train], with 1 epoch or more").at(experiment.label)
    return experiment


def _completed(grid: Grid, experiments: Sequence[Experiment], runs_dir: Path) -> Grid:
    """Returns the grid with what its settings' experiments tell."""
    last = experiments[-1]
    grid = replace(
        _with_last_run_named(grid, last, runs_dir),
        first_seed=last.seed * (grid.folds or 1),
        model_prepares_data=any(each.dataset_defaults for each in experiments),
    )
    if grid.first_seed == last.seed:
        return grid
    return grid.overridden({"seed": grid.first_seed})


def _name_of_the_file(experiment: Experiment) -> str:
    if experiment.variant is None:
        return experiment.name
    return experiment.name.removesuffix(f"-{experiment.variant}")


def with_code(
    plan: Plan, named_files: Sequence[SourceFile], checks: Sequence[CheckedSetting] = ()
) -> tuple[Plan, CodeSnapshot]:
    """Lays out the sweep's copy of the code, with all that the checks have imported."""
    imported = [source for check in checks for source in check.project_files]
    # The checks know best which file a name stands for, since the code may change Python's path.
    found = {source.relative for source in imported}
    sources = [each for each in named_files if each in imported or each.relative not in found]
    code = lay_out(dict.fromkeys([*sources, *imported]), plan.objects.files)
    places = {str(path): place for path, place in code.places.items()}
    if live.DEFINITIONS in plan.objects.files:
        for grid in plan.grids:
            folder = absolute(live.DEFINITIONS, Path(grid.source.folder)).parent
            places[str(folder)] = folder.name
    return replace(plan, code_folders=places), code


def _with_last_run_named(grid: Grid, experiment: Experiment, runs_dir: Path) -> Grid:
    """Replaces start_from = "last" by that run's path: in a moment, the last is this sweep."""
    starts = grid.space.get("start_from", [experiment.start_from])
    if "last" not in starts:
        return grid
    last = str(catalog.find_run(runs_dir, "last").path)
    if "start_from" not in grid.space:
        return grid.overridden({"start_from": last})
    named = list(starts)
    named[named.index("last")] = last
    return replace(grid, space=grid.space | {"start_from": named})


def require_same_objects(
    plan: Plan, record: SweepRecord, executor: Executor, job_for: Callable[[Table], Job]
) -> None:
    """Refuses a resume whose objects make another model or loss than the sweep began with."""
    passed = plan.objects.by_name.keys()
    if not record.first_answers and passed & plan.objects_of_the_model(plan.to_check()[0]):
        warn(f"{UNCHECKED}: an earlier release stored no answers for that.")
    jobs = [
        replace(job_for(answers["settings"]), expected_answers=answers)
        for answers in record.first_answers
    ]
    for checked in _passed_checks(executor, jobs):
        for text in checked.warnings:
            if text.startswith(UNCHECKED):
                warn(text)


def require_same_data(
    record: SweepRecord, executor: Executor, job_for: Callable[[Table], Job]
) -> None:
    """Refuses data that is not what the sweep began with. A trial makes this check by itself."""
    jobs = [
        replace(job_for(signature.settings), expected_data={signature.seed: signature})
        for signature in record.witnesses
    ]
    _passed_checks(executor, jobs)


def _passed_checks(executor: Executor, jobs: Sequence[Job]) -> list[CheckedSetting]:
    checks = []
    for outcome in executor.run_checks(work, jobs):
        result = result_of(outcome)
        if result.error:
            raise result.error.as_a(InputError)
        assert result.checked
        checks.append(result.checked)
    return checks


class Checked(NamedTuple):
    """What building the settings has shown."""

    plan: Plan
    checks: list[CheckedSetting]
    """One for each of the plan's settings to check."""
    signatures: list[DataSignature]


def check_all(plan: Plan, code: CodeSnapshot, executor: Executor, context: RunContext) -> Checked:
    """Builds each setting to check in a worker, and finds whether they can be ranked."""
    announce(f"Checking {counted(len(plan.to_check()), 'setting')}")
    checked = _check_each(plan, code, executor, context.runs_dir)
    if plan.budget:
        _require_one_metric(checked.checks)
    elif plan.ranks and not _are_comparable(checked):
        # They were built with rows held out to rank on, which their trials will now train on.
        checked = _check_each(replace(plan, ranks=False), code, executor, context.runs_dir)
    return checked._replace(plan=_holding_out(checked))


def _check_each(plan: Plan, code: CodeSnapshot, executor: Executor, runs_dir: Path) -> Checked:
    by_index: dict[int, CheckedSetting] = {}
    every_check = []
    for outcome in executor.run_checks(work, _checking_jobs(plan, code, executor, runs_dir)):
        checked = result_of(outcome).checked
        if checked:
            by_index[outcome.job.index] = checked
            every_check.append(checked)
        else:
            problem = _warn_or_refuse(outcome)
    if not by_index:
        raise problem
    stand_in = replace(next(iter(by_index.values())), is_stacked=False)
    checks = [by_index.get(index, stand_in) for index in range(len(plan.to_check()))]
    return Checked(plan, checks, agreed_signatures(plan, every_check))


def _require_one_metric(checks: Sequence[CheckedSetting]) -> None:
    if not _all_equal((check.metric, check.holds_out) for check in checks):
        raise InputError(
            "the settings differ in their validation rows or metric, so they cannot be "
            "ranked together. Set train.validation and sweep.metric."
        )


def _are_comparable(checked: Checked) -> bool:
    """Whether the settings have one metric and the same data.

    Within one file, the data set's options may differ where they leave the targets as they are,
    as a picture's size does, or a column that is dropped.
    """
    plan, checks, _ = checked
    metrics = ((check.metric, check.direction) for check in checks)
    if not (_all_equal(metrics) and _all_equal(grid.folds for grid in plan.grids)):
        return False
    if not all(_all_equal(holds_out) for holds_out in _hold_outs_by_grid(checked)):
        return False
    if _all_equal(check.dataset for check in checks):
        return True
    is_one_file = _all_equal(grid.source.names.get("experiment") for grid in plan.grids)
    targets = ((check.dataset["name"], check.scored_targets) for check in checks)
    return is_one_file and bool(checks[0].scored_targets) and _all_equal(targets)


def _all_equal(values: Iterable[object]) -> bool:
    return all(one == other for one, other in itertools.pairwise(values))


def _hold_outs_by_grid(checked: Checked) -> list[list[bool]]:
    """Returns, for each setting of each grid, whether the sweep must hold out rows for it."""
    hold_outs = (check.holds_out for check in checked.checks)
    return [list(itertools.islice(hold_outs, len(grid.to_check()))) for grid in checked.plan.grids]


def _holding_out(checked: Checked) -> Plan:
    """Returns the plan with the sweep's validation rows in each grid that needs them."""
    grids = []
    for grid, hold_outs in zip(checked.plan.grids, _hold_outs_by_grid(checked), strict=True):
        if any(hold_outs):
            grid = grid.overridden({"train.validation": HELD_OUT})
        grids.append(grid)
    return replace(checked.plan, grids=tuple(grids))


def _checking_jobs(
    plan: Plan, code: CodeSnapshot, executor: Executor, runs_dir: Path
) -> Iterator[Job]:
    files = None
    if not executor.shares_disk:
        files = code.files
    jobs = [
        Job(plan=plan, index=index, settings=settings, runs_dir=runs_dir, files=files)
        for index, settings in enumerate(plan.to_check())
    ]
    yield from jobs
    if executor.has_queue:
        return
    # Workers that would be idle repeat a check, so that all import torch at the same time.
    for _ in range(min(executor.slots, plan.trial_count) - len(jobs)):
        yield replace(jobs[0])


def _warn_or_refuse(outcome: Outcome) -> InputError:
    """Raises the error of a failed check, or only warns of it and returns it.

    A setting that is too large for this machine is a result and not a mistake. It may have killed
    the worker.
    """
    error = result_of(outcome).error
    assert error
    problem = error.as_a(InputError)
    outcome.job.grid.source.name_the_cause(problem)
    chosen = ", ".join(f"{key} = {value}" for key, value in outcome.job.settings.items())
    if chosen:
        problem.at(f"with {chosen}")
    warning = str(problem)
    problem.add_line("No trial was started.")
    if outcome.error is None and not isinstance(error, OutOfMemory):
        raise problem
    warn(warning)
    return problem


def counted(number: int, noun: str) -> str:
    """Returns "1 trial" or "2 trials"."""
    if number > 1:
        noun += "s"
    return f"{number:,} {noun}"


def new_record(
    plan: Plan, resolved: Resolved, checks: Sequence[CheckedSetting], context: RunContext
) -> SweepRecord:
    """Returns a new sweep's record. It gets its id, its path and its trials later."""
    first = checks[0]
    return SweepRecord(
        format=FORMAT,
        kind="sweep",
        id="",
        name=resolved.name,
        tags=resolved.tags,
        note=resolved.note,
        path="",
        status="running",
        created=provenance.now(),
        metric=first.metric,
        direction=first.direction,
        metrics={},
        notes=_notes(plan, checks),
        seconds=Total(total=0),
        trials=[],
        groups=[],
        best=None,
        ahead=None,
        verdict="",
        plan=plan.stored(),
        stacked=[index for index, check in enumerate(checks) if check.is_stacked],
        origin=_origin(plan, context),
        is_ranked=plan.ranks or len(checks) == 1,
        hash_seed=hash_seed.given(),
        first_answers=_distinct_answers(plan, checks),
        ranks_on_trained_rows=any(check.ranks_on_trained_rows for check in checks),
        shares_split=any(check.shares_split for check in checks),
    )


def _origin(plan: Plan, context: RunContext) -> Json:
    """Returns the command line, and the commit if all the files have the same."""
    folders = dict.fromkeys(grid.source.folder for grid in plan.grids)
    origins = [provenance.origin(folder, is_a_command=context.owns_process) for folder in folders]
    if not _all_equal(origins):
        origins[0].pop("git", None)
    return origins[0]


def _distinct_answers(plan: Plan, checks: Sequence[CheckedSetting]) -> list[Json]:
    """Returns the answers of the first setting with each choice of the caller's objects."""
    by_objects: dict[frozenset[str], Json] = {}
    for check in checks:
        if check.answers:
            objects = plan.objects_of_the_model(check.answers["settings"])
            by_objects.setdefault(objects, check.answers)
    return list(by_objects.values())


def _notes(plan: Plan, checks: Sequence[CheckedSetting]) -> list[str]:
    warnings: dict[str, None] = {}
    for check in checks:
        warnings |= dict.fromkeys(check.warnings)
    notes = [f"Warning: {text}" for text in warnings]
    notes += live.notes_on(plan.choices())
    first = checks[0]
    folds = plan.grids[0].folds
    if any(check.holds_out for check in checks):
        which = "The latest" if first.shares_split else "A"
        notes.append(f"{which} tenth of the training rows is held out to rank on.")
    if folds and _all_equal(grid.folds for grid in plan.grids):
        notes.append(f"Each setting is cross-validated on {folds} folds of the training rows.")
    if folds and first.shares_split:
        notes.append("The folds go forward in time: each trains only on the rows before it.")
    if plan.ranks and first.metric == "train_loss" and not plan.grids[0].metric:
        notes.append(f"{first.why_unvalidated}, so this ranks on training loss.")
    return notes
