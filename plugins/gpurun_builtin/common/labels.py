"""Decides when the targets of a table or an array count as classes."""

from collections.abc import Sequence

import numpy as np

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.types import Array

MAX_CLASSES = 100_000
_FEW_CLASSES = 20


def looks_like_classes(values: Array) -> bool:
    """Tells whether numbers are a few whole values that repeat."""
    distinct = np.unique(values)
    most_that_repeat = max(2, len(values) // 2)
    if len(distinct) > min(_FEW_CLASSES, most_that_repeat):
        return False
    return bool((distinct % 1 == 0).all())


def earlier_task(values: Array, context: gpurun.Context) -> str | None:
    """Returns the task of the run whose weights are used, if these could be its targets.

    A small file alone can mislead: it may show few amounts, or many classes.
    """
    if context.state is None:
        return None
    distinct = np.unique(values)
    if context.classes is None:
        if len(distinct) == 2:
            return None
        return "regression"
    # One value more than there are classes is enough to show an unknown one.
    first_values = distinct[: len(context.classes) + 1].tolist()
    names = {wording.number(value) for value in first_values}
    if names <= set(context.classes):
        return "classification"
    return None


def are_enough(classes: Sequence[str], context: gpurun.Context) -> bool:
    """Tells whether there are enough classes to train on.

    One will do if an earlier run knows it, as gpurun then adds that run's others.
    """
    earlier_classes = context.classes or ()
    return len(classes) > 1 or any(name in earlier_classes for name in classes)
