"""When the targets of a table or an array count as classes."""

from collections.abc import Sequence

import numpy as np

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.types import Array

MAX_CLASSES = 100_000
_FEW_CLASSES = 20


def looks_like_classes(values: Array) -> bool:
    """Whether numbers are a few whole values that repeat."""
    distinct = np.unique(values)
    few = len(distinct) <= min(_FEW_CLASSES, max(2, len(values) // 2))
    return few and bool((distinct % 1 == 0).all())


def earlier_task(values: Array, context: gpurun.Context) -> str | None:
    """That of the run whose weights are used, where these numbers could be its targets.

    A small file alone may show few amounts, or many classes.
    """
    if context.state is None:
        return None
    distinct = np.unique(values)
    if context.classes is None:
        return "regression" if len(distinct) != 2 else None
    names = [wording.number(value) for value in distinct[: len(context.classes) + 1].tolist()]
    return "classification" if set(names) <= set(context.classes) else None


def are_enough(classes: Sequence[str], context: gpurun.Context) -> bool:
    """One will do if an earlier run knows it, as gpurun then adds that run's others."""
    return len(classes) > 1 or any(name in (context.classes or ()) for name in classes)
