"""The target columns as classes or numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.labels import MAX_CLASSES, are_enough, earlier_task, looks_like_classes
from gpurun_builtin.common.types import Array
from gpurun_builtin.tables import kinds
from gpurun_builtin.tables.categories import EMPTY, UNKNOWN, Matcher
from gpurun_builtin.tables.columns import Column
from gpurun_builtin.tables.options import TableOptions
from gpurun_builtin.tables.parsing import Parsed

_ROWS_A_CODE = 3


@dataclass(frozen=True)
class Target:
    classes: list[str] | None = None
    """None for regression."""
    class_values: Array | None = None
    """The classes' numbers, where they are written as numbers."""
    matcher: Matcher | None = None
    """Where they are text."""

    def encode(self, columns: Sequence[Column], notes: list[str]) -> tuple[Array, Array]:
        """The rows that have a target, and their targets."""
        column, grid = columns[0], columns[0].grid
        if self.classes and self.matcher:
            targets = self.matcher.codes(column, self.classes)
            present, unknown = targets != EMPTY, targets == UNKNOWN
        else:
            targets = np.stack([each.numbers().astype(np.float64) for each in columns], axis=1)
            present = ~np.isnan(targets).any(1)
            unknown = np.zeros_like(present)
            if self.class_values is not None:
                unknown = present & ~np.isin(targets[:, 0], self.class_values)
                targets = np.searchsorted(self.class_values, targets[:, 0]).astype(np.int64)
        if unknown.any():
            raise gpurun.InputError(
                f"{grid.place(int(unknown.argmax()), column.index)}: this class is not in "
                f"the training rows, which have {wording.some(self.classes or ())}."
            )
        names = " or ".join(repr(each.name) for each in columns)
        if not present.any():
            raise gpurun.InputError(f"{grid.origin}: the target {names} is empty.")
        if dropped := [grid.lines[row] for row in np.flatnonzero(~present).tolist()]:
            notes.append(
                f"Dropped {wording.counted(len(dropped), 'row')} with no {names} "
                f"(dataset.missing): line {wording.some(dropped, 5)}."
            )
        return np.flatnonzero(present), targets[present]


def infer(
    parsed: Parsed, options: TableOptions, context: gpurun.Context, notes: list[str]
) -> Target:
    column, *others = columns = [parsed.columns[index] for index in parsed.targets]
    if others:
        return _several(parsed, columns, options, notes)
    if (
        options.task == "regression"
        or parsed.holds_numbers(column.index)
        or (column.index not in parsed.named_kinds and _are_padded_amounts(column))
    ):
        target = _of_numbers(column, options.task, context, parsed.coding, notes)
    else:
        matcher = Matcher(options.case_sensitive, by_value=parsed.coding > 1)
        labels = matcher.fit(column, np.arange(len(column.codes)), notes)
        spellings = {matcher.key(name): name for name in context.classes or ()}
        target = Target([spellings.get(matcher.key(n), n) for n in labels], matcher=matcher)
    if (classes := target.classes) is None:
        return target
    if len(classes) > MAX_CLASSES or not are_enough(classes, context):
        raise gpurun.InputError(
            f"dataset.target: {column.name!r} in {column.grid.origin} has "
            f"{wording.counted(len(classes), 'different value')}, and classification needs 2 to "
            f"{MAX_CLASSES:,}."
        )
    notes.append(
        f"Task: {len(classes):,} classes of {column.name!r}: {wording.some(classes, 10)} "
        "(dataset.task)."
    )
    return target


def _are_padded_amounts(column: Column) -> bool:
    """Unlike zero-padded codes, they are nearly all different."""
    if not column.is_numeric or column.is_word.any():
        return False
    values = column.values[~np.isnan(column.values)]
    return not kinds.are_few(len(np.unique(values)), len(values))


def _of_numbers(
    column: Column, task: str | None, context: gpurun.Context, coding: int, notes: list[str]
) -> Target:
    values = column.numbers().astype(np.float64)
    values = values[~np.isnan(values)]
    distinct, given = np.unique(values), task or earlier_task(values, context)
    are_few = 0 < len(distinct) <= min(kinds.MAX_CATEGORIES, len(values) / _ROWS_A_CODE)
    may_be_codes = are_few and not (distinct % 1).any()
    are_codes = may_be_codes and kinds.is_named_like_codes(column.name) and coding > 1
    if len(values) and given != "regression" and (given or are_codes or looks_like_classes(values)):
        return Target([wording.number(value) for value in distinct.tolist()], distinct)
    notes.append(f"Task: regression on {column.name!r} (dataset.task).")
    if may_be_codes and not given:
        notes.append(
            f"{column.name!r} has only {len(distinct):,} whole values. If they are codes of "
            'classes, set dataset.task = "classification".'
        )
    return Target()


def _several(
    parsed: Parsed, columns: list[Column], options: TableOptions, notes: list[str]
) -> Target:
    words = [c.name for c in columns if not c.is_numeric or c.index in parsed.named_kinds]
    if words or options.task == "classification":
        cause = f"{words[0]!r} holds classes" if words else 'dataset.task is "classification"'
        raise gpurun.InputError(
            f"dataset.target: several targets must all be numbers, but {cause}. Train a run for "
            "each column of classes."
        )
    notes.append(f"Task: regression on {wording.some([repr(c.name) for c in columns])}.")
    return Target()
