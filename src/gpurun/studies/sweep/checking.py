"""Has workers build a sweep's settings before any trial, and finds whether they can be ranked."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpurun.config.layers import Table
from gpurun.contract.errors import InputError, OutOfMemory
from gpurun.contract.executor import Executor, Outcome
from gpurun.contract.messages import announce, warn
from gpurun.process.context import RunContext
from gpurun.store.records import DataSignature, SweepRecord
from gpurun.studies.sweep.data_identity import agreed_signatures
from gpurun.studies.sweep.jobs import HELD_OUT, UNCHECKED, CheckedSetting, Job, result_of
from gpurun.studies.sweep.plan import Plan
from gpurun.studies.sweep.worker import work
from gpurun.usercode.copies import CodeSnapshot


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
    if not all_equal((check.metric, check.holds_out) for check in checks):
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
    if not (all_equal(metrics) and all_equal(grid.folds for grid in plan.grids)):
        return False
    if not all(all_equal(holds_out) for holds_out in _hold_outs_by_grid(checked)):
        return False
    if all_equal(check.dataset for check in checks):
        return True
    is_one_file = all_equal(grid.source.names.get("experiment") for grid in plan.grids)
    targets = ((check.dataset["name"], check.scored_targets) for check in checks)
    return is_one_file and bool(checks[0].scored_targets) and all_equal(targets)


def all_equal(values: Iterable[object]) -> bool:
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
