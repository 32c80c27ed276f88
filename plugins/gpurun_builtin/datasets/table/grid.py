"""Finds the rectangle of cells in a table's lines: delimiter, header and rows.

pandas can't do this part. It fills a short row up in silence, and keeps no line numbers.
"""

import contextlib
import csv
import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import gpurun
from gpurun_builtin.datasets import wording
from gpurun_builtin.datasets.table.errors import TableError
from gpurun_builtin.datasets.table.text import DELIMITERS, MAX_CELLS, SEPARATOR, read_lines

MAX_COLUMNS = 100_000
_HEADER_WITHIN_ROWS = 50
_SUMMARY = re.compile(
    r"(grand |sub)?totals?|sum|average|avg|mean|median|count|std|stdev|standard deviation|min|max"
    r"|minimum|maximum|(gesamt|zwischen)?summe|(ins)?gesamt|(gesamt)?ergebnis|mittelwert"
    r"|durchschnitt|anzahl|standardabweichung|somme|moyenne|suma|promedio|totale|totaal|gemiddelde"
)
_Record = tuple[int, str]
"""A row's first line number, and its cells joined by SEPARATOR."""


@dataclass(frozen=True)
class Grid:
    origin: str
    names: Sequence[str]
    rows: Sequence[str]
    """Each has a cell for every name, joined by SEPARATOR."""
    lines: Sequence[int]
    delimiter: str = ","

    def place(self, row: int, column: int) -> str:
        line = f", line {self.lines[row]}" if self.lines else ""
        return f"{self.origin}{line}, column {self.names[column]!r}"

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


def name_key(name: str) -> str:
    """What "Body mass (g)" and "body_mass_g" have in common."""
    return re.sub(r"[\s_.()\[\]-]", "", unicodedata.normalize("NFKC", name).casefold()) or name


def is_numeral(cell: str) -> bool:
    return re.fullmatch(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*", cell) is not None


def read_grid(
    path: Path,
    expected: Collection[str],
    notes: list[str],
    *,
    header: bool | None = True,
    delimiter: str | None = None,
    encoding: str | None = None,
    keep_empty_rows: bool = False,
    keep_totals: bool = False,
    mend: Callable[[list[str]], list[str]] | None = None,
) -> Grid:
    """The header is the early row with the most `expected` names. With `header=None`, there is
    one unless the first row is all numbers."""
    earlier_notes = len(notes)
    lines = read_lines(path, encoding, notes)
    lines = mend(lines) if mend else lines
    keys = {name_key(name) for name in expected} if header else set()
    delimiter, first_line = _find_start(path, lines, keys, delimiter or DELIMITERS)
    records = _records(path, lines, delimiter)
    above = []
    for first in filter(_is_filled, records):
        # Without a header nothing marks a title, and a row is never dropped on a guess.
        if first[0] >= first_line or not header:
            break
        above.append(first[0])
    else:
        raise gpurun.InputError(f"{path} is empty.")
    if above:
        notes.append(f"Skipped {wording.counted(len(above), 'line')} above {path.name}'s header.")
    if first[1].count(SEPARATOR) >= MAX_COLUMNS:
        raise gpurun.InputError(f"{path} is over the limit of {MAX_COLUMNS:,} columns.")

    names = [" ".join(unicodedata.normalize("NFC", n).split()) for n in first[1].split(SEPARATOR)]
    if header or (header is None and not all(map(is_numeral, names))):
        while len(names) > 1 and not names[-1]:
            names.pop()
        body = [record for record in records if record[1] != first[1]]  # Files joined with cat.
    else:
        names = [str(column + 1) for column in range(len(names))]
        body = [first, *records]
    while body and not _is_filled(body[-1]):
        body.pop()
    if not keep_empty_rows:
        body = list(filter(_is_filled, body))
    if not keep_totals and (summaries := _pop_summaries(body)):
        notes.append(f"Skipped as totals or averages: {path.name}, line {wording.some(summaries)}.")
    if not body:
        # Text in an unknown encoding may pass for one long line of UTF-16, as the notes then say.
        problem = f"{path} has no rows below its header, line {first[0]}."
        raise TableError(problem, " ".join(notes[earlier_notes:]))
    if len(body) * len(names) > MAX_CELLS:
        raise gpurun.InputError(f"{path} is over the limit of {MAX_CELLS:,} cells.")
    rows = [_fit_width(path, record, len(names), first[0], delimiter) for record in body]
    return Grid(str(path), names, rows, [line for line, _ in body], delimiter)


def _records(path: Path, lines: list[str], delimiter: str) -> Iterator[_Record]:
    """The rows, without blank lines. Only lines with quotes pay for the csv module."""
    numbered = enumerate(lines, 1)
    for number, line in numbered:
        if '"' in line:
            source = itertools.chain([line], (f" {more}" for _, more in numbered))
            # Strict parsing notices an open quote, but also refuses a space after a closed one.
            strict = line.count('"') % 2 == 1
            try:
                reader = csv.reader(
                    source, delimiter=delimiter, skipinitialspace=True, strict=strict
                )
                row = SEPARATOR.join(next(reader))
                if not strict and reader.line_num > 1:
                    raise csv.Error("a quoted cell runs past the end of the line")
            except csv.Error as error:
                cause = (
                    f"a quoted cell is over the limit of {csv.field_size_limit():,} characters, "
                    "or its quote is never closed"
                    if "field limit" in str(error)
                    else f"a quote is never closed ({error})"
                )
                raise gpurun.InputError(
                    f'{path}, line {number}: {cause}. Inside a quoted cell, write a quote as "".'
                ) from error
        else:
            row = line.replace(delimiter, SEPARATOR)
        if (delimiter in line or line.strip()) and not line.startswith("```"):
            yield number, row


def _is_filled(record: _Record) -> bool:
    return bool(record[1].strip())  # SEPARATOR counts as white space.


def _find_start(path: Path, lines: list[str], keys: set[str], delimiters: str) -> tuple[str, int]:
    """The delimiter, and the header's line."""
    best, best_score = (delimiters[0], 0), (0, False, 0.0, False, 0)
    for delimiter in delimiters:
        head: list[_Record] = []
        with contextlib.suppress(gpurun.InputError):  # Quotes may pair up only for the right one.
            records = filter(_is_filled, _records(path, lines, delimiter))
            head.extend(itertools.islice(records, _HEADER_WITHIN_ROWS))
        widths = Counter(row.count(SEPARATOR) + 1 for _, row in head)
        for line, row in head:
            cells = [cell.strip() for cell in row.split(SEPARATOR, MAX_COLUMNS)]
            # One empty name is allowed for, as an index column has none.
            filled = min(sum(map(bool, cells)), len(cells) - 1)
            matches = len(keys.intersection(map(name_key, cells))) if keys else 0
            # With no name to go by, the right delimiter is the one that cuts all rows alike.
            agreement = 0.0 if matches else widths[len(cells)] / len(head)
            # Decimal commas can cut all rows alike too.
            beats_comma = not keys and filled > 0 and delimiter in ";\t"
            score = (matches, filled > 0, agreement, beats_comma, filled)
            if score > best_score:
                best, best_score = (delimiter, line), score
            if not keys:
                break
    return best


def _pop_summaries(body: list[_Record]) -> list[int]:
    """Removes the closing rows that sum up the others, and gives their lines."""
    found: list[tuple[int, str]] = []
    for place in reversed(range(len(body))):
        if not _is_filled(body[place]):
            continue
        column, cell = next(
            (i, c) for i, c in enumerate(body[place][1].split(SEPARATOR)) if c.strip()
        )
        word = cell.strip().rstrip(".:").casefold()
        if not _SUMMARY.fullmatch(word) or any(
            row.split(SEPARATOR, column + 1)[column : column + 1] == [cell]
            for _, row in body[:place]
        ):
            break
        found.append((place, word))
    if found and found[-1][1] == "max" and all(word != "min" for _, word in found):
        found.pop()  # Max is also a name.
    lines = [body[place][0] for place, _ in reversed(found)]
    while found and body and (len(body) > found[-1][0] or not _is_filled(body[-1])):
        body.pop()
    return lines


def _fit_width(path: Path, record: _Record, width: int, header_line: int, delimiter: str) -> str:
    line, row = record
    count = row.count(SEPARATOR) + 1
    if count == width:
        return row
    if not _is_filled(record):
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
