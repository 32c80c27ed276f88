"""Parts a table's lines into titles, the header, the rows of data, totals and footnotes."""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice, takewhile
from pathlib import Path

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.reading import Reading
from gpurun_builtin.tables.errors import check_limit
from gpurun_builtin.tables.grid import dialect, footnotes, headers, mending, totals
from gpurun_builtin.tables.grid.dialect import Record, is_filled, name_key
from gpurun_builtin.tables.grid.text import DELIMITERS, SEPARATOR
from gpurun_builtin.tables.numerals import is_numeral

MAX_COLUMNS = 100_000


class Layout:
    """Cuts lines into rows. Each method then takes from `body` some rows that are no data."""

    def __init__(
        self,
        path: Path,
        lines: list[str],
        keys: set[str],
        delimiter: str | None,
        reading: Reading,
        notes: list[str],
    ) -> None:
        if dialect.are_aligned(path, lines, keys, delimiter):
            lines = dialect.with_single_spaces(lines)
            delimiter = " "
        likely = dialect.find_header(path, lines, keys, delimiter or DELIMITERS)
        if not reading.is_old:
            lines = dialect.without_padding(lines, likely)
        self._path = path
        self._lines = lines
        self._likely_header_line = likely.line
        self._reading = reading
        self._notes = notes
        self._header_rows: list[str] = []
        self.delimiter = likely.delimiter
        self.body = list(dialect.read_records(path, lines, likely.delimiter))
        self.names: list[str] = []
        self.parts: headers.Parts = {}
        self.first_line = 0
        self.header_lines: list[int] = []
        self.lines_above: list[int] = []

    def take_header(
        self, count: int | None, expected: Collection[str], training_parts: headers.Parts | None
    ) -> None:
        """Names the columns after a header of `count` rows, and skips any titles above it."""
        filled = list(islice(filter(is_filled, self.body), dialect.HEADER_WITHIN_ROWS))
        if not filled:
            raise gpurun.InputError(f"{self._path} is empty.")
        _, first_row = filled[0]
        if count is None:
            count = int(not all(map(is_numeral, headers.names_in(first_row))))
        if not count:
            # Without a header nothing marks a title, and a row is never dropped on a guess.
            self._begin_at(filled[0])
            self.names = [str(column + 1) for column in range(first_row.count(SEPARATOR) + 1)]
            return

        if count > 1:
            start = headers.find_start([row for _, row in filled], count, expected)
            header = filled[start : start + count]
            self.names, self.parts = headers.join([row for _, row in header])
            if training_parts is not None and not _shares_a_name(self.parts, training_parts):
                count = 1
        if count == 1:
            start = sum(line < self._likely_header_line for line, _ in filled)
            header = filled[start : start + 1]
            known = training_parts or {}
            self.names = headers.completed(headers.names_in(header[0][1]), known)
            self.parts = {name: known[name] for name in self.names if name in known}
        self._begin_at(header[0])
        self._skip_titles(filled[:start])
        self.header_lines = [line for line, _ in header]
        self.body = [record for record in self.body if record[0] > self.header_lines[-1]]
        self._header_rows = [row for _, row in header]

    def _begin_at(self, record: Record) -> None:
        self.first_line, row = record
        check_limit(self._path, row.count(SEPARATOR) + 1, MAX_COLUMNS, "columns")
        del self.body[: self.body.index(record)]

    def _skip_titles(self, titles: Sequence[Record]) -> None:
        if titles:
            count = wording.counted(len(titles), "line")
            self._notes.append(f"Skipped {count} above {self._path.name}'s header.")
        wide = takewhile(lambda record: not headers.is_title(record[1]), reversed(titles))
        self.lines_above = sorted(line for line, _ in wide)

    def tidy_body(self, keep_empty_rows: bool) -> None:
        """Parts merged rows, and drops a repeated header, spare names and empty rows."""
        if not self._reading.is_old_resume:
            self.body = mending.part_merged(
                self._path, self.body, self._lines, self.delimiter, self._notes
            )
        # Files that were joined with cat repeat their header.
        self.body = [record for record in self.body if record[1] not in self._header_rows]
        self.names = _without_spare_names(self.names, self.body)
        if not keep_empty_rows:
            self.body = list(filter(is_filled, self.body))
        self._drop_empty_end()

    def drop_footnotes(self) -> None:
        filled = list(filter(is_filled, self.body))
        if self._reading.is_old or not filled:
            return

        def follows_gap(place: int) -> bool:
            line, _ = filled[place]
            return not self._lines[line - 2].replace(self.delimiter, "").strip()

        start = footnotes.find_start([row for _, row in filled], follows_gap)
        self._drop(filled[start:], "footnotes")

    def drop_totals(self, categories: Mapping[str, Collection[str]], coding: int) -> None:
        by_column = [categories.get(name_key(name), ()) for name in self.names]
        filled = list(filter(is_filled, self.body))
        places = totals.by_labels([row for _, row in filled], coding, by_column)
        if not self._reading.is_old:
            others = filled[: len(filled) - len(places)]
            places = totals.by_arithmetic([row for _, row in others]) + places
        self._drop([filled[place] for place in places], "totals or averages")

    def _drop(self, records: Sequence[Record], kind: str) -> None:
        if not records:
            return
        lines = [line for line, _ in records]
        self._notes.append(f"Skipped as {kind}: {self._path.name}, line {wording.some(lines)}.")
        dropped = set(lines)
        self.body = [record for record in self.body if record[0] not in dropped]
        self._drop_empty_end()

    def _drop_empty_end(self) -> None:
        while self.body and not is_filled(self.body[-1]):
            self.body.pop()


def _shares_a_name(names: Collection[str], others: Collection[str]) -> bool:
    return not set(map(name_key, names)).isdisjoint(map(name_key, others))


def _without_spare_names(names: list[str], body: list[Record]) -> list[str]:
    """Drops unnamed last columns, unless every row has them and some row fills them."""
    named = max((place + 1 for place, name in enumerate(names) if name), default=1)
    if named == len(names):
        return names
    filled = [row for _, row in body if row.strip()]
    are_even = all(row.count(SEPARATOR) + 1 == len(names) for row in filled)
    if are_even and any(row.split(SEPARATOR, named)[named].strip() for row in filled):
        return names
    return names[:named]
