"""Cuts a table's lines into cells, and finds the delimiter and the header that do so best."""

import contextlib
import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import gpurun
from gpurun_builtin.tables.grid.text import DELIMITERS, SEPARATOR
from gpurun_builtin.tables.numerals import is_numeral

HEADER_WITHIN_ROWS = 50
_CELLS_LOOKED_AT = 100_000
_QUOTED = re.compile(r'"[^"]*"')
# Any delimiter but a tab or a decimal comma.
_DELIMITER_IN_CELL = re.compile(r"[;|]|\D,|,\D|,$|,.*,")
Record = tuple[int, str]
"""A row's first line number, and its cells joined by SEPARATOR."""


class Header(NamedTuple):
    """Where a table starts."""

    delimiter: str
    line: int
    matches: int
    """How many of the expected names it has."""


class _Score(NamedTuple):
    """How well a row serves as the header. Earlier fields count first."""

    matches: int = 0
    has_cells: bool = False
    share_of_equal_rows: float = 0.0
    beats_comma: bool = False
    filled_cells: int = 0


def name_key(name: str) -> str:
    """Returns what "Body mass (g)" and "body_mass_g" have in common."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_.()\[\]-]", "", folded) or name


def read_records(path: Path, lines: list[str], delimiter: str) -> Iterator[Record]:
    """Yields the rows, without blank lines. Only lines with quotes pay for the csv module."""
    numbered = enumerate(lines, 1)
    for number, line in numbered:
        if '"' in line:
            try:
                row = _read_quoted_row(line, numbered, delimiter)
            except csv.Error as error:
                raise gpurun.InputError(
                    f"{path}, line {number}: {_quote_problem(error)}. "
                    'Inside a quoted cell, write a quote as "".'
                ) from error
        else:
            row = line.replace(delimiter, SEPARATOR)
        if (delimiter in line or line.strip()) and not line.startswith("```"):
            yield number, row


def _read_quoted_row(line: str, following: Iterator[tuple[int, str]], delimiter: str) -> str:
    """Reads one row, and takes as many `following` lines as its quoted cells span."""
    source = itertools.chain([line], (f" {more}" for _, more in following))
    # Strict parsing notices an open quote, but also refuses a space after a closed one.
    strict = line.count('"') % 2 == 1
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=strict)
    cells = next(reader)
    if not strict and reader.line_num > 1:
        raise csv.Error("a quoted cell runs past the end of the line")
    return SEPARATOR.join(cells)


def _quote_problem(error: csv.Error) -> str:
    if "field limit" in str(error):
        return (
            f"a quoted cell is over the limit of {csv.field_size_limit():,} characters, "
            "or its quote is never closed"
        )
    return f"a quote is never closed ({error})"


def is_filled(record: Record) -> bool:
    return bool(record[1].strip())  # SEPARATOR counts as white space.


def find_header(path: Path, lines: list[str], keys: set[str], delimiters: str) -> Header:
    """Finds the early row, and the delimiter, that give the most of the expected names.

    `keys` are those names, as `name_key` gives them. With none, the header is the first row.
    """
    best = Header(delimiters[0], line=0, matches=0)
    best_score = _Score()
    for delimiter in delimiters:
        head = _first_records(path, lines, delimiter)
        widths = Counter(row.count(SEPARATOR) + 1 for _, row in head)
        for line, row in head:
            score = _score(row, keys, delimiter, widths)
            if score > best_score:
                best = Header(delimiter, line=line, matches=score.matches)
                best_score = score
            if not keys:
                break
    return best


def _first_records(path: Path, lines: list[str], delimiter: str) -> list[Record]:
    head: list[Record] = []
    # Quotes may pair up only for the right delimiter.
    with contextlib.suppress(gpurun.InputError):
        records = filter(is_filled, read_records(path, lines, delimiter))
        head.extend(itertools.islice(records, HEADER_WITHIN_ROWS))
    return head


def _score(row: str, keys: set[str], delimiter: str, widths: Counter[int]) -> _Score:
    """Rates a row as the header, when it is cut at this delimiter.

    `widths` counts the early rows by their number of cells.
    """
    cells = [cell.strip() for cell in row.split(SEPARATOR, _CELLS_LOOKED_AT)]
    # One empty name is allowed for, as an index column has none.
    filled = min(sum(map(bool, cells)), len(cells) - 1)
    matches = 0
    if keys:
        matches = len(keys.intersection(map(name_key, cells)))
    # With no name to go by, the right delimiter is the one that cuts all rows alike.
    share_of_equal_rows = 0.0
    if not matches:
        share_of_equal_rows = widths[len(cells)] / widths.total()
    return _Score(
        matches=matches,
        has_cells=filled > 0,
        share_of_equal_rows=share_of_equal_rows,
        # Decimal commas can cut all rows alike too.
        beats_comma=not keys and filled > 0 and delimiter in ";\t",
        filled_cells=filled,
    )


def are_aligned(path: Path, lines: list[str], keys: set[str], delimiter: str | None) -> bool:
    """Whether runs of spaces part the cells, as in many old data sets."""
    if delimiter == " ":
        filled = [line for line in lines if line.strip()]
        _, equal_by_runs = _commonest_width(line.split() for line in filled)
        _, equal_by_single_spaces = _commonest_width(line.split(" ") for line in filled)
        return equal_by_runs >= equal_by_single_spaces
    if delimiter:
        return False
    head = list(itertools.islice(filter(str.strip, lines), HEADER_WITHIN_ROWS))
    if find_header(path, head, keys, DELIMITERS).matches:
        return False
    rows = [_QUOTED.sub("text", line).split() for line in head]
    width, count = _commonest_width(rows)
    if width < 2 or count < 0.7 * len(rows):
        return False
    if keys:
        return find_header(path, with_single_spaces(head), keys, " ").matches > 0
    cells = list(itertools.chain.from_iterable(rows))
    if "\t" in head[0] or any(map(_DELIMITER_IN_CELL.search, cells)):
        return False
    return any(map(is_numeral, cells))


def _commonest_width(rows: Iterable[list[str]]) -> tuple[int, int]:
    """Returns the commonest number of cells, and how many rows have it."""
    widths = Counter(map(len, rows))
    if not widths:
        return 0, 0
    return widths.most_common(1)[0]


def with_single_spaces(lines: list[str]) -> list[str]:
    return [" ".join(line.split()) for line in lines]


def without_padding(lines: list[str], header: Header) -> list[str]:
    """Strips the commas that end each line of a file of semicolons, or the other way round.

    A spreadsheet that has opened the file under the wrong delimiter adds them as it saves.
    """
    padding = lines[header.line - 1][-1:]
    if {padding, header.delimiter} != {",", ";"}:
        return lines
    return [line.rstrip(padding) for line in lines]


def header_fit(path: Path, lines: list[str], keys: set[str]) -> tuple[int, bool]:
    """Scores a sheet: how many `keys` its header has, and whether no row above is as wide.

    The second tells a table from a sheet that only lists the columns' names.
    """
    header = find_header(path, lines, keys, ",")
    widths = [sum(map(bool, line.split(","))) for line in lines[: header.line]]
    if not widths:
        return header.matches, False
    return header.matches, max(widths[:-1], default=0) < widths[-1]
