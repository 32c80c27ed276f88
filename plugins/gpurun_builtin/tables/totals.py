"""Recognizes the closing rows of a table that sum up the others, by their labels.

These are skipped even if their numbers don't add up, as when some rows were filtered out. sums.py
knows the totals that do, in any language.
"""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from gpurun_builtin.tables import numerals
from gpurun_builtin.tables.text import SEPARATOR
from gpurun_builtin.tables.usual import cell_of, cells_of

_TOTAL = re.compile(
    r"(grand |sub)?totals?|sum|(gesamt|zwischen)?summe|(ins)?gesamt|(gesamt)?ergebnis|totale|totaal"
)
_STATISTIC = re.compile(
    r"average|avg|mean|median|count|std|stdev|standard deviation|min|max|minimum|maximum|mittelwert"
    r"|durchschnitt|anzahl|standardabweichung|somme|moyenne|suma|promedio|gemiddelde"
)
_EXTREMES = {"min": np.min, "minimum": np.min, "max": np.max, "maximum": np.max}


class _Candidate(NamedTuple):
    """A closing row whose first filled cell is a word such as Total or Mean."""

    place: int
    column: int
    word: str


def find(rows: Sequence[str], coding: int, categories: Sequence[Collection[str]]) -> list[int]:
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
