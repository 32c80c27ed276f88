"""Before the first trial: checks every setting, and begins the sweep's record."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gpurun.config.experiment import Experiment
from gpurun.config.resolve import resolve
from gpurun.config.source import Table, absolute
from gpurun.contract.errors import InputError, OutOfMemory
from gpurun.contract.executor import Executor, Outcome
from gpurun.contract.messages import announce, warn
from gpurun.process import hash_seed
from gpurun.process.context import RunContext
from gpurun.store import catalog, provenance
from gpurun.store.files import FORMAT
from gpurun.store.records import DataSignature, Json, SweepRecord, Total
from gpurun.studies.sweep.data_identity import agreed_signatures
from gpurun.studies.sweep.jobs import HELD_OUT, UNCHECKED, CheckedSetting, Job, result_of
from gpurun.studies.sweep.plan import Plan
from gpurun.studies.sweep.worker import work
from gpurun.usercode import live
from gpurun.usercode.copies import CodeSnapshot, SourceFile, lay_out


def resolve_all(plan: Plan, context: RunContext) -> tuple[Plan, str, list[SourceFile]]:
    """Makes the checks that need no torch. Returns the plan, its name and the files it names."""
    named_files: dict[SourceFile, None] = {}
    for settings in plan.to_check():
        experiment = resolve(plan.source_for(settings), context.registry)
        if not experiment.trains:
            raise InputError("a sweep needs [train], with 1 epoch or more").at(experiment.label)
        if experiment.dataset_defaults:
            plan = replace(plan, model_prepares_data=True)
        named_files |= dict.fromkeys(experiment.project_files())
    plan = _with_last_run_named(plan, experiment, context.runs_dir)
    plan = replace(plan, first_seed=experiment.seed * (plan.folds or 1))
    if plan.first_seed != experiment.seed:
        plan = plan.overridden({"seed": plan.first_seed})
    return plan, experiment.name, list(named_files)


def with_code(
    plan: Plan, named_files: Sequence[SourceFile], checks: Sequence[CheckedSetting] = ()
) -> tuple[Plan, CodeSnapshot]:
    """Lays out the sweep's copy of the code, with all that the checks have imported."""
    imported = [source for check in checks for source in check.project_files]
    # The checks know best which file a name stands for, since the code may change Python's path.
    found = {source.relative for source in imported}
    sources = [each for each in named_files if each in imported or each.relative not in found]
    code = lay_out(dict.fromkeys([*sources, *imported]), plan.source.objects.files)
    places = {str(path): place for path, place in code.places.items()}
    if live.DEFINITIONS in plan.source.objects.files:
        folder = absolute(live.DEFINITIONS, Path(plan.source.folder)).parent
        places[str(folder)] = folder.name
    return replace(plan, code_folders=places), code


def _with_last_run_named(plan: Plan, experiment: Experiment, runs_dir: Path) -> Plan:
    """Replaces start_from = "last" by that run's path: in a moment, the last is this sweep."""
    starts = plan.space.get("start_from", [experiment.start_from])
    if "last" not in starts:
        return plan
    last = str(catalog.find_run(runs_dir, "last").path)
    if "start_from" not in plan.space:
        return plan.overridden({"start_from": last})
    named = list(starts)
    named[named.index("last")] = last
    return replace(plan, space=plan.space | {"start_from": named})


def require_same_objects(
    plan: Plan, record: SweepRecord, executor: Executor, job_for: Callable[[Table], Job]
) -> None:
    """Refuses a resume whose objects make another model or loss than the sweep began with."""
    passed = plan.source.objects.by_name.keys()
    if not record.first_answers and passed & plan.objects_of_the_model(plan.to_check()[0]):
        warn(f"{UNCHECKED}: an earlier release stored no answers for that.")
    jobs = [
        replace(job_for(answers["settings"]), expected_answers=answers)
        for answers in record.first_answers
    ]
    for outcome in executor.run(work, jobs):
        result = result_of(outcome)
        if result.error:
            raise result.error.as_a(InputError)
        assert result.checked
        for text in result.checked.warnings:
            if text.startswith(UNCHECKED):
                warn(text)


def check_all(
    plan: Plan, code: CodeSnapshot, executor: Executor, context: RunContext
) -> tuple[list[CheckedSetting], list[DataSignature]]:
    """Builds each setting to check in a worker. Returns what that showed of them and the data."""
    count = len(plan.to_check())
    announce(f"Checking {counted(count, 'setting')}")
    by_index: dict[int, CheckedSetting] = {}
    every_check = []
    for outcome in executor.run(work, _checking_jobs(plan, code, executor, context.runs_dir)):
        checked = result_of(outcome).checked
        if checked:
            by_index[outcome.job.index] = checked
            every_check.append(checked)
        else:
            problem = _warn_or_refuse(outcome)
    if not by_index:
        raise problem
    if len({(check.metric, check.holds_out) for check in by_index.values()}) > 1:
        raise InputError(
            "the settings differ in their validation rows or metric, so they cannot be "
            "ranked together. Set train.validation and sweep.metric."
        )
    stand_in = replace(next(iter(by_index.values())), is_stacked=False)
    checks = [by_index.get(index, stand_in) for index in range(count)]
    return checks, agreed_signatures(plan, every_check)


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
    # Workers that would be idle repeat a check, so that all import torch at the same time.
    trial_count = plan.seeds * (plan.budget or len(jobs))
    for _ in range(min(executor.slots, trial_count) - len(jobs)):
        yield replace(jobs[0])


def _warn_or_refuse(outcome: Outcome) -> InputError:
    """Raises the error of a failed check, or only warns of it and returns it.

    A setting that is too large for this machine is a result and not a mistake. It may have killed
    the worker.
    """
    error = result_of(outcome).error
    assert error
    problem = error.as_a(InputError)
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
    plan: Plan, name: str, checks: Sequence[CheckedSetting], context: RunContext
) -> SweepRecord:
    """Returns a new sweep's record. It gets its id, its path and its trials later."""
    first = checks[0]
    notes = _notes(plan, checks)
    if first.holds_out:
        plan = plan.overridden({"train.validation": HELD_OUT})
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
        stacked=[index for index, check in enumerate(checks) if check.is_stacked],
        origin=provenance.origin(plan.source.folder, is_a_command=context.owns_process),
        hash_seed=hash_seed.given(),
        first_answers=_distinct_answers(plan, checks),
        ranks_on_trained_rows=any(check.ranks_on_trained_rows for check in checks),
        shares_split=any(check.shares_split for check in checks),
    )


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
    if first.holds_out:
        which = "The latest" if first.shares_split else "A"
        notes.append(f"{which} tenth of the training rows is held out to rank on.")
    if plan.folds:
        notes.append(f"Each setting is cross-validated on {plan.folds} folds of the training rows.")
    if plan.folds and first.shares_split:
        notes.append("The folds go forward in time: each trains only on the rows before it.")
    if first.metric == "train_loss" and not plan.metric:
        notes.append(f"{first.why_unvalidated}, so this ranks on training loss.")
    return notes
