"""Reads the cells of a workbook's sheets, as text."""

import datetime
import re
import zipfile
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

from python_calamine import CalamineWorkbook, SheetTypeEnum

from gpurun_builtin.tables.errors import check_limit
from gpurun_builtin.tables.grid import text

MAX_SHEET_CELLS = 50_000_000
_FILLED_CELL = re.compile(rb'c r="([A-Z]{1,3})(\d{1,9})"[^>]*(?<!/)>\s*<(?!/)')
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class _Merge(NamedTuple):
    """The first column of some merged cells, counted from 0."""

    column: int
    first_row: int
    last_row: int


def open_book(path: Path) -> CalamineWorkbook:
    if zipfile.is_zipfile(path):
        _check_sheet_sizes(path)
    # From the open file, its content decides the format, and not its name.
    with path.open("rb") as file:
        return CalamineWorkbook.from_filelike(file)


def sheet_names(book: CalamineWorkbook) -> list[str]:
    return [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]


def read_sheet(
    path: Path, book: CalamineWorkbook, name: str, decimal: str, *, fills_merged: bool
) -> list[list[str]]:
    """Returns a sheet's rows. With `fills_merged`, merged cells have their value in each row."""
    is_ods = _is_ods(path)
    sheet = book.get_sheet_by_name(name, load_merged_cells=not is_ods)
    rows = []
    for values in sheet.to_python(skip_empty_area=False):
        rows.append([as_text(_without_point(value), decimal) for value in values])
    if not fills_merged:
        return rows

    if is_ods:
        merges = list(_ods_merges(path, name))
    else:
        ranges = sheet.merged_cell_ranges
        merges = [_Merge(column, first, last) for (first, column), (last, _) in ranges]
    for column, first_row, last_row in merges:
        # A row without a cell of its own only makes the one above it higher.
        for row in filter(any, rows[first_row + 1 : last_row + 1]):
            row[column : column + 1] = rows[first_row][column : column + 1]
    return rows


def _without_point(value: Any) -> Any:
    """Makes a whole number an int, since a workbook keeps every number as a float."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def as_text(cell: Any, decimal: str) -> str:
    if isinstance(cell, float | Decimal):
        return str(cell).replace(".", decimal)
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return cell.date().isoformat()
    return str(cell)


def _is_ods(path: Path) -> bool:
    return zipfile.is_zipfile(path) and zipfile.Path(path, "content.xml").exists()


def _ods_merges(path: Path, name: str) -> Iterator[_Merge]:
    """Finds the merged cells of an OpenDocument sheet, which calamine does not."""
    with zipfile.ZipFile(path) as archive, archive.open("content.xml") as content:
        sheet = None
        row = 0
        for event, element in ElementTree.iterparse(content, events=("start", "end")):
            if event == "start" and element.tag == f"{_ODS}table":
                sheet = element.get(f"{_ODS}name")
            if event != "end" or element.tag != f"{_ODS}table-row":
                continue
            if sheet == name:
                yield from _ods_merges_in_row(element, row)
                row += int(element.get(f"{_ODS}number-rows-repeated", 1))
            element.clear()


def _ods_merges_in_row(cells: ElementTree.Element, row: int) -> Iterator[_Merge]:
    column = 0
    for cell in cells:
        height = int(cell.get(f"{_ODS}number-rows-spanned", 1))
        if height > 1:
            yield _Merge(column, first_row=row, last_row=row + height - 1)
        column += int(cell.get(f"{_ODS}number-columns-repeated", 1))


def _check_sheet_sizes(path: Path) -> None:
    """Refuses a workbook that is too large, before it is read.

    The reader takes memory for the whole rectangle up to the farthest cell, or aborts.
    """
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        check_limit(path, size, text.MAX_BYTES, "bytes unpacked")
        for name in archive.namelist():
            if "worksheets/" in name and name.endswith(".xml"):
                with archive.open(name) as sheet:
                    _check_sheet_size(path, sheet)


def _check_sheet_size(path: Path, sheet: IO[bytes]) -> None:
    rows = 0
    columns = 0
    while True:
        piece = sheet.read(2**22) + sheet.readline(2**10)
        if not piece:
            return
        cells = _FILLED_CELL.findall(piece)
        if cells:
            letters, numbers = zip(*cells, strict=True)
            rows = max(rows, *map(int, set(numbers)))
            columns = max(columns, *map(_column_number, set(letters)))
        check_limit(path, rows * columns, MAX_SHEET_CELLS, "cells in a sheet")


def _column_number(letters: bytes) -> int:
    """Returns the number of a sheet's column: 1 for A, and 27 for AA."""
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number
