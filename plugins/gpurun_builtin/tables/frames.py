"""A workbook, a Parquet file or a DataFrame as the lines of the same table's CSV file."""

import datetime
import importlib
import re
import zipfile
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import pandas as pd

import gpurun
from gpurun_builtin.common import files, wording
from gpurun_builtin.tables import dialect, text
from gpurun_builtin.tables.errors import TableError, check_limit

MAX_SHEET_CELLS = 50_000_000
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_FILLED_CELL = re.compile(rb'c r="([A-Z]{1,3})(\d{1,9})"[^>]*(?<!/)>\s*<(?!/)')
_CELLS_AT_ONCE = 1_000_000
_ROW_END = "\x1e"


def read_lines(
    path: Path, sheet: str | None, keys: set[str], decimal: str, notes: list[str]
) -> list[str] | None:
    """None for a file of text, which many a program exports under the name .xls."""
    start, suffix = next(files.chunks(path), b"")[:4], path.suffix.lower()
    is_workbook = suffix in _WORKBOOKS and start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
    if not is_workbook and start != b"PAR1":
        return None
    try:
        if is_workbook:
            return _workbook_lines(path, sheet, keys, decimal, notes)
        return _parquet_lines(path, decimal)
    except (gpurun.Error, MemoryError):
        raise
    except Exception as error:  # Each reader has its own kinds.
        raise gpurun.InputError(
            f"{path} can't be read: it is cut short, corrupt or locked by a password ({error})."
        ) from error


def _workbook_lines(
    path: Path, sheet: str | None, keys: set[str], decimal: str, notes: list[str]
) -> list[str]:
    if zipfile.is_zipfile(path):
        _measure_sheets(path)
    with pd.ExcelFile(path, engine="calamine") as book:
        names = [str(name) for name in book.sheet_names]

        def lines_of(name: str) -> list[str]:
            cells = pd.read_excel(book, name, header=None, dtype=object, na_filter=False)
            return _lines(path, iter([cells.map(_as_shown, decimal=decimal)]), header=False)

        if sheet is not None:
            alike = [name for name in names if name.strip().casefold() == sheet.strip().casefold()]
            if not alike:
                hint = gpurun.suggest(sheet, names)
                raise TableError(f"dataset.sheet: {path} has no sheet {sheet!r}. {hint}")
            return lines_of(alike[0])
        name, lines, best = "", list[str](), (-1, False)
        for other in names:
            if (fit := dialect.header_fit(path, own := lines_of(other), keys)) > best:
                name, lines, best = other, own, fit
            if best == (len(keys), True):
                break
    if len(names) > 1:
        notes.append(
            f"Read the sheet {name!r} of {path.name}, which has {wording.some(names, 5)} "
            "(dataset.sheet)."
        )
    return lines


def _as_shown(cell: Any, decimal: str) -> Any:
    if isinstance(cell, float | Decimal):
        return str(cell).replace(".", decimal)
    is_day = isinstance(cell, datetime.datetime) and cell.time() == datetime.time()
    return cell.date().isoformat() if is_day else str(cell)


def _measure_sheets(path: Path) -> None:
    """The reader takes memory for the whole rectangle up to the farthest cell, or aborts."""
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        check_limit(path, size, text.MAX_BYTES, "bytes unpacked")
        for name in archive.namelist():
            if "worksheets/" not in name or not name.endswith(".xml"):
                continue
            rows = columns = 0
            with archive.open(name) as sheet:
                while piece := sheet.read(2**22) + sheet.readline(2**10):
                    if cells := _FILLED_CELL.findall(piece):
                        letters, numbers = zip(*cells, strict=True)
                        rows = max(rows, *map(int, set(numbers)))
                        columns = max(columns, *map(_column_number, set(letters)))
                    check_limit(path, rows * columns, MAX_SHEET_CELLS, "cells in a sheet")


def _column_number(letters: bytes) -> int:
    return sum((letter - 64) * 26**place for place, letter in enumerate(reversed(letters)))


def _parquet_lines(path: Path, decimal: str) -> list[str]:
    gpurun.require("pyarrow", "a Parquet file")
    with importlib.import_module("pyarrow.parquet").ParquetFile(path) as file:
        about = file.metadata
        size = sum(about.row_group(at).total_byte_size for at in range(about.num_row_groups))
        check_limit(path, size, text.MAX_BYTES, "bytes unpacked")
        check_limit(path, about.num_rows, text.MAX_LINES, "lines")
        check_limit(path, about.num_rows * about.num_columns, text.MAX_CELLS, "cells")
        batches = file.iter_batches(max(1, _CELLS_AT_ONCE // max(1, about.num_columns)))
        frames = (batch.to_pandas(integer_object_nulls=True) for batch in batches)
        return _lines(path, (_with_mark(frame, decimal) for frame in frames), header=True)


def lines_of(name: Path, frame: Any, header: bool, decimal: str | None) -> list[str]:
    if not isinstance(frame, pd.DataFrame):
        raise gpurun.InputError(
            f"dataset.frame should be a pandas DataFrame, not a {type(frame).__name__}."
        )
    if frame.columns.nlevels > 1:
        raise gpurun.InputError("dataset.frame has several levels of column names. Keep one.")
    check_limit(name, frame.size, text.MAX_CELLS, "cells")
    return _lines(name, iter([_with_mark(frame, decimal or ".")]), header)


def _with_mark(frame: pd.DataFrame, decimal: str) -> pd.DataFrame:
    return frame if decimal == "." else frame.map(_as_shown, na_action="ignore", decimal=decimal)


def _lines(path: Path, frames: Iterator[pd.DataFrame], header: bool) -> list[str]:
    """One for each row, whatever its cells hold, so that line numbers are row numbers."""
    pieces, size = list[str](), 0
    for frame in frames:
        pieces.append(
            frame.to_csv(
                header=header and not pieces,
                index=any(frame.index.names),
                lineterminator=_ROW_END,
            )
        )
        size += len(pieces[-1])
        check_limit(path, size, text.MAX_BYTES, "bytes of text")
    return text.as_lines(path, re.sub("[\r\n]", " ", "".join(pieces)).replace(_ROW_END, "\n"))
