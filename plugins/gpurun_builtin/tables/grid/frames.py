"""Turns a workbook, a Parquet file or a DataFrame into the lines of the same table's CSV file."""

import importlib
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

import gpurun
from gpurun_builtin.common import files, wording
from gpurun_builtin.tables.errors import TableError, check_limit
from gpurun_builtin.tables.grid import dialect, text, workbooks

_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_PARQUET_SIGNATURE = b"PAR1"
_CELLS_AT_ONCE = 1_000_000
_ROW_END = "\x1e"


def read_lines(
    path: Path,
    sheet: str | None,
    keys: set[str],
    decimal: str,
    notes: list[str],
    *,
    has_sheet_option: bool,
    fills_merged: bool,
) -> list[str] | None:
    """Reads a workbook or a Parquet file.

    Returns None for a file of text, which many a program exports under the name .xls.
    """
    signature = next(files.chunks(path), b"")[:4]
    is_workbook = path.suffix.lower() in _WORKBOOKS and signature in _WORKBOOK_SIGNATURES
    if not is_workbook and signature != _PARQUET_SIGNATURE:
        return None
    try:
        if not is_workbook:
            return _parquet_lines(path, decimal)
        with workbooks.open_book(path) as book:

            def lines_of(name: str) -> list[str]:
                rows = workbooks.read_sheet(path, book, name, decimal, fills_merged=fills_merged)
                return _as_csv_lines(path, [pd.DataFrame(rows, dtype=object)], header=False)

            names = workbooks.sheet_names(book)
            if sheet is not None:
                return lines_of(_find_sheet(path, sheet, names))
            name, lines = _best_sheet(path, names, lines_of, keys)
    except (gpurun.Error, MemoryError):
        raise
    except Exception as error:  # Each reader has its own kinds.
        raise gpurun.InputError(
            f"{path} can't be read: it is cut short, corrupt or locked by a password ({error})."
        ) from error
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
    path: Path, names: Sequence[str], lines_of: Callable[[str], list[str]], keys: set[str]
) -> tuple[str, list[str]]:
    """Returns the name and the lines of the first sheet whose header fits `keys` best."""
    best: tuple[str, list[str]] = ("", [])
    best_fit = (-1, False)
    perfect_fit = (len(keys), True)
    for name in names:
        lines = lines_of(name)
        fit = dialect.header_fit(path, lines, keys)
        if fit > best_fit:
            best = (name, lines)
            best_fit = fit
        if best_fit == perfect_fit:
            break
    return best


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
    return frame.map(workbooks.as_text, na_action="ignore", decimal=decimal)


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
