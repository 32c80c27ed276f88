"""Names a number that may stand for "no value", as -200 or 9999 often does."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from gpurun_builtin.common import wording
from gpurun_builtin.common.types import Array
from gpurun_builtin.tables.columns import Column
from gpurun_builtin.tables.numerals import without_nan

_MOST_NOTES = 3
_SAMPLE_ROWS = 1000
_FEWEST_REPEATS = 3
_FEWEST_OTHER_VALUES = 8


def find(columns: Sequence[Column]) -> list[str]:
    """Returns a note on each number that repeats far from all the others of its column."""
    suspects: Counter[float] = Counter()
    for column in columns:
        suspects.update(_far_ends(column.values))
    notes = []
    for value, _ in suspects.most_common(_MOST_NOTES):
        # One far from the values of one column may lie near those of the next.
        counts = {column.name: _count_if_end(column.values, value) for column in columns}
        listed = wording.some([f"{name} ({count:,})" for name, count in counts.items() if count], 4)
        number = f"{value:.15g}"
        notes.append(
            f"{number} repeats far from the other values, in {listed}. If it means that there is "
            f"no value, set dataset.missing = [{number}]."
        )
    return notes


def _far_ends(values: Array) -> list[float]:
    """Returns the least and the greatest value, if it repeats and lies far from the others."""
    sample = values[:: max(1, len(values) // _SAMPLE_ROWS)]
    # As in a pixel that is nearly always 0, few values show nothing of what is far.
    if len(np.unique(without_nan(sample))) < _FEWEST_OTHER_VALUES:
        return []
    found = []
    for end in (float(np.nanmin(values)), float(np.nanmax(values))):
        # Nobody chooses 512.3292 for that, but 99.9 is usual.
        if not end.is_integer() and str(end).strip("-.9"):
            continue
        repeats = _is_far(end, sample) and (values == end).sum() >= _FEWEST_REPEATS
        if repeats and _is_far(end, values):
            found.append(end)
    return found


def _is_far(end: float, values: Array) -> bool:
    """Whether the gap to the other values is wider than nine in ten of them are spread."""
    distinct = np.unique(values[(values != end) & ~np.isnan(values)]).astype(np.float64)
    if len(distinct) < _FEWEST_OTHER_VALUES:
        return False
    skipped = len(distinct) // 20
    spread = distinct[-1 - skipped] - distinct[skipped]
    return bool(np.abs(distinct - end).min() > spread)


def _count_if_end(values: Array, value: float) -> int:
    count = int((values == value).sum())
    if count and value in (np.nanmin(values), np.nanmax(values)):
        return count
    return 0
