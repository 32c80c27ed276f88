"""Before the first trial: checks every setting, and begins the sweep's record."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gpurun.config.experiment import Experiment
from gpurun.config.resolve import resolve
from gpurun.config.source import absolute, is_within
from gpurun.contract.errors import InputError, OutOfMemory
from gpurun.contract.executor import Executor, Outcome
from gpurun.contract.messages import announce, warn
from gpurun.process.context import RunContext
from gpurun.store import catalog, provenance
from gpurun.store.files import FORMAT
from gpurun.store.records import DataSignature, SweepRecord, Total
from gpurun.studies.sweep.data_identity import agreed_signatures
from gpurun.studies.sweep.jobs import HELD_OUT, CheckedSetting, Job, result_of
from gpurun.studies.sweep.plan import Plan
from gpurun.studies.sweep.worker import work
from gpurun.usercode import live
from gpurun.usercode.loader import CodeSnapshot, snapshot


def resolve_all(plan: Plan, context: RunContext) -> tuple[Plan, str, CodeSnapshot]:
    """Makes the checks that need no torch. Returns the completed plan, its name and its code."""
    code_files: dict[Path, None] = {}
    for settings in plan.to_check():
        experiment = resolve(plan.source_for(settings), context.registry)
        if not experiment.trains:
            raise InputError("a sweep needs [train], with 1 epoch or more").at(experiment.label)
        if experiment.dataset_defaults:
            plan = replace(plan, model_prepares_data=True)
        code_files |= dict.fromkeys(experiment.code_files)
    plan = _with_last_run_named(plan, experiment, context.runs_dir)
    code = snapshot(code_files, plan.source.objects)
    plan = replace(
        plan,
        code_folders=_code_folders(plan, code),
        object_digests=_object_digests(plan),
        first_seed=experiment.seed * (plan.folds or 1),
    )
    if plan.first_seed != experiment.seed:
        plan = plan.overridden({"seed": plan.first_seed})
    return plan, experiment.name, code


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


def _code_folders(plan: Plan, code: CodeSnapshot) -> dict[str, str]:
    folders = {str(folder): name for folder, name in code.folders.items()}
    if live.DEFINITIONS in plan.source.objects.files:
        folder = absolute(live.DEFINITIONS, Path(plan.source.folder)).parent
        folders[str(folder)] = folder.name
    return folders


def _object_digests(plan: Plan) -> dict[str, str]:
    """Digests the Python caller's objects, except the data, which has its signatures."""
    objects = plan.source.objects
    key_by_name = {}
    for key, name in live.names_in(plan.choices()):
        if name in objects and not is_within(key, "dataset"):
            key_by_name[name] = key
    if not key_by_name:
        return {}
    from gpurun.checks.code_edits import digest_of

    return {name: digest_of(objects.get(name, key)) for name, key in key_by_name.items()}


def require_same_objects(plan: Plan) -> None:
    """Refuses a resume that lacks one of the Python caller's objects, or has another for it."""
    plan.source.objects.require(plan.choices())
    for name, digest in _object_digests(plan).items():
        if plan.object_digests.get(name, digest) != digest:
            raise InputError(
                f"{name} has other code or weights than when the sweep began, so its trials "
                "could not be ranked together. Pass it as it was, or start a new sweep."
            )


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


def new_record(plan: Plan, name: str, checks: Sequence[CheckedSetting]) -> SweepRecord:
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
        origin=provenance.origin(plan.source.folder),
        ranks_on_trained_rows=any(check.ranks_on_trained_rows for check in checks),
    )


def _notes(plan: Plan, checks: Sequence[CheckedSetting]) -> list[str]:
    warnings: dict[str, None] = {}
    for check in checks:
        warnings |= dict.fromkeys(check.warnings)
    notes = [f"Warning: {text}" for text in warnings]
    notes += live.notes_on(plan.choices())
    first = checks[0]
    if first.holds_out:
        notes.append("A tenth of the training rows is held out to rank on.")
    if plan.folds:
        notes.append(f"Each setting is cross-validated on {plan.folds} folds of the training rows.")
    if first.metric == "train_loss" and not plan.metric:
        notes.append(f"{first.why_unvalidated}, so this ranks on training loss.")
    return notes
