"""Finds the rectangle of cells in a table's lines: delimiter, header and rows.

pandas can't do this part. It fills a short row up in silence, and keeps no line numbers.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.reading import Reading
from gpurun_builtin.tables.errors import MissingColumn, TableError, check_limit
from gpurun_builtin.tables.grid import frames, headers, mending
from gpurun_builtin.tables.grid.dialect import name_key
from gpurun_builtin.tables.grid.layout import Layout
from gpurun_builtin.tables.grid.text import MAX_CELLS, read_lines
from gpurun_builtin.tables.grid.usual_rows import cell_of
from gpurun_builtin.tables.numerals import is_numeral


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
    encoding: str | None = None
    """The one that was detected, unless it is UTF-8."""
    reading: Reading = field(default_factory=Reading)
    parts: headers.Parts = field(default_factory=dict)
    """Of the names from a header of several rows. A part stands for the one name that has it."""
    header_lines: Sequence[int] = ()
    lines_above: Sequence[int] = ()
    """Those right above the header that were skipped, but may belong to it."""

    def place(self, row: int, column: int) -> str:
        """Says where a cell is, for a message."""
        if not self.lines:
            return f"{self.origin}, column {self.names[column]!r}"
        return f"{self.origin}, line {self.lines[row]}, column {self.names[column]!r}"

    def texts(self, column: int) -> list[str]:
        return [cell_of(row, column).strip() for row in self.rows]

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
            return self.find(self._name_with_part(name, key), key)
        if len(found) > 1:
            raise self._shared_name(name, found)
        return found[0]

    def get(self, name: str) -> int | None:
        """Returns the column of this name, or None unless just one has it."""
        try:
            return self.find(name)
        except TableError:
            return None

    def _name_with_part(self, part: str, key: str | None) -> str:
        names = headers.by_part(self.parts).get(name_key(part), [])
        if not names:
            raise self._missing_column(part, key)
        if len(names) > 1:
            listed = wording.some([repr(name) for name in names], 4)
            raise TableError(f"in {self.origin}, {part!r} could be {listed}.", key=key)
        return names[0]

    def _shared_name(self, name: str, columns: list[int]) -> TableError:
        numbers = wording.some([column + 1 for column in columns])
        return TableError(
            f"{self.origin}: columns {numbers} are all called {name!r}. Rename them.",
            f"Or leave them out with dataset.ignore. {self._advice_on_lines_above}",
        )

    @property
    def _advice_on_lines_above(self) -> str:
        if not self.lines_above:
            return ""
        count = len(self.lines_above) + len(self.header_lines)
        return f"If the header begins at line {self.lines_above[0]}, set dataset.header = {count}. "

    def _missing_column(self, name: str, key: str | None) -> MissingColumn:
        hint = gpurun.suggest(name, filter(None, self.names))
        advice = self._advice_on_lines_above
        if len(self.names) == 1:
            hint = f"Its only column is {wording.quoted(self.names[0])}."
            advice = "Set dataset.delimiter. "
        elif sum(map(is_numeral, self.names)) * 2 >= len(self.names):
            advice = (
                'If no row names the columns, set dataset.header = false: they are "1", "2"... '
            )
        if self.encoding:
            hint += f" It is not UTF-8, and was read as {self.encoding}."
            advice += "If that garbles its names, set dataset.encoding."
        return MissingColumn(f"{self.origin} has no column {name!r}. {hint}", advice, key=key)


def read_grid(
    path: Path,
    expected: Collection[str],
    notes: list[str],
    *,
    reading: Reading,
    header: int | None = 1,
    parts: headers.Parts | None = None,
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

    - `header` is its number of rows. None takes the first row unless it is all numbers.
    - `parts` are the training table's, whose header this one may have in a single row.
    - `has_sheet_option` lets a note point to dataset.sheet.
    - `decimal` is the mark in a workbook's texts.
    - `categories`, by a column's `name_key`, are never taken for the labels of totals.
    - `keep_totals` also keeps footnotes.
    - `mend` changes the lines before they are cut into cells.
    - `csv_lines` are read in place of the file.
    """
    earlier_notes = len(notes)
    keys = _keys(expected, header)
    if csv_lines is None:
        csv_lines = frames.read_lines(
            path,
            sheet,
            keys,
            decimal or ".",
            notes,
            has_sheet_option=has_sheet_option,
            fills_merged=not reading.is_old,
        )
    detected = None
    if csv_lines is None:
        lines, detected = read_lines(path, encoding, reading.code_page)
        known_decimal = None
    else:
        lines = csv_lines
        delimiter = ","
        known_decimal = decimal or "."
    if detected:
        notes.append(f"{path.name} is not UTF-8: read as {detected} (dataset.encoding).")
    if mend:
        lines = mend(lines)

    table = Layout(path, lines, keys, delimiter, reading, notes)
    table.take_header(header, expected, parts)
    table.tidy_body(keep_empty_rows)
    if not keep_totals:
        table.drop_footnotes()
        table.drop_totals(categories or {}, coding)
    if not table.body:
        # Text in an unknown encoding may pass for one long line of UTF-16, as the notes then say.
        problem = f"{path} has no rows below its header, line {table.first_line}."
        raise TableError(problem, " ".join(notes[earlier_notes:]))
    width = len(table.names)
    check_limit(path, len(table.body) * width, MAX_CELLS, "cells")
    return Grid(
        origin=str(path),
        names=table.names,
        rows=mending.with_one_width(
            path, table.body, width, table.first_line, table.delimiter, notes
        ),
        lines=[line for line, _ in table.body],
        delimiter=table.delimiter,
        decimal=known_decimal,
        encoding=detected,
        reading=reading.after(detected),
        parts=table.parts,
        header_lines=table.header_lines,
        lines_above=table.lines_above,
    )


def _keys(expected: Collection[str], header: int | None) -> set[str]:
    """Returns the `name_key`s of the cells that mark a row of the header."""
    if not header:
        return set()
    if header > 1:
        expected = headers.possible_cells(expected)
    return set(map(name_key, expected))
