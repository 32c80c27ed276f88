"""Decides whether the target is classes or numbers, and encodes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.labels import MAX_CLASSES, are_enough, earlier_task, looks_like_classes
from gpurun_builtin.common.types import Array
from gpurun_builtin.tables.columns import kinds
from gpurun_builtin.tables.columns.categories import EMPTY, UNKNOWN, Matcher
from gpurun_builtin.tables.columns.column import Column
from gpurun_builtin.tables.numerals import without_nan
from gpurun_builtin.tables.options import TableOptions
from gpurun_builtin.tables.parsing import Parsed

_ROWS_A_CODE = 3


@dataclass(frozen=True)
class Target:
    """How the target columns are encoded."""

    classes: list[str] | None = None
    """None for regression."""
    class_values: Array | None = None
    """The classes' numbers, where they are written as numbers."""
    matcher: Matcher | None = None
    """Finds the classes, where they are text."""
    is_multi_label: bool = False
    """Each of several columns says yes or no."""

    @property
    def task(self) -> Literal["classification", "multi-label", "regression"]:
        if self.classes:
            return "classification"
        return "multi-label" if self.is_multi_label else "regression"

    def encode(self, columns: Sequence[Column], notes: list[str]) -> tuple[Array, Array]:
        """Returns the rows that have a target, and their targets."""
        grid = columns[0].grid
        if self.classes and self.matcher:
            targets = self.matcher.codes(columns[0], self.classes)
            present = targets != EMPTY
            self._refuse_unknown(columns[0], targets == UNKNOWN)
        else:
            targets = np.stack([column.numbers().astype(np.float64) for column in columns], axis=1)
            present = ~np.isnan(targets).any(1)
            if self.is_multi_label:
                _refuse_other_numbers(columns)
            if self.class_values is not None:
                values = targets[:, 0]
                self._refuse_unknown(columns[0], present & ~np.isin(values, self.class_values))
                targets = np.searchsorted(self.class_values, values).astype(np.int64)

        names = " or ".join(repr(column.name) for column in columns)
        if not present.any():
            raise gpurun.InputError(f"{grid.origin}: the target {names} is empty.")
        dropped_lines = [grid.lines[row] for row in np.flatnonzero(~present).tolist()]
        if dropped_lines:
            notes.append(
                f"Dropped {wording.counted(len(dropped_lines), 'row')} with no {names} "
                f"(dataset.missing): line {wording.some(dropped_lines, 5)}."
            )
        return np.flatnonzero(present), targets[present]

    def _refuse_unknown(self, column: Column, is_unknown: Array) -> None:
        if is_unknown.any():
            place = column.grid.place(int(is_unknown.argmax()), column.index)
            raise gpurun.InputError(
                f"{place}: this class is not in the training rows, which have "
                f"{wording.some(self.classes or ())}."
            )


def _is_neither(column: Column) -> Array:
    """Marks the rows that have a number other than 0 and 1."""
    values = column.numbers()
    return ~(np.isnan(values) | np.isin(values, (0, 1)))


def _refuse_other_numbers(columns: Sequence[Column]) -> None:
    for column in columns:
        is_wrong = _is_neither(column)
        if is_wrong.any():
            place = column.grid.place(int(is_wrong.argmax()), column.index)
            raise gpurun.InputError(f"{place}: a label of a multi-label task is 0 or 1.")


def infer(
    parsed: Parsed, options: TableOptions, context: gpurun.Context, notes: list[str]
) -> Target:
    """Decides the task and any classes, and says so in a note."""
    columns = [parsed.columns[index] for index in parsed.targets]
    if len(columns) > 1:
        return _of_several_columns(parsed, columns, options, context, notes)
    if options.task == "multi-label":
        raise gpurun.InputError("multi-label needs a list of columns.", key="dataset.target")
    column = columns[0]
    if options.task == "regression" or _holds_numbers(parsed, column):
        target = _of_numbers(column, options.task, context, parsed.coding, notes)
    else:
        matcher = Matcher(options.case_sensitive, by_value=parsed.coding > 1)
        target = _of_labels(column, matcher, context, notes)

    classes = target.classes
    if classes is None:
        return target
    if len(classes) > MAX_CLASSES or not are_enough(classes, context):
        raise gpurun.InputError(
            f"{column.name!r} in {column.grid.origin} has "
            f"{wording.counted(len(classes), 'different value')}, and classification needs 2 to "
            f"{MAX_CLASSES:,}.",
            key="dataset.target",
        )
    notes.append(
        f"Task: {len(classes):,} classes of {column.name!r}: {wording.some(classes, 10)} "
        "(dataset.task)."
    )
    return target


def _holds_numbers(parsed: Parsed, column: Column) -> bool:
    if column.index in parsed.named_kinds:
        return False
    return parsed.holds_numbers(column.index) or _are_padded_amounts(column)


def _are_padded_amounts(column: Column) -> bool:
    """Whether zero-padded numbers are amounts, which unlike codes are nearly all different."""
    if not column.is_numeric or column.is_word.any():
        return False
    values = without_nan(column.values)
    return not kinds.are_few(len(np.unique(values)), len(values))


def _of_labels(
    column: Column, matcher: Matcher, context: gpurun.Context, notes: list[str]
) -> Target:
    """Takes the column's texts as classes, spelled as an earlier run spelled them."""
    labels = matcher.fit(column, np.arange(len(column.codes)), notes)
    earlier_spellings = {matcher.key(name): name for name in context.classes or ()}
    classes = [earlier_spellings.get(matcher.key(label), label) for label in labels]
    return Target(classes, matcher=matcher)


def _of_numbers(
    column: Column, task: str | None, context: gpurun.Context, coding: int, notes: list[str]
) -> Target:
    """Takes the column's numbers as classes or as a regression."""
    values = without_nan(column.numbers().astype(np.float64))
    distinct = np.unique(values)
    task = task or earlier_task(values, context)
    are_few = 0 < len(distinct) <= min(kinds.MAX_CATEGORIES, len(values) / _ROWS_A_CODE)
    may_be_codes = are_few and not (distinct % 1).any()

    if not len(values):
        are_classes = False
    elif task:
        are_classes = task != "regression"
    else:
        are_codes = may_be_codes and kinds.is_named_like_codes(column.name) and coding > 1
        are_classes = are_codes or looks_like_classes(values)
    if are_classes:
        names = [wording.number(value) for value in distinct.tolist()]
        return Target(names, class_values=distinct)

    notes.append(f"Task: regression on {column.name!r} (dataset.task).")
    if may_be_codes and not task:
        notes.append(
            f"{column.name!r} has only {len(distinct):,} whole values. If they are codes of "
            'classes, set dataset.task = "classification".'
        )
    return Target()


def _of_several_columns(
    parsed: Parsed,
    columns: list[Column],
    options: TableOptions,
    context: gpurun.Context,
    notes: list[str],
) -> Target:
    """Takes several targets for labels if they are all 0 or 1, and otherwise for a regression."""
    with_classes = [
        column for column in columns if not column.is_numeric or column.index in parsed.named_kinds
    ]
    cause = None
    if with_classes:
        cause = f"{with_classes[0].name!r} holds classes"
    elif options.task == "classification":
        cause = 'dataset.task is "classification"'
    if cause:
        raise gpurun.InputError(
            f"several targets must all be numbers, but {cause}. Train a run for each column of "
            "classes.",
            key="dataset.target",
        )
    names = [repr(column.name) for column in columns]
    if options.task:
        is_multi_label = options.task == "multi-label"
    elif context.state:
        is_multi_label = context.state.get("is_multi_label", False)
    else:
        is_multi_label = not any(_is_neither(column).any() for column in columns)
    if is_multi_label:
        notes.append(f"Task: multi-label, yes or no for {wording.some(names)} (dataset.task).")
    else:
        notes.append(f"Task: regression on {wording.some(names)}.")
    return Target(is_multi_label=is_multi_label)
