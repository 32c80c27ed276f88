"""Turns a workbook, a Parquet file or a DataFrame into the lines of the same table's CSV file."""

import datetime
import importlib
import re
import zipfile
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import pandas as pd

import gpurun
from gpurun_builtin.common import files, wording
from gpurun_builtin.tables import dialect, text
from gpurun_builtin.tables.errors import TableError, check_limit

MAX_SHEET_CELLS = 50_000_000
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_PARQUET_SIGNATURE = b"PAR1"
_FILLED_CELL = re.compile(rb'c r="([A-Z]{1,3})(\d{1,9})"[^>]*(?<!/)>\s*<(?!/)')
_CELLS_AT_ONCE = 1_000_000
_ROW_END = "\x1e"


def read_lines(
    path: Path,
    sheet: str | None,
    keys: set[str],
    decimal: str,
    notes: list[str],
    has_sheet_option: bool,
) -> list[str] | None:
    """Reads a workbook or a Parquet file.

    Returns None for a file of text, which many a program exports under the name .xls.
    """
    signature = next(files.chunks(path), b"")[:4]
    is_workbook = path.suffix.lower() in _WORKBOOKS and signature in _WORKBOOK_SIGNATURES
    if not is_workbook and signature != _PARQUET_SIGNATURE:
        return None
    try:
        if is_workbook:
            return _workbook_lines(path, sheet, keys, decimal, notes, has_sheet_option)
        return _parquet_lines(path, decimal)
    except (gpurun.Error, MemoryError):
        raise
    except Exception as error:  # Each reader has its own kinds.
        raise gpurun.InputError(
            f"{path} can't be read: it is cut short, corrupt or locked by a password ({error})."
        ) from error


def _workbook_lines(
    path: Path,
    sheet: str | None,
    keys: set[str],
    decimal: str,
    notes: list[str],
    has_sheet_option: bool,
) -> list[str]:
    if zipfile.is_zipfile(path):
        _check_sheet_sizes(path)
    with pd.ExcelFile(path, engine="calamine") as book:
        names = [str(name) for name in book.sheet_names]
        if sheet is not None:
            return _sheet_lines(path, book, _find_sheet(path, sheet, names), decimal)
        name, lines = _best_sheet(path, book, keys, decimal)
    if len(names) > 1:
        note = f"Read the sheet {name!r} of {path.name}, which has {wording.some(names, 5)}"
        if has_sheet_option:
            note += " (dataset.sheet)"
        notes.append(f"{note}.")
    return lines


def _find_sheet(path: Path, wanted: str, names: list[str]) -> str:
    for name in names:
        if name.strip().casefold() == wanted.strip().casefold():
            return name
    hint = gpurun.suggest(wanted, names)
    raise TableError(f"{path} has no sheet {wanted!r}. {hint}", key="dataset.sheet")


def _best_sheet(
    path: Path, book: pd.ExcelFile, keys: set[str], decimal: str
) -> tuple[str, list[str]]:
    """Returns the name and the lines of the first sheet whose header fits `keys` best."""
    best: tuple[str, list[str]] = ("", [])
    best_fit = (-1, False)
    perfect_fit = (len(keys), True)
    for name in map(str, book.sheet_names):
        lines = _sheet_lines(path, book, name, decimal)
        fit = dialect.header_fit(path, lines, keys)
        if fit > best_fit:
            best = (name, lines)
            best_fit = fit
        if best_fit == perfect_fit:
            break
    return best


def _sheet_lines(path: Path, book: pd.ExcelFile, name: str, decimal: str) -> list[str]:
    cells = pd.read_excel(book, name, header=None, dtype=object, na_filter=False)
    texts = cells.map(_as_text, decimal=decimal)
    return _as_csv_lines(path, [texts], header=False)


def _as_text(cell: Any, decimal: str) -> Any:
    if isinstance(cell, float | Decimal):
        return str(cell).replace(".", decimal)
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return cell.date().isoformat()
    return str(cell)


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
    """Returns the number of a sheet's column.

    A is 1, and AA is 27.
    """
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number


def _parquet_lines(path: Path, decimal: str) -> list[str]:
    gpurun.require("pyarrow", "a Parquet file")
    with importlib.import_module("pyarrow.parquet").ParquetFile(path) as file:
        metadata = file.metadata
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        size = sum(group.total_byte_size for group in groups)
        check_limit(path, size, text.MAX_BYTES, "bytes unpacked")
        check_limit(path, metadata.num_rows, text.MAX_LINES, "lines")
        check_limit(path, metadata.num_rows * metadata.num_columns, text.MAX_CELLS, "cells")

        rows_at_once = max(1, _CELLS_AT_ONCE // max(1, metadata.num_columns))
        batches = file.iter_batches(rows_at_once)
        frames = (batch.to_pandas(integer_object_nulls=True) for batch in batches)
        frames = (_with_decimal_mark(frame, decimal) for frame in frames)
        return _as_csv_lines(path, frames, header=True)


def frame_lines(name: Path, frame: Any, header: bool, decimal: str | None) -> list[str]:
    """Checks a Python caller's DataFrame, and returns its lines. Messages call it `name`."""
    if not isinstance(frame, pd.DataFrame):
        raise gpurun.InputError(
            f"dataset.frame should be a pandas DataFrame, not a {type(frame).__name__}."
        )
    if frame.columns.nlevels > 1:
        raise gpurun.InputError("dataset.frame has several levels of column names. Keep one.")
    check_limit(name, frame.size, text.MAX_CELLS, "cells")
    return _as_csv_lines(name, [_with_decimal_mark(frame, decimal or ".")], header)


def _with_decimal_mark(frame: pd.DataFrame, decimal: str) -> pd.DataFrame:
    if decimal == ".":
        return frame
    return frame.map(_as_text, na_action="ignore", decimal=decimal)


def _as_csv_lines(path: Path, frames: Iterable[pd.DataFrame], header: bool) -> list[str]:
    """Gives each row one line, whatever its cells hold, so that line numbers are row numbers."""
    pieces: list[str] = []
    size = 0
    for frame in frames:
        piece = frame.to_csv(
            header=header and not pieces, index=any(frame.index.names), lineterminator=_ROW_END
        )
        pieces.append(piece)
        size += len(piece)
        check_limit(path, size, text.MAX_BYTES, "bytes of text")
    content = re.sub("[\r\n]", " ", "".join(pieces))
    content = content.replace(_ROW_END, "\n")
    return text.as_lines(path, content)
