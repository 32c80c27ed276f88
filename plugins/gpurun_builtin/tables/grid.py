"""Finds the rectangle of cells in a table's lines: delimiter, header and rows.

pandas can't do this part. It fills a short row up in silence, and keeps no line numbers.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.tables import dialect, frames, totals
from gpurun_builtin.tables.dialect import Record, is_filled, name_key
from gpurun_builtin.tables.errors import MissingColumn, TableError, check_limit
from gpurun_builtin.tables.numerals import is_numeral
from gpurun_builtin.tables.text import DELIMITERS, MAX_CELLS, SEPARATOR, read_lines

MAX_COLUMNS = 100_000


@dataclass(frozen=True)
class Grid:
    """A table's cells as text, with the line that each row came from."""

    origin: str
    """What messages call the table."""
    names: Sequence[str]
    rows: Sequence[str]
    """Each has a cell for every name, joined by SEPARATOR."""
    lines: Sequence[int]
    """Empty for a row of values, which comes from no file."""
    delimiter: str = ","
    decimal: str | None = None
    """The mark, where the format leaves no doubt."""

    def place(self, row: int, column: int) -> str:
        """Says where a cell is, for a message."""
        if not self.lines:
            return f"{self.origin}, column {self.names[column]!r}"
        return f"{self.origin}, line {self.lines[row]}, column {self.names[column]!r}"

    def texts(self, column: int) -> list[str]:
        return [row.split(SEPARATOR, column + 1)[column].strip() for row in self.rows]

    @cached_property
    def _by_key(self) -> dict[str, list[int]]:
        columns = defaultdict(list)
        for column, name in enumerate(self.names):
            columns[name_key(name)].append(column)
        return columns

    def find(self, name: str, key: str | None = None) -> int:
        """Returns the column of this name, in any spelling. `key` is the option that names it."""
        alike = self._by_key.get(name_key(name), [])
        exact = [column for column in alike if self.names[column] == name]
        found = exact or alike
        if not found:
            raise self._missing_column(name, key)
        if len(found) > 1:
            numbers = wording.some([column + 1 for column in found])
            raise TableError(
                f"{self.origin}: columns {numbers} are all called {name!r}. Rename them.",
                "Or leave them out with dataset.ignore.",
            )
        return found[0]

    def _missing_column(self, name: str, key: str | None) -> MissingColumn:
        hint = gpurun.suggest(name, filter(None, self.names))
        advice = ""
        if len(self.names) == 1:
            hint = f"Its only column is {wording.quoted(self.names[0])}."
            advice = "Set dataset.delimiter."
        elif sum(map(is_numeral, self.names)) * 2 >= len(self.names):
            advice = 'If no row names the columns, set dataset.header = false: they are "1", "2"...'
        return MissingColumn(f"{self.origin} has no column {name!r}. {hint}", advice, key=key)


def read_grid(
    path: Path,
    expected: Collection[str],
    notes: list[str],
    *,
    header: bool | None = True,
    delimiter: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    has_sheet_option: bool = True,
    decimal: str | None = None,
    coding: int = 2,
    categories: Mapping[str, Collection[str]] | None = None,
    keep_empty_rows: bool = False,
    keep_totals: bool = False,
    mend: Callable[[list[str]], list[str]] | None = None,
    csv_lines: list[str] | None = None,
) -> Grid:
    """Reads a table of any format. Its header is the early row with the most `expected` names.

    - `header=None` takes the first row as the header unless it is all numbers.
    - `has_sheet_option` lets a note point to dataset.sheet.
    - `decimal` is the mark in a workbook's texts.
    - `categories`, by a column's `name_key`, are never taken for the labels of totals.
    - `mend` changes the lines before they are cut into cells.
    - `csv_lines` are read in place of the file.
    """
    earlier_notes = len(notes)
    keys = set()
    if header:
        keys = {name_key(name) for name in expected}

    if csv_lines is None:
        csv_lines = frames.read_lines(path, sheet, keys, decimal or ".", notes, has_sheet_option)
    if csv_lines is None:
        lines = read_lines(path, encoding, notes)
        known_decimal = None
    else:
        lines = csv_lines
        delimiter = ","
        known_decimal = decimal or "."
    if mend:
        lines = mend(lines)
    delimiter, first, rest = _cut_into_rows(path, lines, keys, delimiter, bool(header), notes)

    names, body = _names_and_body(first, rest, header)
    _drop_empty_end(body)
    if not keep_empty_rows:
        body = list(filter(is_filled, body))
    if not keep_totals:
        _drop_totals(path, body, names, categories or {}, coding, notes)
    first_line = first[0]
    if not body:
        # Text in an unknown encoding may pass for one long line of UTF-16, as the notes then say.
        problem = f"{path} has no rows below its header, line {first_line}."
        raise TableError(problem, " ".join(notes[earlier_notes:]))
    check_limit(path, len(body) * len(names), MAX_CELLS, "cells")
    return Grid(
        origin=str(path),
        names=names,
        rows=[_fit_width(path, record, len(names), first_line, delimiter) for record in body],
        lines=[line for line, _ in body],
        delimiter=delimiter,
        decimal=known_decimal,
    )


def _cut_into_rows(
    path: Path,
    lines: list[str],
    keys: set[str],
    delimiter: str | None,
    has_header: bool,
    notes: list[str],
) -> tuple[str, Record, Iterator[Record]]:
    """Returns the delimiter, the first row below any titles, and the other rows."""
    if dialect.are_aligned(path, lines, keys, delimiter):
        lines = dialect.with_single_spaces(lines)
        delimiter = " "
    header = dialect.find_header(path, lines, keys, delimiter or DELIMITERS)
    records = dialect.read_records(path, lines, header.delimiter)
    titles = 0
    for first in filter(is_filled, records):
        line, row = first
        # Without a header nothing marks a title, and a row is never dropped on a guess.
        if line >= header.line or not has_header:
            break
        titles += 1
    else:
        raise gpurun.InputError(f"{path} is empty.")
    if titles:
        notes.append(f"Skipped {wording.counted(titles, 'line')} above {path.name}'s header.")
    check_limit(path, row.count(SEPARATOR) + 1, MAX_COLUMNS, "columns")
    return header.delimiter, first, records


def _names_and_body(
    first: Record, rest: Iterator[Record], header: bool | None
) -> tuple[list[str], list[Record]]:
    """Returns the columns' names and the rows of data."""
    _, first_row = first
    cells = first_row.split(SEPARATOR)
    names = [" ".join(unicodedata.normalize("NFC", cell).split()) for cell in cells]
    if header is None:
        header = not all(map(is_numeral, names))
    if not header:
        numbers = [str(column + 1) for column in range(len(names))]
        return numbers, [first, *rest]
    # Files that were joined with cat repeat their header.
    body = [record for record in rest if record[1] != first_row]
    return _without_spare_names(names, body), body


def _without_spare_names(names: list[str], body: list[Record]) -> list[str]:
    """Drops unnamed last columns, unless every row has them and some row fills them."""
    named = max((place + 1 for place, name in enumerate(names) if name), default=1)
    if named == len(names):
        return names
    rows = [row for _, row in body if row.strip()]
    are_even = all(row.count(SEPARATOR) + 1 == len(names) for row in rows)
    if are_even and any(row.split(SEPARATOR, named)[named].strip() for row in rows):
        return names
    return names[:named]


def _drop_empty_end(body: list[Record]) -> None:
    while body and not is_filled(body[-1]):
        body.pop()


def _drop_totals(
    path: Path,
    body: list[Record],
    names: list[str],
    categories: Mapping[str, Collection[str]],
    coding: int,
    notes: list[str],
) -> None:
    by_column = [categories.get(name_key(name), ()) for name in names]
    places = totals.find([row for _, row in body], coding, by_column)
    if not places:
        return
    lines = [body[place][0] for place in places]
    notes.append(f"Skipped as totals or averages: {path.name}, line {wording.some(lines)}.")
    del body[places[0] :]
    _drop_empty_end(body)


def _fit_width(path: Path, record: Record, width: int, header_line: int, delimiter: str) -> str:
    """Gives a row `width` cells where only empty ones are added or lost, and else refuses it."""
    line, row = record
    count = row.count(SEPARATOR) + 1
    if count == width:
        return row
    if not is_filled(record):
        return SEPARATOR * (width - 1)
    *cells, rest = row.split(SEPARATOR, width)
    if count > width and not rest.strip():
        return SEPARATOR.join(cells)
    repair = "Complete it"
    if count > width:
        repair = f"Put quotes round a cell that holds {delimiter!r}"
    raise TableError(
        f"{path}, line {line} has {wording.counted(count, 'cell')}, but line {header_line} has "
        f"{width}. {repair} or remove the line.",
        "Or set dataset.delimiter.",
    )
