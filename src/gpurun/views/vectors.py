"""Lays out tables whose cells may hold vectors that are too long for a line."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from gpurun.views import text

_DOTS = " ... "
_NARROWEST_CELL = 9
# Both are tabulate's.
_COLUMN_GAP = 2
_HEADER_PADDING = 2


class Cuttable(str):
    """A cell that may be shortened."""


class _WidthRange(NamedTuple):
    """How wide a column is with its cells cut as far as they go, and with all of them whole."""

    least: int
    most: int


def spelled(item: Any) -> str:
    """Formats a value, with a flat list as `a b c` and a nested one as `[a b] [c d]`."""
    if item is None:
        return "-"
    if not isinstance(item, list):
        return text.rounded_value(item)
    parts = []
    for element in item:
        if isinstance(element, list):
            parts.append(f"[{spelled(element)}]")
        else:
            parts.append(spelled(element))
    return " ".join(parts).replace("\n", r"\n")


def cell(item: Any) -> str:
    """Formats a value as a cell. A vector may be cut, but never a single number or label."""
    while isinstance(item, list) and len(item) == 1:
        item = item[0]
    if isinstance(item, list):
        return Cuttable(spelled(item))
    return spelled(item)


def table(rows: Collection[Sequence[str]], headers: Sequence[str], whole_with: str) -> str:
    """Lays out a table, and shortens its `Cuttable` cells as far as the terminal needs.

    `whole_with` names the flag that gives the values in full. Only commands print these tables.
    """
    room = _room_for_a_cell(rows, headers)
    fitted = [_fit_row(row, room) for row in rows]
    laid_out = text.table(fitted, headers)
    if fitted == [list(row) for row in rows]:
        return laid_out
    footnote = text.wrapped(f"Values are left out at the dots. {whole_with} has all.")
    return f"{laid_out}\n{footnote}"


def _fit_row(row: Sequence[str], room: int) -> list[str]:
    fitted = []
    for value in row:
        if isinstance(value, Cuttable):
            fitted.append(shortened(value, room))
        else:
            fitted.append(value)
    return fitted


def _room_for_a_cell(rows: Collection[Sequence[str]], headers: Sequence[str]) -> int:
    """Returns the greatest width for a cuttable cell at which the rows fit the terminal."""
    columns = zip(headers, *rows, strict=True)
    ranges = [_width_range(header, cells) for header, *cells in columns]
    gaps = _COLUMN_GAP * (len(ranges) - 1)
    available = text.terminal_width()
    for room in range(available, _NARROWEST_CELL, -1):
        widths = [max(least, min(room, most)) for least, most in ranges]
        if sum(widths) + gaps <= available:
            return room
    return _NARROWEST_CELL


def _width_range(header: str, cells: Sequence[str]) -> _WidthRange:
    header_width = len(header) + _HEADER_PADDING
    cuttable = [value for value in cells if isinstance(value, Cuttable)]
    if cuttable:
        return _WidthRange(least=header_width, most=max(header_width, *map(_width, cuttable)))
    widest = max([header_width, *map(_width, cells)])
    return _WidthRange(least=widest, most=widest)


def shortened(value: str, room: int) -> str:
    """Cuts the middle out of a value that is wider than `room`.

    It cuts between items where it can, since part of a number is another number.
    """
    if _width(value) <= room:
        return value
    head = _leading_items(value, (room - len(_DOTS) + 1) * 2 // 3)
    room_for_tail = room - len(_DOTS) - _width(head)
    tail = _leading_items(value[::-1], room_for_tail)[::-1]
    return f"{head}{_DOTS}{tail}".strip()


def _leading_items(value: str, room: int) -> str:
    """Returns the whole items that fit, or else a part of the first one unless it is a number."""
    count = _characters_that_fit(value, room)
    # Where spaces part the items, a comma may be inside a number.
    separator = " " if " " in value else ","
    whole_items = value[: count + 1].rpartition(separator)[0]
    if whole_items:
        return whole_items
    if re.match(rf"[-+.,\de\[\]]+{separator}", value):
        return ""
    return value[:count]


def _characters_that_fit(value: str, room: int) -> int:
    used = 0
    for count, character in enumerate(value):
        used += _width(character)
        if used > room:
            return count
    return len(value)


def _width(value: str) -> int:
    """Returns the width in a terminal's columns, of which a Chinese character takes two."""
    shown = text.printable(value)
    if shown.isascii():
        return len(shown)
    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in shown)
    return len(shown) + wide
