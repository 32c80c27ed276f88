"""The target column as classes or numbers."""

from dataclasses import dataclass
from functools import partial

import numpy as np

import gpurun
from gpurun_builtin.datasets import wording
from gpurun_builtin.datasets.labels import MAX_CLASSES, are_enough, earlier_task, looks_like_classes
from gpurun_builtin.datasets.options import CsvOptions
from gpurun_builtin.datasets.table import features
from gpurun_builtin.datasets.table.columns import Column
from gpurun_builtin.datasets.types import Array


@dataclass(frozen=True)
class Target:
    classes: list[str] | None = None
    """None for regression."""
    class_values: Array | None = None
    """The classes' numbers, where they are written as numbers."""
    case_sensitive: bool = False

    @property
    def is_text(self) -> bool:
        return self.classes is not None and self.class_values is None

    def encode(self, column: Column, notes: list[str]) -> tuple[Array, Array]:
        """The rows that have a target, and their targets."""
        if self.classes and self.is_text:
            targets = features.label_codes(column, self.classes, self.case_sensitive)
            present, unknown = targets != -1, targets == -2
        else:
            values = column.numbers().astype(np.float64)
            present = ~np.isnan(values)
            if self.class_values is None:
                targets, unknown = values[:, None], np.zeros_like(present)
            else:
                targets = np.searchsorted(self.class_values, values).astype(np.int64)
                unknown = present & ~np.isin(values, self.class_values)
        if unknown.any():
            raise gpurun.InputError(
                f"{column.grid.place(int(unknown.argmax()), column.index)}: this class is not in "
                f"the training rows, which have {wording.some(self.classes or ())}."
            )
        if not present.any():
            raise gpurun.InputError(f"{column.grid.origin}: the target {column.name!r} is empty.")
        if dropped := [column.grid.lines[row] for row in np.flatnonzero(~present).tolist()]:
            notes.append(
                f"Dropped {wording.counted(len(dropped), 'row')} with no {column.name!r} "
                f"(dataset.missing): line {wording.some(dropped, 5)}."
            )
        return np.flatnonzero(present), targets[present]


def infer(
    column: Column, as_text: bool, options: CsvOptions, context: gpurun.Context, notes: list[str]
) -> Target:
    if options.task == "regression" or (column.is_numeric and not as_text):
        values = column.numbers().astype(np.float64)
        values = values[~np.isnan(values)]
        task = options.task or earlier_task(values, context)
        classify = len(values) and (task or looks_like_classes(values))
        if task == "regression" or not classify:
            notes.append(f"Task: regression on {column.name!r} (dataset.task).")
            return Target()
        distinct = np.unique(values)
        target = Target([wording.number(value) for value in distinct.tolist()], distinct)
    else:
        rows = np.arange(len(column.codes))
        labels = features.fit_labels(column, rows, options.case_sensitive, notes)
        key = partial(features.label_key, case_sensitive=options.case_sensitive)
        spellings = {key(name): name for name in context.classes or ()}
        labels = [spellings.get(key(label), label) for label in labels]
        target = Target(labels, case_sensitive=options.case_sensitive)
    classes = target.classes or []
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
