"""Mends a table's rows: parts those that stray quotes have merged, and gives all one width."""

import csv
from collections.abc import Sequence
from pathlib import Path

from gpurun_builtin.common import wording
from gpurun_builtin.tables.dialect import Record, is_filled
from gpurun_builtin.tables.errors import TableError
from gpurun_builtin.tables.text import SEPARATOR
from gpurun_builtin.tables.usual import Usual, cells_of


def part_merged(
    path: Path, body: list[Record], lines: Sequence[str], delimiter: str, notes: list[str]
) -> list[Record]:
    """Gives each line its own row where a quoted cell spans lines that are whole rows.

    Such quotes are text, as for inches. The lines of a true cell are no rows by themselves.
    """
    usual = None
    parted = []
    starts = []
    ends = [line for line, _ in body[1:]] + [len(lines) + 1]
    for record, end in zip(body, ends, strict=False):
        start, _ = record
        if end - start > 1 and _opens_quote(lines[start - 1], delimiter):
            usual = usual or Usual([row for _, row in body])
            numbers = [number for number in range(start, end) if lines[number - 1].strip()]
            own = [(number, _cut_alone(lines[number - 1], delimiter)) for number in numbers]
            whole_rows = sum(_is_whole(row, usual) for _, row in own)
            if 2 * whole_rows > len(own):
                parted += own
                starts.append(start)
                continue
        parted.append(record)
    if starts:
        notes.append(f"Read a stray quote as text: {path.name}, line {wording.some(starts, 5)}.")
    return parted


def _opens_quote(line: str, delimiter: str) -> bool:
    """Whether the line ends within a quoted cell."""
    reader = csv.reader([line, ""], delimiter=delimiter, skipinitialspace=True)
    next(reader)
    return reader.line_num > 1


def _cut_alone(line: str, delimiter: str) -> str:
    """Cuts a line into cells, and takes a quote that it leaves open for text."""
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    if _opens_quote(line, delimiter):
        cells[-1:] = f'"{cells[-1]}'.split(delimiter)
    return SEPARATOR.join(cells)


def _is_whole(row: str, usual: Usual) -> bool:
    cells = cells_of(row)
    return len(cells) == usual.width and usual.has_data(cells)


def with_one_width(
    path: Path, body: list[Record], width: int, header_line: int, delimiter: str, notes: list[str]
) -> list[str]:
    """Gives each row `width` cells where only empty ones are added or lost, or else refuses it."""
    counts = [row.count(SEPARATOR) + 1 for _, row in body]
    rows = []
    short_lines = []
    for place, record in enumerate(body):
        line, row = record
        count = counts[place]
        if count == width:
            rows.append(row)
        elif not is_filled(record):
            rows.append(SEPARATOR * (width - 1))
        elif count > width and not row.split(SEPARATOR, width)[width].strip():
            rows.append(row.rsplit(SEPARATOR, count - width)[0])
        # Between runs of spaces, any of the cells may be the empty one.
        elif delimiter != " " and _is_in_short_run(counts, place, width):
            rows.append(row + SEPARATOR * (width - count))
            short_lines.append(line)
        else:
            raise _wrong_width(f"{path}, line {line}", count, header_line, width, delimiter)
    if short_lines:
        notes.append(
            f"Took the last cells for empty in {wording.counted(len(short_lines), 'short row')}: "
            f"{path.name}, line {wording.some(short_lines, 3)}."
        )
    return rows


def _is_in_short_run(counts: Sequence[int], place: int, width: int) -> bool:
    """Whether a row and its neighbours lack the same number of cells, as Excel saves them."""
    count = counts[place]
    if not 1 < count < width:
        return False
    # A line break in a cell without quotes leaves two short lines, which add up to a row.
    fewest = 3 if 2 * count == width + 1 else 2
    for start in range(max(0, place - fewest + 1), place + 1):
        if counts[start : start + fewest] == [count] * fewest:
            return True
    return False


def _wrong_width(
    place: str, count: int, header_line: int, width: int, delimiter: str
) -> TableError:
    repair = "Complete it"
    if count > width:
        repair = f"Put quotes round a cell that holds {delimiter!r}"
    return TableError(
        f"{place} has {wording.counted(count, 'cell')}, but line {header_line} has {width}. "
        f"{repair} or remove the line.",
        "Or set dataset.delimiter.",
    )
