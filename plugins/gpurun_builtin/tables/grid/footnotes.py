"""Recognizes the lines below a table that are about it, such as its source."""

from collections.abc import Callable, Sequence

from gpurun_builtin.tables.grid.usual_rows import Usual, cells_of, count_filled
from gpurun_builtin.tables.numerals import is_numeral

_MOST_LINES = 50


def find_start(rows: Sequence[str], follows_gap: Callable[[int], bool]) -> int:
    """Returns the place of the first footnote among filled rows, or else their number.

    `follows_gap` says for a row's place whether an empty line stands above it.
    """
    first_rows = Usual(rows[: max(1, len(rows) // 2)])
    earliest = max(1, len(rows) - _MOST_LINES)
    table_end = len(rows)
    while table_end > earliest and _is_incomplete(cells_of(rows[table_end - 1]), first_rows):
        table_end -= 1
    if table_end == len(rows):
        return table_end

    usual = Usual(rows[:table_end])
    start = len(rows)
    while start > table_end:
        is_apart = any(map(follows_gap, range(table_end, start)))
        if not _is_footnote(cells_of(rows[start - 1]), usual, is_apart):
            break
        start -= 1
    return start


def _is_incomplete(cells: Sequence[str], usual: Usual) -> bool:
    filled = count_filled(cells)
    if 2 * filled <= usual.filled or len(cells) != usual.width:
        return True
    return filled < usual.filled and not usual.has_data(cells)


def _is_footnote(cells: Sequence[str], usual: Usual, is_apart: bool) -> bool:
    """Whether an incomplete row begins with new words, and shows two signs of being no row.

    One alone is also true of a row of data: of one with only a name, or that is cut short.
    """
    column = next(column for column, cell in enumerate(cells) if cell)
    words = cells[column]
    if is_numeral(words) or usual.has(column, words):
        return False
    has_no_data = not usual.has_data(cells)
    is_unlike_its_column = not usual.could_hold(column, words)
    return is_apart + has_no_data + is_unlike_its_column >= 2
