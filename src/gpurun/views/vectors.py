"""Tables whose cells may hold vectors too long for a line."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate, takewhile
from typing import Any

from gpurun.views import text

_GAP = " ... "
_NARROWEST = 9


class Cuttable(str):
    """A cell that may be shortened."""


def spelled(item: Any) -> str:
    """A flat list as `a b c`, and a nested one as `[a b] [c d]`."""
    if isinstance(item, list):
        parts = (f"[{spelled(each)}]" if isinstance(each, list) else spelled(each) for each in item)
        return " ".join(parts).replace("\n", r"\n")
    return text.number(item) if isinstance(item, float) or item is None else text.value(item)


def cell(item: Any) -> str:
    """A single number or label is never cut."""
    while isinstance(item, list) and len(item) == 1:
        (item,) = item
    return Cuttable(spelled(item)) if isinstance(item, list) else spelled(item)


def table(rows: Collection[Sequence[str]], headers: Sequence[str], whole_with: str) -> str:
    """Shortens the `Cuttable` cells as far as the terminal needs. `whole_with` names a flag."""
    columns = list(zip(headers, *rows, strict=True))
    room = _room(columns)
    shown = [[shortened(c, room) if isinstance(c, Cuttable) else c for c in row] for row in rows]
    made = text.table(shown, headers)
    if shown == [list(row) for row in rows]:
        return made
    return f"{made}\n{text.wrapped(f'Values are left out at the dots. {whole_with} has all.')}"


def _room(columns: Iterable[Sequence[str]]) -> int:
    """The greatest width for a cuttable cell at which the rows fit."""
    spans = []
    for header, *cells in columns:
        least = len(header) + 2  # as tabulate pads it
        cuttable = [each for each in cells if isinstance(each, Cuttable)]
        most = max([least, *map(_width, cuttable or cells)])
        spans.append((least if cuttable else most, most))
    width = text.terminal_width()
    for room in range(width, _NARROWEST, -1):
        if sum(max(least, min(room, most)) + 2 for least, most in spans) - 2 <= width:
            return room
    return _NARROWEST


def shortened(value: str, room: int) -> str:
    """Keeps both ends, and cuts between items where it can: part of a number is another number."""
    if _width(value) <= room:
        return value
    head = _start(value, (room - len(_GAP) + 1) * 2 // 3)
    tail = _start(value[::-1], room - len(_GAP) - _width(head))[::-1]
    return f"{head}{_GAP}{tail}".strip()


def _start(value: str, room: int) -> str:
    widths = accumulate(map(_width, value))
    count = len(list(takewhile(lambda width: width <= room, widths)))
    # Where spaces part the items, a comma may be inside a number.
    separator = " " if " " in value else ","
    if whole_items := value[: count + 1].rpartition(separator)[0]:
        return whole_items
    is_number = re.match(rf"[-+.,\de\[\]]+{separator}", value)
    return "" if is_number else value[:count]


def _width(value: str) -> int:
    """In a terminal's columns, of which a Chinese character takes two."""
    shown = text.printable(value)
    if shown.isascii():
        return len(shown)
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in shown)
