"""Numbers and users' text, made fit for a terminal or a spreadsheet."""

import csv
import io
import json
import math
import os
import re
import shutil
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """A name in a stranger's run must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def terminal_width() -> int:
    return max(40, shutil.get_terminal_size((100, 0)).columns)


def _fold(line: str, width: int, indent: str = "") -> str:
    """Breaks at spaces only, so that a path stays whole. tabulate 0.9 would cut it."""
    return textwrap.fill(
        line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def wrapped(text: str, indent: str = "") -> str:
    """Folds the text to the terminal's width, except for its indented lines."""
    lines = printable(text).splitlines()
    return "\n".join(
        line if line.startswith("  ") else _fold(line, terminal_width(), indent) for line in lines
    )


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 10_000 <= abs(value) < 1e12 else f"{value:.4g}"


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} us" if seconds else "0 s"
    if seconds < 0.9995:
        return f"{seconds * 1e3:.3g} ms"
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.3g} min" if seconds < 7200 else f"{seconds / 3600:.3g} h"


def size(count: float) -> str:
    if count < 1e6:
        return f"{count / 1e3:.0f} kB"
    return f"{count / 1e6:.0f} MB" if count < 1e9 else f"{count / 1e9:.2f} GB"


def value(item: Any) -> str:
    return item if isinstance(item, str) else json.dumps(item, ensure_ascii=False)


def settings(values: Mapping[str, Any]) -> str:
    shown = {k: number(v) if isinstance(v, float) else value(v) for k, v in values.items()}
    return ", ".join(f"{key}={item}" for key, item in shown.items())


def metrics(lead: str, values: Mapping[str, float | None]) -> str:
    """On a terminal, breaks between metrics where one line is too short."""
    lines, width = [lead], shutil.get_terminal_size((0, 0)).columns
    for name, item in values.items():
        piece = f"  {name} {number(item)}"
        if width and len(lines[-1]) + len(piece) > width:
            lines.append("  ")
        lines[-1] += piece
    return printable("\n".join(lines))


def table(
    rows: Iterable[Sequence[Any]], headers: Sequence[str] = (), wrap_last: bool = False
) -> str:
    """To fit a terminal, `wrap_last` folds the last column; or the columns come in blocks."""
    from tabulate import tabulate

    cells = [[printable("" if cell is None else str(cell)) for cell in row] for row in rows]
    headers = [printable(header) for header in headers]
    titles = [[f"{header}  " for header in headers]] if headers else []
    widths = [max(map(len, column)) + 2 for column in zip(*titles, *cells, strict=True)]
    if wrap_last:
        left = max(24, terminal_width() - sum(widths[:-1]))
        for row in cells:
            row[-1] = "\n".join(_fold(line, left) for line in row[-1].splitlines())
    room = terminal_width() if os.isatty(1) and not wrap_last else math.inf
    return "\n\n".join(
        tabulate(
            [[row[column] for column in block] for row in cells],
            [headers[column] for column in block] if headers else (),
            "simple" if headers else "plain",
            disable_numparse=True,
        )
        for block in _column_blocks(widths, room)
    )


class View(NamedTuple):
    """A table between two texts, for a terminal or a notebook."""

    above: str
    headers: Sequence[str]
    rows: Sequence[Sequence[Any]]
    below: str

    def as_text(self) -> str:
        middle = table(self.rows, self.headers) if self.headers else ""
        return "\n\n".join(filter(None, (wrapped(self.above), middle, wrapped(self.below, "  "))))


def _column_blocks(widths: Sequence[int], room: float) -> list[list[int]]:
    """Groups of columns that each fit, all led by the first. tabulate would cut numbers apart."""
    blocks = [[0]] if widths else []
    for column in range(1, len(widths)):
        needed = sum(widths[other] for other in blocks[-1]) + widths[column] - 2
        if len(blocks[-1]) > 1 and needed > room:
            blocks.append([0])
        blocks[-1].append(column)
    return blocks


def as_csv(rows: Iterable[Sequence[Any]], headers: Sequence[str]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(
        [_inert(cell) for cell in row] for row in (headers, *rows)
    )
    return buffer.getvalue().rstrip("\n")


def dicts_as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    headers = list(dict.fromkeys(key for row in rows for key in row))
    return as_csv([[row.get(key) for key in headers] for row in rows], headers)


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if cell is None or type(cell) in (int, float):
        return cell
    text = printable(value(cell))
    is_number = re.fullmatch(r"[-+](\d+([.,]\d+)?([eE][-+]?\d+)?)?", text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) and not is_number else text
