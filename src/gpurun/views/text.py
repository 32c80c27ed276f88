"""Formats numbers, users' text and tables for a terminal or a spreadsheet."""

import csv
import io
import json
import os
import re
import shutil
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SIGNED_NUMBER = re.compile(r"[-+](\d+([.,]\d+)?([eE][-+]?\d+)?)?")
_COLUMN_GAP = 2
_NARROWEST_FOLDED_COLUMN = 24

Cells = list[list[str]]


def printable(text: str) -> str:
    """Escapes control characters, so that a name in a stranger's run cannot steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def terminal_width() -> int:
    return max(40, shutil.get_terminal_size((100, 0)).columns)


def wrapped(text: str, indent: str = "") -> str:
    """Folds the text to the terminal's width, except for its indented lines.

    It breaks at spaces only, so that a path stays whole.
    """
    wrapper = textwrap.TextWrapper(
        terminal_width(), subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    lines = []
    for line in printable(text).splitlines():
        if line.startswith("  "):
            lines.append(line)
        else:
            lines.append(wrapper.fill(line))
    return "\n".join(lines)


def number(value: float | None) -> str:
    """Formats a number to four digits, a large one in full, and a missing one as a dash."""
    if value is None:
        return "-"
    if 10_000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def duration(seconds: float) -> str:
    if not seconds:
        return "0 s"
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} us"
    if seconds < 0.9995:
        return f"{seconds * 1e3:.3g} ms"
    if seconds < 120:
        return f"{seconds:.3g} s"
    if seconds < 7200:
        return f"{seconds / 60:.3g} min"
    return f"{seconds / 3600:.3g} h"


def pace(steps_per_second: float, seconds_left: float) -> str:
    """Formats a run's rate, and the time that is left at that rate."""
    time_left = duration(round(seconds_left))
    if steps_per_second >= 10:
        return f"{steps_per_second:,.0f} steps/s, {time_left} left"
    return f"{steps_per_second:.2g} steps/s, {time_left} left"


def one_line(text: str, length: int) -> str:
    """Joins a text's lines, and cuts it short with `...` if it is longer than `length`."""
    line = " ".join(text.split())
    if len(line) <= length:
        return line
    return f"{line[: length - 3]}..."


def size(count: float) -> str:
    """Formats a number of bytes."""
    if count < 1e6:
        return f"{count / 1e3:.0f} kB"
    if count < 1e9:
        return f"{count / 1e6:.0f} MB"
    return f"{count / 1e9:.2f} GB"


def value(item: Any) -> str:
    """Returns text as it is, and anything else as JSON."""
    if isinstance(item, str):
        return item
    return json.dumps(item, ensure_ascii=False)


def rounded_value(item: Any) -> str:
    """Formats a float as `number` does, and anything else as `value` does."""
    if isinstance(item, float):
        return number(item)
    return value(item)


def or_dash(as_text: Callable[[Any], str], item: Any) -> str:
    """Formats an item with this function, and a missing one as a dash."""
    if item is None:
        return "-"
    return as_text(item)


def settings(values: Mapping[str, Any]) -> str:
    """Formats settings as `key=value, key=value`."""
    return ", ".join(f"{key}={rounded_value(item)}" for key, item in values.items())


def metrics(lead: str, values: Mapping[str, float | None]) -> str:
    """Lists metrics after `lead`. On a terminal, a line that is too long breaks between them."""
    width = shutil.get_terminal_size((0, 0)).columns
    lines = [lead]
    for name, item in values.items():
        piece = f"  {name} {number(item)}"
        if width and len(lines[-1]) + len(piece) > width:
            lines.append("  ")
        lines[-1] += piece
    return printable("\n".join(lines))


def cell_text(cell: Any) -> str:
    """Returns what a table shows for a cell: nothing for None, and no control characters."""
    if cell is None:
        return ""
    return printable(str(cell))


def table(
    rows: Iterable[Sequence[Any]], headers: Sequence[str] = (), wrap_last: bool = False
) -> str:
    """Lays out a table that fits the terminal.

    `wrap_last` folds the last column. Otherwise a table that is too wide comes in blocks of
    columns, since folding would cut numbers apart.
    """
    cells = [list(map(cell_text, row)) for row in rows]
    headers = list(map(printable, headers))
    if not cells:
        return _tabulate(cells, headers)
    if wrap_last:
        return _with_last_column_folded(cells, headers)
    if os.isatty(1):
        return _in_blocks(cells, headers)
    return _tabulate(cells, headers)


def _tabulate(cells: Cells, headers: Sequence[str], **options: Any) -> str:
    from tabulate import tabulate

    if not headers:
        options.setdefault("tablefmt", "plain")
    return tabulate(cells, headers, disable_numparse=True, **options)


def _column_widths(cells: Cells, headers: Sequence[str]) -> list[int]:
    """Returns the width that tabulate gives each column, with the gap that follows it."""
    # A grid starts with +-----+---+, whose dashes cover a column and a space on either side.
    top_rule = _tabulate(cells, headers, tablefmt="grid").partition("\n")[0]
    return [len(dashes) for dashes in top_rule.strip("+").split("+")]


def _with_last_column_folded(cells: Cells, headers: Sequence[str]) -> str:
    """Lays out a table whose last column is folded, at spaces only so that a path stays whole."""
    *fixed_widths, _ = _column_widths(cells, headers)
    room = max(_NARROWEST_FOLDED_COLUMN, terminal_width() - sum(fixed_widths))
    limits: list[int | None] = [None for _ in fixed_widths]
    # Without the space, tabulate 0.10 folds "False" into "True", and fails on "1,000".
    padded = [[*row[:-1], f"{row[-1]} "] for row in cells]
    return _tabulate(
        padded,
        headers,
        maxcolwidths=[*limits, room],
        break_long_words=False,
        break_on_hyphens=False,
    )


def _in_blocks(cells: Cells, headers: Sequence[str]) -> str:
    tables = []
    for columns in _column_blocks(_column_widths(cells, headers), terminal_width()):
        block_cells = [[row[column] for column in columns] for row in cells]
        block_headers = [header for column, header in enumerate(headers) if column in columns]
        tables.append(_tabulate(block_cells, block_headers))
    return "\n\n".join(tables)


def _column_blocks(widths: Sequence[int], room: int) -> list[list[int]]:
    """Groups the columns' numbers into blocks that each fit, and that all start with column 0."""
    blocks = [[0]]
    for column in range(1, len(widths)):
        used = sum(widths[earlier] for earlier in blocks[-1])
        if len(blocks[-1]) > 1 and used + widths[column] - _COLUMN_GAP > room:
            blocks.append([0])
        blocks[-1].append(column)
    return blocks


class View(NamedTuple):
    """A table between two texts, for a terminal or a notebook."""

    above: str
    headers: Sequence[str]
    rows: Sequence[Sequence[Any]]
    below: str

    def as_text(self) -> str:
        parts = [wrapped(self.above)]
        if self.headers:
            parts.append(table(self.rows, self.headers))
        parts.append(wrapped(self.below, indent="  "))
        return "\n\n".join(part for part in parts if part)


def as_csv(rows: Iterable[Sequence[Any]], headers: Sequence[str]) -> str:
    """Formats a table as CSV that is safe to open in a spreadsheet, with no final line break."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    for row in (headers, *rows):
        writer.writerow([_csv_cell(cell) for cell in row])
    return buffer.getvalue().rstrip("\n")


def dicts_as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """Formats dicts as CSV, with a column for every key that any of them has."""
    headers = all_keys(rows)
    return as_csv([[row.get(key) for key in headers] for row in rows], headers)


def all_keys(mappings: Iterable[Mapping[str, Any]]) -> list[str]:
    """Lists every key of the mappings once, in the order of first appearance."""
    merged: dict[str, Any] = {}
    for mapping in mappings:
        merged.update(mapping)
    return list(merged)


def _csv_cell(cell: Any) -> Any:
    """Puts a quote before text that starts like a formula, which a spreadsheet would run."""
    if cell is None or type(cell) in (int, float):
        return cell
    text = printable(value(cell))
    if text.lstrip().startswith(("=", "+", "-", "@")) and not _SIGNED_NUMBER.fullmatch(text):
        return f"'{text}"
    return text
