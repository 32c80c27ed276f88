"""Notes what looks wrong in a table that can be read all the same."""

from collections import Counter
from collections.abc import Sequence
from itertools import product

import numpy as np

from gpurun_builtin.common import wording
from gpurun_builtin.common.types import Array
from gpurun_builtin.tables import features
from gpurun_builtin.tables.columns.column import Column
from gpurun_builtin.tables.numerals import without_nan

_FEWEST_ROWS = 20
_MOST_ROWS = 4000
_MOST_CELLS = 2_000_000
# The share of the target's variation that such a column explains.
_SHARE_OF_CLASSES = 0.98
_SHARE_OF_NUMBERS = 0.94
_MOST_NOTES = 3
_SAMPLE_ROWS = 1000
_FEWEST_REPEATS = 3
_FEWEST_OTHER_VALUES = 8


def lone_classes(classes: list[str], targets: Array) -> list[str]:
    """Returns a note on the classes of one row, which are often slips of the pen."""
    lone = [classes[index] for index in np.flatnonzero(np.bincount(targets) == 1)]
    if not lone:
        return []
    return [f"Classes of one row: {wording.some(lone, 5)}."]


# A column that alone tells the target, as one that was filled in afterwards does


def giveaways(
    columns: Sequence[Column],
    state: features.State,
    rows: Array,
    targets: Array,
    time_column: int | None,
) -> list[str]:
    """Returns a note that names such columns, if there are any. `targets` are those of `rows`.

    Neighbours in time are rightly alike, so the column that the table is split by is left out.
    """
    if len(rows) < _FEWEST_ROWS:
        return []
    # Shuffled, or else rows of one value would follow each other as the file is sorted.
    sample_size = min(_MOST_ROWS, max(200, _MOST_CELLS // len(columns)))
    sample = np.random.default_rng(0).permutation(len(rows))[:sample_size]
    rows = rows[sample]
    target_columns = np.atleast_2d(targets[sample].T)

    names = []
    for column, feature in zip(columns, state["features"], strict=True):
        if column.index == time_column:
            continue
        values = features.as_one_number(column, feature, state)[rows]
        is_ordered = features.kind_of(feature) != "categories"
        is_empty = np.isnan(values)
        # Each is the values to go by, and whether they have an order.
        readings = [(np.where(is_empty, np.inf, values), is_ordered)]
        if is_empty.any():
            readings.append((is_empty, False))
        pairs = product(readings, target_columns)
        if any(_gives_away(told, target, has_order) for (told, has_order), target in pairs):
            names.append(repr(column.name))
    if not names:
        return []
    subject = wording.some(names)
    if len(names) > 1:
        subject = f"Each of {subject}"
    return [
        f"{subject} alone gives the target away. If it is not known until the target is, leave it "
        "out with dataset.ignore."
    ]


def _gives_away(values: Array, target: Array, is_ordered: bool) -> bool:
    """Whether rows that are neighbours by the column have alike targets, whatever the relation."""
    order = np.argsort(values, kind="stable")
    values = values[order]
    target = target[order]
    steps = np.diff(target)
    if not is_ordered:
        steps = steps[values[1:] == values[:-1]]
    if len(steps) < len(values) / 2:
        return False
    if target.dtype.kind == "i":
        return _explains_classes(target, steps, is_ordered)

    variance = target.var()
    if not variance:
        return False
    explained = 1 - np.square(steps).mean() / (2 * variance)
    if is_ordered and np.isfinite(values).all() and np.ptp(values) > 0:
        # Neighbours lie far apart in a long tail, where a straight line still fits.
        with np.errstate(all="ignore"):
            explained = np.fmax(explained, np.corrcoef(values, target)[0, 1] ** 2)
    return bool(explained >= _SHARE_OF_NUMBERS)


def _explains_classes(target: Array, steps: Array, is_ordered: bool) -> bool:
    """Whether the class changes between neighbours far less often than it would by chance."""
    counts = np.bincount(target)
    by_chance = len(steps) * (1 - np.square(counts / len(target)).sum())
    # Along a number, the class must change at least where one ends and the next begins.
    borders = 0
    if is_ordered:
        borders = int(np.count_nonzero(counts)) - 1
    changes = np.count_nonzero(steps) - borders
    return bool(by_chance >= 2 * borders + 6 and changes <= (1 - _SHARE_OF_CLASSES) * by_chance)


# A number that may stand for "no value", as -200 or 9999 often does


def placeholders(columns: Sequence[Column]) -> list[str]:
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
