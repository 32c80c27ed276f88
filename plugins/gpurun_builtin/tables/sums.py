"""Recognizes a row of totals or of means by its arithmetic, whatever its label says."""

import math
from collections.abc import Sequence

import numpy as np

from gpurun_builtin.common.types import Array
from gpurun_builtin.tables import numerals
from gpurun_builtin.tables.text import SEPARATOR
from gpurun_builtin.tables.usual import Usual, cells_of

_MOST_CLOSING_ROWS = 4
_MOST_COLUMNS = 20
_FEWEST_TERMS = 3
_MANY_TERMS = 10
_FEWEST_UNITS = 10
_MOST_DECIMALS = 9
_CHANCE_OF_MEANS = 1e-3
_LONG_TABLE = 1000


def find(rows: Sequence[str]) -> list[int]:
    """Returns the places of the closing rows that sum up the others, and of an opening total."""
    places = []
    for end in range(max(_FEWEST_TERMS, len(rows) - _MOST_CLOSING_ROWS), len(rows)):
        above = _Terms(rows[:end])
        if all(above.have_total(row) or above.have_mean(row) for row in reversed(rows[end:])):
            places = list(range(end, len(rows)))
            break
    others = rows[1 : len(rows) - len(places)]
    if len(others) >= _FEWEST_TERMS and _Terms(others).have_total(rows[0]):
        places.insert(0, 0)
    return places


class _Terms:
    """The rows that another may sum up.

    A sample of them rules out most rows, so a whole column is seldom read.
    """

    def __init__(self, rows: Sequence[str]) -> None:
        self._rows = rows
        self._usual = Usual(rows)

    def have_total(self, row: str) -> bool:
        """Whether half of the row's numbers are sums. The others may be means or ratios.

        One sum will do under a label, if it is of many terms and beyond them all.
        """
        cells = cells_of(row)
        numbers = _numbers_in(cells)
        has_label = self._has_label(cells)
        needed = max(math.ceil(len(numbers) / 2), 1 if has_label else 2)
        likely = [reading for reading in _readings(numbers) if self._may_be_sum(*reading)]
        if not has_label and len({column for column, _, _ in likely}) < needed:
            return False

        sums = set()
        beyond = set()
        for column, mark, value in likely:
            terms = self._column(column, mark)
            if not _is_sum(value, terms):
                continue
            sums.add(column)
            if abs(value) > np.abs(terms).max():
                beyond.add(column)
                if has_label and np.count_nonzero(terms) >= _MANY_TERMS:
                    return True
        return len(sums) >= needed and (bool(beyond) or len(sums) > 1)

    def have_mean(self, row: str) -> bool:
        """Whether the row has a label, no category, and means too exact to be so by chance."""
        cells = cells_of(row)
        for column, cell in enumerate(cells):
            if not numerals.is_numeral(cell) and self._usual.has(column, cell):
                return False
        if not self._has_label(cells):
            return False
        chance = 1.0
        for column, cell in _numbers_in(cells).items():
            chances = [self._chance_of_mean(*reading) for reading in _readings({column: cell})]
            if not any(chances):
                return False
            chance *= max(chances)
        return chance <= _CHANCE_OF_MEANS

    def _has_label(self, cells: Sequence[str]) -> bool:
        """Whether a cell is a new word, or is empty where no other row's is."""
        for column, cell in enumerate(cells):
            if not cell and self._usual.is_always_filled(column):
                return True
            if cell and not numerals.is_numeral(cell) and not self._usual.has(column, cell):
                return True
        return False

    def _may_be_sum(self, column: int, mark: str, value: float) -> bool:
        sample = _parsed(self._usual.cells(column), mark)
        if not len(sample):
            return False
        if sample.min() >= 0:
            return bool(value > sample.max() and value >= 0.9 * sample.sum())
        return len(self._rows) < _LONG_TABLE or bool(abs(value) > np.abs(sample).max())

    def _chance_of_mean(self, column: int, mark: str, value: float) -> float:
        """Returns how likely any row is to be so near the mean, and 0 if this one is not."""
        unit = _unit(np.array([value]))
        sample = _parsed(self._usual.cells(column), mark)
        if not len(sample) or abs(value - sample.mean()) > sample.std() / 3 + unit:
            return 0
        terms = self._column(column, mark)
        if abs(value - terms.mean()) > 0.5001 * unit:
            return 0
        return unit / max(unit, float(terms.std()))

    def _column(self, column: int, mark: str) -> Array:
        cells = []
        for row in self._rows:
            cells += row.split(SEPARATOR, column + 1)[column : column + 1]
        return _parsed([cell.strip() for cell in cells], mark)


def _numbers_in(cells: Sequence[str]) -> dict[int, str]:
    """Returns some of a row's numbers by their column. A zero shows nothing, and is left out."""
    columns = [column for column, cell in enumerate(cells) if cell.strip("0.,-")]
    step = max(1, len(columns) // _MOST_COLUMNS)
    return {column: cells[column] for column in columns[::step] if _readings({0: cells[column]})}


def _readings(numbers: dict[int, str]) -> list[tuple[int, str, float]]:
    """Returns the column, the decimal mark and the value of each way to read each number."""
    readings = []
    for column, cell in numbers.items():
        for mark in ".,":
            readings += [(column, mark, value) for value in _parsed([cell], mark).tolist()]
    return readings


def _parsed(cells: Sequence[str], mark: str) -> Array:
    values = numerals.parse(cells, mark)
    return np.asarray(values[~np.isnan(values)])


def _is_sum(value: float, terms: Array) -> bool:
    unit = max(_unit(np.array([value])), _unit(terms))
    if np.count_nonzero(terms) < _FEWEST_TERMS or abs(value) < _FEWEST_UNITS * unit:
        return False
    tolerance = 0.5001 * unit
    # The terms may be rounded. But in 1, 2, 4, 8, 16 the last is only nearly the others' sum.
    if abs(value) > 3 * np.abs(terms).max():
        tolerance = math.sqrt(len(terms)) * unit
    return math.isclose(value, terms.sum(), rel_tol=1e-9, abs_tol=tolerance)


def _unit(values: Array) -> float:
    """Returns the last decimal place that the values use, such as 0.01."""
    for decimals in range(_MOST_DECIMALS):
        if np.allclose(values.round(decimals), values, rtol=1e-12, atol=0):
            return 10.0**-decimals
    return 10.0**-_MOST_DECIMALS
