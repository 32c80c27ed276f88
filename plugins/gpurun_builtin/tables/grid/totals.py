"""Recognizes the rows of a table that sum up the others: by their labels, or by their arithmetic.

A row with a known label is found even if its numbers don't add up, as when some rows were filtered
out. One whose numbers do add up is found in any language.
"""

import math
import re
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from gpurun_builtin.common.types import Array
from gpurun_builtin.tables import numerals
from gpurun_builtin.tables.grid.text import SEPARATOR
from gpurun_builtin.tables.grid.usual_rows import Usual, cell_of, cells_of

_TOTAL = re.compile(
    r"(grand |sub)?totals?|sum|(gesamt|zwischen)?summe|(ins)?gesamt|(gesamt)?ergebnis|totale|totaal"
)
_STATISTIC = re.compile(
    r"average|avg|mean|median|count|std|stdev|standard deviation|min|max|minimum|maximum|mittelwert"
    r"|durchschnitt|anzahl|standardabweichung|somme|moyenne|suma|promedio|gemiddelde"
)
_EXTREMES = {"min": np.min, "minimum": np.min, "max": np.max, "maximum": np.max}
_MOST_CLOSING_ROWS = 4
_MOST_COLUMNS = 20
_FEWEST_TERMS = 3
_MANY_TERMS = 10
_FEWEST_UNITS = 10
_FEWEST_UNITS_ALONE = 100
_MOST_DECIMALS = 9
_CHANCE_OF_MEANS = 1e-3
_LONG_TABLE = 200


# By their labels


class _Candidate(NamedTuple):
    """A closing row whose first filled cell is a word such as Total or Mean."""

    place: int
    column: int
    word: str


def by_labels(rows: Sequence[str], coding: int, categories: Sequence[Collection[str]]) -> list[int]:
    """Returns the places of the totals, in order. Each column's `categories` are known as data."""
    candidates = _candidates(rows, categories)
    if coding == 1:
        # Max is a name, unless there is also a Min.
        words = [candidate.word for candidate in candidates]
        if words and words[0] == "max" and "min" not in words:
            del candidates[0]
    else:
        while candidates and _is_data(rows, candidates[0]):
            del candidates[0]
    return [candidate.place for candidate in candidates]


def _candidates(rows: Sequence[str], categories: Sequence[Collection[str]]) -> list[_Candidate]:
    """Goes up from the last row, for as long as rows start with a label that no row above has."""
    found = []
    for place in reversed(range(len(rows))):
        if not rows[place].strip():
            continue
        cells = rows[place].split(SEPARATOR)
        column = next(index for index, cell in enumerate(cells) if cell.strip())
        word = cells[column].strip().rstrip(".:").casefold()
        if not (_TOTAL.fullmatch(word) or _STATISTIC.fullmatch(word)):
            break
        if column < len(categories) and word in map(str.casefold, categories[column]):
            break
        if any(cell_of(row, column) == cells[column] for row in rows[:place]):
            break
        found.append(_Candidate(place=place, column=column, word=word))
    found.reverse()
    return found


def _is_data(rows: Sequence[str], candidate: _Candidate) -> bool:
    """Whether it is a row like the others. Min and Max are also names, and Average is a grade."""
    above = [row for row in rows[: candidate.place] if row.strip()]
    if not above:
        return True
    if _TOTAL.fullmatch(candidate.word):
        return False
    if not any(_is_word(cell_of(row, candidate.column)) for row in above[-50:]):
        return False

    names_extreme = candidate.word in _EXTREMES
    cells = cells_of(rows[candidate.place])
    for column in range(candidate.column + 1, len(cells)):
        cell = cells[column]
        cells_above = (cell_of(row, column).strip() for row in above)
        if _is_word(cell) and (names_extreme or cell in cells_above):
            return True
        should_be_extreme = names_extreme and numerals.is_numeral(cell)
        if should_be_extreme and not _is_extreme(cell, list(cells_above), candidate.word):
            return True
    return False


def _is_word(cell: str) -> bool:
    cell = cell.strip()
    return cell[:1].isalpha() and cell.casefold() not in ("na", "n/a", "nan")


def _is_extreme(cell: str, others: list[str], word: str) -> bool:
    """Whether it is the others' least or most, up to rounding, under either decimal mark."""
    for mark in ".,":
        values = numerals.without_nan(numerals.parse(others, mark))
        if not len(values):
            continue
        value = numerals.parse([cell], mark)[0]
        decimals = len(cell.partition(mark)[2])
        if abs(value - _EXTREMES[word](values)) <= 0.5001 * 10.0**-decimals:
            return True
    return False


# By their arithmetic


class _Number(NamedTuple):
    """A cell as it reads under one decimal mark."""

    column: int
    mark: str
    value: float


def by_arithmetic(rows: Sequence[str]) -> list[int]:
    """Returns the places of the closing rows that sum up the others, and of an opening total."""

    @cache
    def read_column(column: int, mark: str) -> Array:
        return numerals.parse([cell_of(row, column).strip() for row in rows], mark)

    places = []
    for end in range(max(_FEWEST_TERMS, len(rows) - _MOST_CLOSING_ROWS), len(rows)):
        above = _Terms(rows, slice(end), read_column)
        if all(above.have_total(row) or above.have_mean(row) for row in reversed(rows[end:])):
            places = list(range(end, len(rows)))
            break
    end = len(rows) - len(places)
    if end > _FEWEST_TERMS and _Terms(rows, slice(1, end), read_column).have_total(rows[0]):
        places.insert(0, 0)
    return places


class _Terms:
    """The part of a table's rows that another row may sum up.

    A sample of them rules out most rows, so a whole column is seldom read.
    """

    def __init__(
        self, rows: Sequence[str], part: slice, read_column: Callable[[int, str], Array]
    ) -> None:
        self._part = part
        self._read_column = read_column
        self._count = len(rows[part])
        self._usual = Usual(rows[part])

    def have_total(self, row: str) -> bool:
        """Whether half of the row's numbers, and two or more, are sums. The rest may be ratios.

        Under a label one long sum will do, if it is of many terms or is the row's only number.
        """
        cells = cells_of(row)
        if self._has_category(cells):
            return False
        numbers = _numbers_in(cells)
        needed = max(2, math.ceil(len(numbers) / 2))
        one_will_do = self._has_label(cells) and (self._count >= _MANY_TERMS or len(numbers) == 1)
        likely = [[way for way in ways if self._may_be_sum(way)] for ways in numbers]
        if not one_will_do and sum(map(bool, likely)) < needed:
            return False

        sums = 0
        for ways in likely:
            matches = [way for way in ways if _is_sum(way.value, self._terms(way))]
            if one_will_do and any(_is_telling(way.value, self._terms(way)) for way in matches):
                return True
            sums += bool(matches)
        return sums >= needed

    def have_mean(self, row: str) -> bool:
        """Whether the row has a label, and means that are too exact to be so by chance."""
        cells = cells_of(row)
        if self._has_category(cells) or not self._has_label(cells):
            return False
        chance = 1.0
        for ways in _numbers_in(cells):
            chance *= max(map(self._chance_of_mean, ways))
            if not chance:
                return False
        return chance <= _CHANCE_OF_MEANS

    def _has_category(self, cells: Sequence[str]) -> bool:
        """Whether a cell is one of the several words that its column has, as in a row of data."""
        for column, cell in enumerate(cells):
            is_word = any(map(str.isalpha, cell)) and not numerals.is_numeral(cell)
            if is_word and self._usual.has(column, cell) and len(self._usual.values(column)) > 1:
                return True
        return False

    def _has_label(self, cells: Sequence[str]) -> bool:
        """Whether a cell is a new word, or is empty where no other row's is."""
        for column, cell in enumerate(cells):
            if not cell and self._usual.is_always_filled(column):
                return True
            if cell and not numerals.is_numeral(cell) and not self._usual.has(column, cell):
                return True
        return False

    def _may_be_sum(self, number: _Number) -> bool:
        sample = self._sample(number)
        if not len(sample):
            return False
        if sample.min() >= 0:
            return bool(number.value > sample.max() and number.value >= 0.9 * sample.sum())
        # Terms of both signs may cancel, but many seldom do.
        return self._count < _LONG_TABLE or bool(abs(number.value) > 2 * np.abs(sample).max())

    def _chance_of_mean(self, number: _Number) -> float:
        """Returns how likely any row is to be so near the mean, and 0 if this one is not."""
        unit = _unit(np.array([number.value]))
        sample = self._sample(number)
        if not len(sample) or abs(number.value - sample.mean()) > sample.std() / 3 + unit:
            return 0
        terms = self._terms(number)
        if abs(number.value - terms.mean()) > 0.5001 * unit:
            return 0
        return unit / max(unit, float(terms.std()))

    def _sample(self, number: _Number) -> Array:
        return numerals.without_nan(numerals.parse(self._usual.cells(number.column), number.mark))

    def _terms(self, number: _Number) -> Array:
        return numerals.without_nan(self._read_column(number.column, number.mark)[self._part])


def _numbers_in(cells: Sequence[str]) -> list[list[_Number]]:
    """Returns the ways to read each of some of a row's numbers. Zeros show nothing."""
    columns = [column for column, cell in enumerate(cells) if cell.strip("0.,-")]
    step = max(1, len(columns) // _MOST_COLUMNS)
    numbers = []
    for column in columns[::step]:
        ways = []
        for mark in ".,":
            values = numerals.without_nan(numerals.parse([cells[column]], mark))
            ways += [_Number(column, mark, value) for value in values.tolist()]
        if ways:
            numbers.append(ways)
    return numbers


def _is_sum(value: float, terms: Array) -> bool:
    unit = _unit_of_sum(value, terms)
    if np.count_nonzero(terms) < _FEWEST_TERMS or abs(value) < _FEWEST_UNITS * unit:
        return False
    tolerance = 0.5001 * unit
    # The terms may be rounded. But in 1, 2, 4, 8, 16 the last is only nearly the others' sum.
    if abs(value) > 3 * np.abs(terms).max():
        tolerance = math.sqrt(len(terms)) * unit
    return math.isclose(value, terms.sum(), rel_tol=1e-9, abs_tol=tolerance)


def _is_telling(total: float, terms: Array) -> bool:
    """Whether a sum has three digits, and lies beyond all its terms."""
    has_digits = abs(total) >= _FEWEST_UNITS_ALONE * _unit_of_sum(total, terms)
    return has_digits and bool(abs(total) > np.abs(terms).max())


def _unit_of_sum(total: float, terms: Array) -> float:
    return max(_unit(np.array([total])), _unit(terms))


def _unit(values: Array) -> float:
    """Returns the last decimal place that the values use, such as 0.01."""
    for decimals in range(_MOST_DECIMALS):
        if np.allclose(values.round(decimals), values, rtol=1e-12, atol=0):
            return 10.0**-decimals
    return 10.0**-_MOST_DECIMALS
