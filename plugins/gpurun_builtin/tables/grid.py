"""Finds the rectangle of cells in a table's lines: delimiter, header and rows.

pandas can't do this part. It fills a short row up in silence, and keeps no line numbers.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.tables import dialect, frames, totals
from gpurun_builtin.tables.dialect import Record, is_filled, name_key
from gpurun_builtin.tables.errors import TableError, check_limit
from gpurun_builtin.tables.numerals import is_numeral
from gpurun_builtin.tables.text import DELIMITERS, MAX_CELLS, SEPARATOR, read_lines

MAX_COLUMNS = 100_000


@dataclass(frozen=True)
class Grid:
    origin: str
    names: Sequence[str]
    rows: Sequence[str]
    """Each has a cell for every name, joined by SEPARATOR."""
    lines: Sequence[int]
    delimiter: str = ","
    decimal: str | None = None
    """The mark, where the format leaves no doubt."""

    def place(self, row: int, column: int) -> str:
        line = f", line {self.lines[row]}" if self.lines else ""
        return f"{self.origin}{line}, column {self.names[column]!r}"

    def texts(self, column: int) -> list[str]:
        return [row.split(SEPARATOR, column + 1)[column].strip() for row in self.rows]

    @cached_property
    def _by_key(self) -> dict[str, list[int]]:
        columns = defaultdict(list)
        for column, name in enumerate(self.names):
            columns[name_key(name)].append(column)
        return columns

    def find(self, name: str, wanted_by: str) -> int:
        alike = self._by_key.get(name_key(name), [])
        found = [column for column in alike if self.names[column] == name] or alike
        if len(found) == 1:
            return found[0]
        if found:
            raise TableError(
                f"{self.origin}: columns {wording.some([column + 1 for column in found])} are all "
                f"called {name!r}. Rename them.",
                "Or leave them out with dataset.ignore.",
            )
        hint, advice = gpurun.suggest(name, filter(None, self.names)), ""
        if len(self.names) == 1:
            hint = f"Its only column is {wording.quoted(self.names[0])}."
            advice = "Set dataset.delimiter."
        elif sum(map(is_numeral, self.names)) * 2 >= len(self.names):
            advice = 'If no row names the columns, set dataset.header = false: they are "1", "2"...'
        raise TableError(f"{wanted_by}: {self.origin} has no column {name!r}. {hint}", advice)


def read_grid(
    path: Path,
    expected: Collection[str],
    notes: list[str],
    *,
    header: bool | None = True,
    delimiter: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    coding: int = 2,
    categories: Mapping[str, Collection[str]] | None = None,
    keep_empty_rows: bool = False,
    keep_totals: bool = False,
    mend: Callable[[list[str]], list[str]] | None = None,
    typed: list[str] | None = None,
) -> Grid:
    """The header is the early row with the most `expected` names. With `header=None`, there is
    one unless the first row is all numbers. `decimal` is for the texts in a workbook, and
    `categories`, by a column's key, are no labels of totals. `typed` replaces the file."""
    earlier_notes = len(notes)
    keys = {name_key(name) for name in expected} if header else set()

    if typed is None:
        typed = frames.read_lines(path, sheet, keys, decimal or ".", notes)
    lines = read_lines(path, encoding, notes) if typed is None else typed
    lines = mend(lines) if mend else lines
    if typed is not None:
        delimiter = ","
    elif dialect.are_aligned(path, lines, keys, delimiter):
        lines, delimiter = dialect.squeezed(lines), " "
    delimiter, first_line, _ = dialect.find_start(path, lines, keys, delimiter or DELIMITERS)
    records = dialect.read_records(path, lines, delimiter)
    above = []
    for first in filter(is_filled, records):
        # Without a header nothing marks a title, and a row is never dropped on a guess.
        if first[0] >= first_line or not header:
            break
        above.append(first[0])
    else:
        raise gpurun.InputError(f"{path} is empty.")
    if above:
        notes.append(f"Skipped {wording.counted(len(above), 'line')} above {path.name}'s header.")
    check_limit(path, first[1].count(SEPARATOR) + 1, MAX_COLUMNS, "columns")

    names = [" ".join(unicodedata.normalize("NFC", n).split()) for n in first[1].split(SEPARATOR)]
    if header or (header is None and not all(map(is_numeral, names))):
        body = [record for record in records if record[1] != first[1]]  # Files joined with cat.
        names = _without_spare_names(names, body)
    else:
        names = [str(column + 1) for column in range(len(names))]
        body = [first, *records]
    while body and not is_filled(body[-1]):
        body.pop()
    if not keep_empty_rows:
        body = list(filter(is_filled, body))
    known = [(categories or {}).get(name_key(name), ()) for name in names]
    if not keep_totals and (places := totals.find([row for _, row in body], coding, known)):
        summaries, body = [body[place][0] for place in places], body[: places[0]]
        while body and not is_filled(body[-1]):
            body.pop()
        notes.append(f"Skipped as totals or averages: {path.name}, line {wording.some(summaries)}.")
    if not body:
        # Text in an unknown encoding may pass for one long line of UTF-16, as the notes then say.
        problem = f"{path} has no rows below its header, line {first[0]}."
        raise TableError(problem, " ".join(notes[earlier_notes:]))
    check_limit(path, len(body) * len(names), MAX_CELLS, "cells")
    rows = [_fit_width(path, record, len(names), first[0], delimiter) for record in body]
    decimal = None if typed is None else decimal or "."
    return Grid(str(path), names, rows, [line for line, _ in body], delimiter, decimal)


def _without_spare_names(names: list[str], body: list[Record]) -> list[str]:
    """Unnamed last columns are columns if every row has them, and some row fills them."""
    named = max((place + 1 for place, name in enumerate(names) if name), default=1)
    if named == len(names):
        return names
    rows = [row for _, row in body if row.strip()]
    are_even = all(row.count(SEPARATOR) + 1 == len(names) for row in rows)
    are_filled = are_even and any(row.split(SEPARATOR, named)[named].strip() for row in rows)
    return names if are_filled else names[:named]


def _fit_width(path: Path, record: Record, width: int, header_line: int, delimiter: str) -> str:
    line, row = record
    count = row.count(SEPARATOR) + 1
    if count == width:
        return row
    if not is_filled(record):
        return SEPARATOR * (width - 1)
    *cells, rest = row.split(SEPARATOR, width)
    if count > width and not rest.strip():
        return SEPARATOR.join(cells)
    repair = f"Put quotes round a cell that holds {delimiter!r}" if count > width else "Complete it"
    raise TableError(
        f"{path}, line {line} has {wording.counted(count, 'cell')}, but line {header_line} has "
        f"{width}. {repair} or remove the line.",
        "Or set dataset.delimiter.",
    )
