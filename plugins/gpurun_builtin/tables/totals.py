"""Recognizes the closing rows of a table that sum up the others."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from gpurun_builtin.tables import numerals
from gpurun_builtin.tables.text import SEPARATOR

_TOTAL = re.compile(
    r"(grand |sub)?totals?|sum|(gesamt|zwischen)?summe|(ins)?gesamt|(gesamt)?ergebnis|totale|totaal"
)
_STATISTIC = re.compile(
    r"average|avg|mean|median|count|std|stdev|standard deviation|min|max|minimum|maximum|mittelwert"
    r"|durchschnitt|anzahl|standardabweichung|somme|moyenne|suma|promedio|gemiddelde"
)
_EXTREMES = {"min": np.min, "minimum": np.min, "max": np.max, "maximum": np.max}


def find(rows: Sequence[str], coding: int, categories: Sequence[Collection[str]]) -> list[int]:
    """Their places, in order. Each column's `categories` are known to be data."""
    found: list[tuple[int, int, str]] = []
    for place in reversed(range(len(rows))):
        if not rows[place].strip():
            continue
        column, cell = next((i, c) for i, c in enumerate(rows[place].split(SEPARATOR)) if c.strip())
        word = cell.strip().rstrip(".:").casefold()
        known = categories[column] if column < len(categories) else ()
        is_label = _TOTAL.fullmatch(word) or _STATISTIC.fullmatch(word)
        if (
            not is_label
            or word in map(str.casefold, known)
            or any(_cell(row, column) == cell for row in rows[:place])
        ):
            break
        found.append((place, column, word))
    if coding == 1:
        if found and found[-1][2] == "max" and all(word != "min" for *_, word in found):
            found.pop()
    else:
        while found and _is_real(rows, *found[-1]):
            found.pop()
    return [place for place, *_ in reversed(found)]


def _cell(row: str, column: int) -> str:
    return "".join(row.split(SEPARATOR, column + 1)[column : column + 1])


def _is_real(rows: Sequence[str], place: int, label: int, word: str) -> bool:
    """Min and Max are also names, and Average is a grade."""
    above = [row for row in rows[:place] if row.strip()]
    if not above:
        return True
    if _TOTAL.fullmatch(word) or not any(_is_word(_cell(row, label)) for row in above[-50:]):
        return False
    cells = {i: c.strip() for i, c in enumerate(rows[place].split(SEPARATOR)) if i > label}
    words = {column: cell for column, cell in cells.items() if _is_word(cell)}
    if words and word in _EXTREMES:
        return True
    if any(_cell(row, column).strip() == cell for column, cell in words.items() for row in above):
        return True
    return word in _EXTREMES and not all(
        _is_extreme(cell, [_cell(row, column).strip() for row in above], word)
        for column, cell in cells.items()
        if numerals.is_numeral(cell)
    )


def _is_word(cell: str) -> bool:
    is_marker = cell.strip().casefold() in ("na", "n/a", "nan") or cell.strip().startswith("#")
    return cell.strip()[:1].isalpha() and not is_marker


def _is_extreme(cell: str, others: list[str], word: str) -> bool:
    """As far as its digits go, under either decimal mark."""
    for mark in ".,":
        own, values = numerals.parse([cell], mark)[0], numerals.parse(others, mark)
        values = values[~np.isnan(values)]
        rounding = 0.5001 * 10.0 ** -len(cell.partition(mark)[2])
        if len(values) and abs(own - _EXTREMES[word](values)) <= rounding:
            return True
    return False
