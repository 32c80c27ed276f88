"""Numbers and users' text, made fit for a terminal or a spreadsheet."""

import csv
import io
import json
import re
import shutil
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """A name in a stranger's run must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def wrapped(text: str, indent: str = "") -> str:
    """To the terminal's width, without breaking paths or indented lines."""
    width = max(40, shutil.get_terminal_size((100, 24)).columns)
    return "\n".join(
        line
        if line.startswith("  ")
        else textwrap.fill(
            line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )
        for line in printable(text).splitlines()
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


def metrics(values: Mapping[str, float | None]) -> str:
    return "  ".join(f"{name} {number(item)}" for name, item in values.items())


def table(
    rows: Iterable[Sequence[Any]], headers: Sequence[str] = (), wrap_last: bool = False
) -> str:
    """`wrap_last` folds the last column so that the table fits the terminal."""
    from tabulate import tabulate

    cells = [[printable("" if cell is None else str(cell)) for cell in row] for row in rows]
    headers = [printable(header) for header in headers]
    if wrap_last and cells:
        columns = list(
            zip(*cells, *([[f"{h}  " for h in headers]] if headers else []), strict=True)
        )
        taken = sum(max(map(len, column)) + 2 for column in columns[:-1])
        width = max(24, shutil.get_terminal_size((100, 24)).columns - taken)
        for row in cells:
            lines = (
                textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False)
                for line in row[-1].splitlines()
            )
            row[-1] = "\n".join(lines)
    return tabulate(cells, headers, "simple" if headers else "plain", disable_numparse=True)


def as_csv(rows: Iterable[Sequence[Any]], headers: Sequence[str]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(
        [_inert(cell) for cell in row] for row in (headers, *rows)
    )
    return buffer.getvalue().rstrip("\n")


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if cell is None or type(cell) in (int, float):
        return cell
    text = printable(value(cell))
    is_number = re.fullmatch(r"[-+]?\d+(\.\d+)?", text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) and not is_number else text
