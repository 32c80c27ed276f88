"""Mends a table's rows: parts those that stray quotes have merged, and gives all one width."""

import csv
from collections.abc import Sequence
from pathlib import Path

from gpurun_builtin.common import wording
from gpurun_builtin.tables.errors import TableError
from gpurun_builtin.tables.grid.dialect import Record, is_filled
from gpurun_builtin.tables.grid.text import SEPARATOR
from gpurun_builtin.tables.grid.usual_rows import Usual, cells_of


def part_merged(
    path: Path, body: list[Record], lines: Sequence[str], delimiter: str, notes: list[str]
) -> list[Record]:
    """Gives each line its own row where a quoted cell spans lines that are whole rows.

    Such quotes are text, as for inches. The lines of a true cell are no rows by themselves.
    """
    if not body:
        return body
    usual = Usual([row for _, row in body])
    parted: list[Record] = []
    stray_lines = []
    doubtful_lines = []
    ends = [line for line, _ in body[1:]] + [len(lines) + 1]
    for record, end in zip(body, ends, strict=True):
        start, _ = record
        if end - start == 1 or not _opens_quote(lines[start - 1], delimiter):
            parted.append(record)
            continue
        numbers = [number for number in range(start, end) if lines[number - 1].strip()]
        span = [lines[number - 1] for number in numbers]
        rows = [_cut_alone(line, delimiter) for line in span]
        full = [row for row in rows if row.count(SEPARATOR) + 1 == usual.width]
        if 2 * len(full) <= len(rows):
            parted.append(record)
        elif _are_rows(full, usual) and not _is_prose(span, delimiter):
            parted += zip(numbers, rows, strict=True)
            stray_lines.append(start)
        else:
            parted.append(record)
            doubtful_lines.append(start)
    if stray_lines:
        listed = wording.some(stray_lines, 5)
        notes.append(f"Read a stray quote as text: {path.name}, line {listed}.")
    if doubtful_lines:
        notes.append(
            f"A quoted cell joins several lines into one row: {path.name}, line "
            f"{wording.some(doubtful_lines, 5)}. If they are rows, remove the quotes."
        )
    return parted


def _opens_quote(line: str, delimiter: str) -> bool:
    """Whether the line ends within a quoted cell."""
    if '"' not in line:
        return False
    reader = csv.reader([line, ""], delimiter=delimiter, skipinitialspace=True)
    next(reader)
    return reader.line_num > 1


def _cut_alone(line: str, delimiter: str) -> str:
    """Cuts a line into cells, and takes a quote that it leaves open for text."""
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    if _opens_quote(line, delimiter):
        cells[-1:] = f'"{cells[-1]}'.split(delimiter)
    return SEPARATOR.join(cells)


def _are_rows(rows: Sequence[str], usual: Usual) -> bool:
    """Whether clearly more cells fit their columns than don't.

    The best row is left out, since the first or the last line of a true cell fits too.
    """
    leads = sorted(_lead_of_fitting_cells(cells_of(row), usual) for row in rows)
    return sum(leads[:-1]) >= 2


def _lead_of_fitting_cells(cells: Sequence[str], usual: Usual) -> int:
    lead = 0
    for column, cell in enumerate(cells):
        if not cell or '"' in cell:
            continue
        if usual.fits(column, cell):
            lead += 1
        elif not usual.takes_any_text(column):
            lead -= 1
    return lead


def _is_prose(span: Sequence[str], delimiter: str) -> bool:
    """Whether a space follows each delimiter, but for those of the row's own first cells."""
    first, *others = [line.count(delimiter) == line.count(f"{delimiter} ") for line in span]
    return all(others) and not first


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
