"""Has workers build a sweep's settings before any trial, and finds whether they can be ranked."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpurun.config.layers import Table
from gpurun.contract.errors import InputError, OutOfMemory, counted
from gpurun.contract.executor import Executor, Outcome
from gpurun.contract.messages import announce, warn
from gpurun.process.context import RunContext
from gpurun.store.records import DataSignature, SweepRecord
from gpurun.studies.sweep.data_identity import agreed_signatures
from gpurun.studies.sweep.grid import Grid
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


class _CheckedGrid(NamedTuple):
    grid: Grid
    checks: list[CheckedSetting]

    @property
    def file(self) -> str | None:
        return self.grid.source.names.get("experiment")


def check_all(plan: Plan, code: CodeSnapshot, executor: Executor, context: RunContext) -> Checked:
    """Builds each setting to check in a worker, and finds whether they can be ranked."""
    announce(f"Checking {counted(len(plan.to_check()), 'setting')}")
    checked = _check_each(plan, code, executor, context.runs_dir)
    if plan.budget:
        _require_one_metric(checked.checks)
    elif plan.ranks and not _are_comparable(_by_grid(checked)):
        listed = _listed(checked)
        if listed.grids == plan.grids:
            checked = checked._replace(plan=listed)
        else:
            # Some were built with rows held out, which their trials will now train on.
            checked = _check_each(listed, code, executor, context.runs_dir)
    return checked._replace(plan=_holding_out(checked))


def _check_each(plan: Plan, code: CodeSnapshot, executor: Executor, runs_dir: Path) -> Checked:
    """Runs the checks. A setting that was too large to build takes another's results."""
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
    """Refuses a search whose settings cannot be ranked. A grid's would only be listed."""
    if not all_equal((check.metric, check.holds_out) for check in checks):
        raise InputError(
            "the settings differ in their validation rows or metric, so they cannot be "
            "ranked together. Set train.validation and sweep.metric."
        )


def _by_grid(checked: Checked) -> list[_CheckedGrid]:
    checks = iter(checked.checks)
    return [
        _CheckedGrid(grid, list(itertools.islice(checks, len(grid.to_check()))))
        for grid in checked.plan.grids
    ]


def _are_comparable(grids: Sequence[_CheckedGrid]) -> bool:
    """Whether there are several settings, with one metric on the same rows.

    Within one file, the data set's options may differ where they leave the targets as they are,
    as a picture's size does, or a column that is dropped.
    """
    checks = [check for each in grids for check in each.checks]
    have_one_score = (
        len(checks) > 1
        and all_equal((check.metric, check.direction, check.held_out) for check in checks)
        and all_equal(each.grid.folds for each in grids)
        and all(all_equal(check.holds_out for check in each.checks) for each in grids)
    )
    if not have_one_score:
        return False
    if all_equal(check.dataset for check in checks):
        return True
    if checks[0].data.identity and all_equal(check.data.identity for check in checks):
        return True
    targets = ((check.dataset["name"], check.scored_targets) for check in checks)
    return (
        all_equal(each.file for each in grids)
        and bool(checks[0].scored_targets)
        and all_equal(targets)
    )


def all_equal(values: Iterable[object]) -> bool:
    return all(one == other for one, other in itertools.pairwise(values))


def _listed(checked: Checked) -> Plan:
    """Returns the plan of a sweep that is not ranked. Each file runs as it would in its own."""
    grids = []
    for _, of_a_file in itertools.groupby(_by_grid(checked), lambda each: each.file):
        its_grids = list(of_a_file)
        is_compared = _are_comparable(its_grids)
        grids += [replace(each.grid, is_compared=is_compared) for each in its_grids]
    return replace(checked.plan, grids=tuple(grids), ranks=False)


def _holding_out(checked: Checked) -> Plan:
    """Returns the plan with the sweep's validation rows in each grid that needs them."""
    grids = []
    for grid, checks in _by_grid(checked):
        if any(check.holds_out for check in checks):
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
