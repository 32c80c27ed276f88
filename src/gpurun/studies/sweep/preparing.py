"""Before the first trial: checks every setting, and begins the sweep's record."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gpurun.config.resolve import resolve
from gpurun.config.source import absolute, is_within
from gpurun.contract.errors import InputError, OutOfMemory, RunError
from gpurun.contract.executor import Executor, Outcome
from gpurun.process.context import RunContext
from gpurun.store import catalog, provenance
from gpurun.store.files import FORMAT
from gpurun.store.records import SweepRecord, Total, Witness
from gpurun.studies.sweep.data_identity import agreed
from gpurun.studies.sweep.jobs import HELD_OUT, Checked, Done, Job
from gpurun.studies.sweep.plan import Plan
from gpurun.studies.sweep.worker import work
from gpurun.usercode import live
from gpurun.usercode.loader import CodeSnapshot, snapshot


def resolve_all(plan: Plan, context: RunContext) -> tuple[Plan, str, CodeSnapshot]:
    """The checks that need no torch."""
    code_files: dict[Path, None] = {}
    for settings in plan.to_check():
        experiment = resolve(plan.source_for(settings), context.registry)
        if not experiment.trains:
            raise InputError("a sweep needs [train], with 1 epoch or more").at(experiment.label)
        if experiment.dataset_defaults:
            plan = replace(plan, model_prepares_data=True)
        code_files |= dict.fromkeys(experiment.code_files)
    # In a moment, the last will be this sweep.
    if "last" in (starts := plan.space.get("start_from", [experiment.start_from])):
        last = str(catalog.find_run(context.runs_dir, "last").path)
        if "start_from" in plan.space:
            pinned = [last if start == "last" else start for start in starts]
            plan = replace(plan, space=plan.space | {"start_from": pinned})
        else:
            plan = replace(plan, source=plan.source.overridden({"start_from": last}))
    code = snapshot(code_files, plan.source.objects)
    folders = {str(folder): name for folder, name in code.folders.items()}
    if live.DEFINITIONS in plan.source.objects.files:
        place = absolute(live.DEFINITIONS, Path(plan.source.folder)).parent
        folders[str(place)] = place.name
    plan = replace(plan, object_digests=_object_digests(plan))
    first_seed = experiment.seed * (plan.folds or 1)
    if first_seed != experiment.seed:
        plan = replace(plan, source=plan.source.overridden({"seed": first_seed}))
    return replace(plan, first_seed=first_seed, code_folders=folders), experiment.name, code


def _object_digests(plan: Plan) -> dict[str, str]:
    """The data has its witnesses instead."""
    objects, names = plan.source.objects, live.names_in(plan.choices())
    given = {name: key for key, name in names if name in objects and not is_within(key, "dataset")}
    if not given:
        return {}
    from gpurun.checks.code_edits import digest_of

    return {name: digest_of(objects.get(name, key)) for name, key in given.items()}


def require_same_objects(plan: Plan) -> None:
    plan.source.objects.require(plan.choices())
    for name, digest in _object_digests(plan).items():
        if plan.object_digests.get(name, digest) != digest:
            raise InputError(
                f"{name} has other code or weights than when the sweep began, so its trials "
                "could not be ranked together. Pass it as it was, or start a new sweep."
            )


def check_all(
    plan: Plan, code: CodeSnapshot, executor: Executor, context: RunContext
) -> tuple[list[Checked], list[Witness]]:
    files = None if executor.shares_disk else code.files
    to_check = plan.to_check()
    context.observer.note(f"Checking {counted(len(to_check), 'setting')}")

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
        done, job = done_of(outcome), outcome.job
        if done.checked:
            checks[job.index] = done.checked
            repeated_too.append(done.checked)
            continue
        chosen = ", ".join(f"{key} = {value}" for key, value in job.settings.items())
        assert done.error
        problem = done.error.as_a(InputError)
        if chosen:
            problem.at(f"with {chosen}")
        warning = str(problem)
        problem.add_line("No trial was started.")
        # Too large for this machine is a result, not a mistake; and it may kill the worker.
        if outcome.error is None and not isinstance(done.error, OutOfMemory):
            raise problem
        context.observer.warn(warning)
    if not checks:
        raise problem
    if len({(check.metric, check.holds_out) for check in checks.values()}) > 1:
        raise InputError(
            "the settings differ in their validation rows or metric, so they cannot be "
            "ranked together. Set train.validation and sweep.metric."
        )
    unchecked = replace(next(iter(checks.values())), stacks=False)
    return [checks.get(at, unchecked) for at in range(len(to_check))], agreed(plan, repeated_too)


def done_of(outcome: Outcome) -> Done:
    done: Done = outcome.value if outcome.error is None else Done(error=RunError(outcome.error))
    return done


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' if number > 1 else ''}"


def new_record(plan: Plan, name: str, checks: Sequence[Checked]) -> SweepRecord:
    first = checks[0]
    notes = list(dict.fromkeys(f"Warning: {text}" for c in checks for text in c.warnings))
    notes += live.notes_on(plan.choices())
    if first.holds_out:
        plan = replace(plan, source=plan.source.overridden({"train.validation": HELD_OUT}))
        notes.append("A tenth of the training rows is held out to rank on.")
    if plan.folds:
        notes.append(f"Each setting is cross-validated on {plan.folds} folds of the training rows.")
    if first.metric == "train_loss" and not plan.metric:
        notes.append(f"{first.why_unvalidated}, so this ranks on training loss.")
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
