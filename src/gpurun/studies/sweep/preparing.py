"""Resolves every setting, lays out the code, and begins the sweep's record."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpurun.config.experiment import Experiment
from gpurun.config.resolve import resolve
from gpurun.config.source import Source, absolute, name_without_variant
from gpurun.contract.errors import InputError
from gpurun.process import hash_seed
from gpurun.process.context import RunContext
from gpurun.store import catalog, provenance
from gpurun.store.files import FORMAT
from gpurun.store.records import Json, SweepRecord, Total
from gpurun.studies.sweep.checking import all_equal
from gpurun.studies.sweep.grid import Grid
from gpurun.studies.sweep.jobs import CheckedSetting
from gpurun.studies.sweep.plan import Plan
from gpurun.usercode import live
from gpurun.usercode.copies import CodeSnapshot, SourceFile, lay_out


class Resolved(NamedTuple):
    """What a sweep's experiments say of it."""

    plan: Plan
    name: str
    tags: list[str]
    note: str | None
    named_files: list[SourceFile]
    warnings: list[str]
    start_froms: list[str | None]
    """Each grid's."""


def resolve_all(plan: Plan, context: RunContext) -> Resolved:
    """Makes the checks that need no torch, and completes the grids."""
    grids = []
    experiments = []
    start_froms = []
    for grid in plan.grids:
        its_own = [_resolve(grid.source_for(settings), context) for settings in grid.to_check()]
        grids.append(_completed(grid, its_own))
        start_froms.append(its_own[-1].start_from)
        experiments += its_own
    names = dict.fromkeys(name_without_variant(each.name, each.variant) for each in experiments)
    notes = dict.fromkeys(each.note for each in experiments if each.note)
    return Resolved(
        plan=replace(plan, grids=tuple(grids)),
        name="-".join(names),
        warnings=_lost_to_overrides(plan),
        start_froms=start_froms,
        tags=[tag for tag in experiments[0].tags if all(tag in each.tags for each in experiments)],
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


def _completed(grid: Grid, experiments: Sequence[Experiment]) -> Grid:
    """Returns the grid with what its settings' experiments tell."""
    last = experiments[-1]
    grid = replace(
        grid,
        first_seed=last.seed * (grid.folds or 1),
        model_prepares_data=any(each.dataset_defaults for each in experiments),
    )
    if grid.first_seed == last.seed:
        return grid
    return grid.overridden({"seed": grid.first_seed})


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


def with_last_run_named(resolved: Resolved, runs_dir: Path) -> Plan:
    """Replaces start_from = "last" by that run's path: in a moment, the last is this sweep."""
    pairs = zip(resolved.plan.grids, resolved.start_froms, strict=True)
    grids = [_naming_last_run(grid, start_from, runs_dir) for grid, start_from in pairs]
    return replace(resolved.plan, grids=tuple(grids))


def _naming_last_run(grid: Grid, start_from: str | None, runs_dir: Path) -> Grid:
    starts = grid.space.get("start_from", [start_from])
    if "last" not in starts:
        return grid
    last = str(catalog.find_run(runs_dir, "last").path)
    if "start_from" not in grid.space:
        return grid.overridden({"start_from": last})
    named = list(starts)
    named[named.index("last")] = last
    return replace(grid, space=grid.space | {"start_from": named})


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
        notes=_notes(plan, resolved, checks),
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
    folders = dict.fromkeys(grid.source.users_folder for grid in plan.grids)
    origins = [provenance.origin(folder, is_a_command=context.owns_process) for folder in folders]
    if not all_equal(origins):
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


def _lost_to_overrides(plan: Plan) -> list[str]:
    """Returns a warning for each variant that has lost some of what sets it apart."""
    warnings = []
    for grid in plan.grids:
        keys = grid.source_for(grid.to_check()[0]).overridden_in_variant()
        if keys:
            warnings.append(
                f"The variant {grid.source.names['variant']} sets {', '.join(keys)} in vain, "
                "since [sweep] and overrides come after it."
            )
    return warnings


def _notes(plan: Plan, resolved: Resolved, checks: Sequence[CheckedSetting]) -> list[str]:
    warnings = dict.fromkeys(resolved.warnings)
    for check in checks:
        warnings |= dict.fromkeys(check.warnings)
    notes = [f"Warning: {text}" for text in warnings]
    notes += live.notes_on(plan.choices())
    first = checks[0]
    folds = plan.grids[0].folds
    if any(check.holds_out for check in checks):
        which = "The latest" if first.shares_split else "A"
        purpose = "to rank on" if plan.ranks else "where a file's settings are to be compared"
        notes.append(f"{which} tenth of the training rows is held out {purpose}.")
    if folds and all_equal(grid.folds for grid in plan.grids):
        notes.append(f"Each setting is cross-validated on {folds} folds of the training rows.")
    if folds and first.shares_split:
        notes.append("The folds go forward in time: each trains only on the rows before it.")
    if plan.ranks and first.metric == "train_loss" and not plan.grids[0].metric:
        notes.append(f"{first.why_unvalidated}, so this ranks on training loss.")
    return notes
