"""Finds a column that alone tells the target, as one that was filled in afterwards does."""

from collections.abc import Sequence

import numpy as np

from gpurun_builtin.common import wording
from gpurun_builtin.common.types import Array
from gpurun_builtin.tables import features
from gpurun_builtin.tables.columns import Column

_FEWEST_ROWS = 20
_MOST_ROWS = 4000
_MOST_CELLS = 2_000_000
_OF_CLASSES, _OF_NUMBERS = 0.98, 0.94
"""The share of the target's variation that such a column explains."""


def find(
    columns: Sequence[Column], described: Sequence[features.State], rows: Array, targets: Array
) -> list[str]:
    """A note, if there is any."""
    if len(rows) < _FEWEST_ROWS:
        return []
    # Shuffled, or else rows of one value would follow each other as the file is sorted.
    most = min(_MOST_ROWS, max(200, _MOST_CELLS // len(columns)))
    sample = np.random.default_rng(0).permutation(len(rows))[:most]
    rows, targets = rows[sample], targets[sample]
    names = []
    for column, feature in zip(columns, described, strict=True):
        is_ordered = features.is_numbers(feature)
        if is_ordered or feature["categories"]:
            values = (column.values if is_ordered else column.codes)[rows]
            each = [targets] if targets.ndim == 1 else targets.T
            if any(_tells(values, target, is_ordered) for target in each):
                names.append(column.name)
    if not names:
        return []
    one = len(names) == 1
    return [
        f"{'' if one else 'Each of '}{wording.some([*map(repr, names)])} alone gives the target "
        "away. If it is not known until the target is, leave it out with dataset.ignore."
    ]


def _tells(values: Array, target: Array, is_ordered: bool) -> bool:
    """Rows that are neighbours by the column then have alike targets, whatever the relation."""
    order = np.argsort(values, kind="stable")
    values, target = values[order], target[order]
    are_pairs = np.full(len(values) - 1, is_ordered) | (values[1:] == values[:-1])
    steps = np.diff(target)[are_pairs]
    if len(steps) < len(values) / 2:
        return False
    if target.dtype.kind == "i":
        counts = np.bincount(target)
        by_chance = len(steps) * (1 - np.square(counts / len(target)).sum())
        borders = np.count_nonzero(counts) - 1 if is_ordered else 0
        changes = np.count_nonzero(steps) - borders
        return bool(by_chance >= 2 * borders + 6 and changes <= (1 - _OF_CLASSES) * by_chance)
    if not (variance := target.var()):
        return False
    explained = 1 - np.square(steps).mean() / (2 * variance)
    if is_ordered and np.ptp(values) > 0:
        # Neighbours lie far apart in a long tail, where a straight line still fits.
        with np.errstate(all="ignore"):
            explained = np.fmax(explained, np.corrcoef(values, target)[0, 1] ** 2)
    return bool(explained >= _OF_NUMBERS)
