"""Sets test rows aside.

`train.validation` draws its rows in another way. Sharing one would move stored runs' rows.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpurun.contract.data import Context

Array = NDArray[Any]


def hold_out(
    targets: Array, fraction: float, context: Context, notes: list[str]
) -> dict[str, Array]:
    """The row numbers of "train" and, if it gets any, "test", each in the original order.

    Integer targets are classes: each gives its share, and keeps at least one row for training.
    """
    rows = len(targets)
    stratified = targets.dtype.kind == "i"
    strata = targets if stratified else np.zeros(rows, np.int64)
    counts = np.bincount(strata)
    # Rounding the running total keeps the overall share right when classes are small.
    quotas = np.diff(np.floor(np.cumsum(counts) * fraction + 0.5), prepend=0)
    quotas = np.minimum(quotas, np.maximum(counts - 1, 0))
    if not quotas.any():
        if fraction:
            notes.append("There are too few rows to set any aside for testing.")
        return {"train": np.arange(rows)}
    # NumPy promises a stable stream for the raw bits, and not for shuffle.
    lots = np.random.PCG64([context.seed % 2**64, *b"test"]).random_raw(rows)
    order = np.lexsort((lots, strata))
    rank_in_stratum = np.arange(rows) - np.repeat(np.cumsum(counts) - counts, counts)
    is_test = np.zeros(rows, bool)
    is_test[order] = rank_in_stratum < np.repeat(quotas, counts)
    notes.append(
        f"Set {is_test.sum():,} of {rows:,} rows aside for testing"
        f"{', stratified by class' if stratified else ''} (dataset.test_fraction)."
    )
    return {"train": np.flatnonzero(~is_test), "test": np.flatnonzero(is_test)}
