"""Cuts a table's lines into cells, and finds the delimiter and the header that do so best."""

import contextlib
import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import gpurun
from gpurun_builtin.tables.numerals import is_numeral
from gpurun_builtin.tables.text import DELIMITERS, SEPARATOR

_HEADER_WITHIN_ROWS = 50
_CELLS_LOOKED_AT = 100_000
_QUOTED = re.compile(r'"[^"]*"')
Record = tuple[int, str]
"""A row's first line number, and its cells joined by SEPARATOR."""


def name_key(name: str) -> str:
    """What "Body mass (g)" and "body_mass_g" have in common."""
    return re.sub(r"[\s_.()\[\]-]", "", unicodedata.normalize("NFKC", name).casefold()) or name


def read_records(path: Path, lines: list[str], delimiter: str) -> Iterator[Record]:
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


def is_filled(record: Record) -> bool:
    return bool(record[1].strip())  # SEPARATOR counts as white space.


def find_start(
    path: Path, lines: list[str], keys: set[str], delimiters: str
) -> tuple[str, int, int]:
    """The delimiter, the header's line, and how many of the `keys` that has."""
    best, best_score = (delimiters[0], 0), (0, False, 0.0, False, 0)
    for delimiter in delimiters:
        head: list[Record] = []
        with contextlib.suppress(gpurun.InputError):  # Quotes may pair up only for the right one.
            records = filter(is_filled, read_records(path, lines, delimiter))
            head.extend(itertools.islice(records, _HEADER_WITHIN_ROWS))
        widths = Counter(row.count(SEPARATOR) + 1 for _, row in head)
        for line, row in head:
            cells = [cell.strip() for cell in row.split(SEPARATOR, _CELLS_LOOKED_AT)]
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
    return *best, best_score[0]


def are_aligned(path: Path, lines: list[str], keys: set[str], delimiter: str | None) -> bool:
    """Whether runs of spaces part the cells, as in many old data sets."""
    if delimiter == " ":
        filled = [line for line in lines if line.strip()]
        by_runs, by_each = (
            max(Counter(len(line.split(each)) for line in filled).values(), default=0)
            for each in (None, " ")
        )
        return by_runs >= by_each
    head = list(itertools.islice(filter(str.strip, lines), _HEADER_WITHIN_ROWS))
    if delimiter or _names_in(path, head, keys, DELIMITERS):
        return False
    rows = [_QUOTED.sub("text", line).split() for line in head]
    width, count = max(Counter(map(len, rows)).items(), key=lambda each: each[1], default=(0, 0))
    if width < 2 or count < 0.7 * len(rows):
        return False
    if keys:
        return _names_in(path, squeezed(head), keys, " ")
    cells = [cell for row in rows for cell in row]
    is_parted = any(re.search(r"[;|]|\D,|,\D|,$|,.*,", cell) for cell in cells)
    return not is_parted and "\t" not in head[0] and any(map(is_numeral, cells))


def squeezed(lines: list[str]) -> list[str]:
    return [" ".join(line.split()) for line in lines]


def header_fit(path: Path, lines: list[str], keys: set[str]) -> tuple[int, bool]:
    """How many `keys` the header has; and whether it leads, as it does not in a list of names."""
    _, start, matches = find_start(path, lines, keys, ",")
    filled = [len([*filter(None, line.split(","))]) for line in lines[:start]]
    return matches, bool(filled) and max(filled[:-1], default=0) < filled[-1]


def _names_in(path: Path, lines: list[str], keys: set[str], delimiters: str) -> bool:
    return find_start(path, lines, keys, delimiters)[2] > 0
