"""When the targets of a table or an array count as classes."""

import numpy as np

from gpurun_builtin.datasets.splits import Array

MAX_CLASSES = 100_000
_FEW_CLASSES = 20


def looks_like_classes(values: Array) -> bool:
    """Whether numbers are a few whole values that repeat."""
    distinct = np.unique(values)
    few = len(distinct) <= min(_FEW_CLASSES, max(2, len(values) // 2))
    return few and bool((distinct % 1 == 0).all())
