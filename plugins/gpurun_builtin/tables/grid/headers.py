"""Names the columns after a header of one row or several, and notices rows that belong to it."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import takewhile

from gpurun_builtin.tables.grid.dialect import name_key
from gpurun_builtin.tables.grid.text import SEPARATOR
from gpurun_builtin.tables.grid.usual_rows import Usual, cells_of
from gpurun_builtin.tables.numerals import is_numeral
from gpurun_builtin.tables.options import MAX_HEADER_ROWS

_THOUSANDS_MARKS = str.maketrans("", "", "'\u2019 ")

Parts = Mapping[str, Sequence[str]]
"""The cells from the top down, of each name that is made of several."""


def names_in(row: str) -> list[str]:
    return [" ".join(unicodedata.normalize("NFC", cell).split()) for cell in row.split(SEPARATOR)]


def join(rows: Sequence[str]) -> tuple[list[str], Parts]:
    """Returns each column's name, which is its cells from the top down, and the names' parts.

    A merged cell is saved as one filled cell, with empty ones to its right. So a column takes
    its left neighbour's parts above the first row in which it has one of its own.
    """
    levels = [names_in(row) for row in rows]
    width = max(map(len, levels))
    levels = [level + [""] * (width - len(level)) for level in levels]
    names = []
    parts = {}
    left = [""] * len(rows)
    for cells in zip(*levels, strict=True):
        own = list(cells)
        if any(own):
            first = next(level for level, cell in enumerate(own) if cell)
            own[:first] = left[:first]
        left = own
        different = list(dict.fromkeys(filter(None, own)))
        names.append(" ".join(different))
        if len(different) > 1:
            parts[names[-1]] = different
    return names, parts


def by_part(parts: Parts) -> dict[str, list[str]]:
    """Returns the names that have each part, by the part's `name_key`."""
    names = defaultdict(list)
    for name, its_parts in parts.items():
        for part in its_parts:
            names[name_key(part)].append(name)
    return names


def completed(names: Sequence[str], parts: Parts) -> list[str]:
    """Gives the names in a header of one row in full, where they stand for one of `parts`."""
    whole_names = by_part(parts)
    result = []
    for name in names:
        found = whole_names.get(name_key(name), [])
        if len(found) == 1 and found[0] not in names:
            name = found[0]
        result.append(name)
    return result


def possible_cells(names: Iterable[str]) -> list[str]:
    """Returns what a header's first or last row may hold of names that span several rows."""
    cells = []
    for name in names:
        words = name.split()
        for cut in range(len(words)):
            cells += [" ".join(words[: cut + 1]), " ".join(words[cut:])]
    return cells


def find_start(rows: Sequence[str], count: int, expected: Collection[str]) -> int:
    """Returns where a header of `count` rows starts among a table's first filled rows.

    It has the most `expected` names, is no title, and ends where the data begins.
    """
    keys = set(map(name_key, expected))

    def score(start: int) -> tuple[int, bool, bool]:
        end = start + count
        names, parts = join(rows[start:end])
        found = keys.intersection([*map(name_key, names), *by_part(parts)])
        # Only where a name is found is it worth a look at the rows below.
        is_above_data = bool(found) and not count_rows_below(names, rows[end:], ())
        return len(found), is_above_data, not is_title(rows[start])

    return max(range(max(1, len(rows) - count)), key=score)


def is_title(row: str) -> bool:
    """Whether only the first cell is filled."""
    return not any(cells_of(row)[1:])


def count_rows_below(names: Sequence[str], rows: Sequence[str], missing: Collection[str]) -> int:
    """Counts the first of a table's rows that look like more of its header.

    `missing` are the words for an empty cell, in lower case.
    """
    without_numbers = list(takewhile(_has_no_number, rows[: MAX_HEADER_ROWS - 1]))
    rows_of_data = rows[max(1, len(without_numbers)) :]
    if not rows_of_data:
        return 0
    usual = Usual(rows_of_data)
    count = 0
    for row in without_numbers:
        cells = [cell if cell.casefold() not in missing else "" for cell in cells_of(row)]
        tops_numbers = any(cell and usual.holds_numbers(at) for at, cell in enumerate(cells))
        if usual.has_data(cells) or not tops_numbers:
            break
        count += 1
    return count or int(_subdivides(names, cells_of(rows[0]), usual))


def _has_no_number(row: str) -> bool:
    """Whether no cell is a number, also with its thousands set apart as in 1'000 or 1 000."""
    return not any(map(is_numeral, row.translate(_THOUSANDS_MARKS).split(SEPARATOR)))


def _subdivides(names: Sequence[str], cells: Sequence[str], usual: Usual) -> bool:
    """Whether a row tells apart the columns that share a name, as years below "Sales" do.

    Below the other names it has no data, and below some it has nothing new.
    """
    counts = Counter(names)
    below_shared = []
    others = {}
    for column, (name, cell) in enumerate(zip(names, cells, strict=False)):
        # The first column is often an index, and has no name.
        is_unnamed = not name and column > 0
        if is_unnamed or counts[name] > 1 or "" in names[column + 1 : column + 2]:
            below_shared.append(cell)
        else:
            others[column] = cell
    if not below_shared or not all(below_shared):
        return False
    if any(usual.fits(column, cell) for column, cell in others.items()):
        return False
    filled_below = filter(usual.is_always_filled, others)
    return any(others[column] in ("", names[column]) for column in filled_below)
