"""Reads tables and rows of values as inputs for `predict`."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.reading import Reading
from gpurun_builtin.common.types import Array
from gpurun_builtin.tables import features
from gpurun_builtin.tables.cells import TypedColumns
from gpurun_builtin.tables.columns import dates
from gpurun_builtin.tables.columns.column import Column, Notation, read_columns
from gpurun_builtin.tables.errors import MissingColumn, without_advice
from gpurun_builtin.tables.grid.dialect import name_key
from gpurun_builtin.tables.grid.grid import Grid, read_grid
from gpurun_builtin.tables.grid.text import DELIMITERS, SEPARATOR


@without_advice()
def read(state: features.State, inputs: Sequence[str | Sequence[str]]) -> gpurun.Rows:
    """Encodes each input, which is a table's path or the cells of one row, as training did."""
    if not inputs:
        raise gpurun.InputError("There is nothing to predict: give a table or a row of values.")
    blocks = []
    row_names = []
    grids = []
    notes: list[str] = []
    for item in inputs:
        if isinstance(item, str):
            grid = _file_grid(Path(item), state, notes)
            row_names += _row_names(grid)
        else:
            grid = _values_grid(item, state)
            row_names.append(",".join(item))
        grids.append(grid)
        blocks.append(_encode(grid, state, notes))
    return gpurun.Rows(
        inputs=torch.from_numpy(np.concatenate(blocks)),
        names=row_names,
        columns=TypedColumns(grids),
        notes=notes,
    )


@without_advice()
def read_matrix(
    path: Path, width: int, reading: Reading, notes: list[str]
) -> tuple[Array, list[str]]:
    """Reads a table of `width` numbers a row, with or without a header, and names its rows."""
    grid = read_grid(path, (), notes, reading=reading, header=None)
    if len(grid.names) != width:
        raise gpurun.InputError(
            f"{path} has {wording.counted(len(grid.names), 'column')}, but the model takes {width}."
        )
    columns, _ = read_columns(grid, wanted=range(width), as_text=(), notation=Notation())
    matrix = np.stack([columns[index].numbers() for index in range(width)], axis=1)
    empty_cells = np.argwhere(np.isnan(matrix))
    if len(empty_cells):
        row, column = empty_cells[0]
        raise gpurun.InputError(f"{grid.place(row, column)} is empty.")
    return matrix, _row_names(grid)


def _encode(grid: Grid, state: features.State, notes: list[str]) -> Array:
    """Encodes every row, and notes those that are unlike the training rows."""
    try:
        columns = features.read_like_training(grid, state["features"], state)
    except MissingColumn as error:
        error.at("The model's inputs")
        raise
    inputs = features.encode(columns, np.arange(len(grid.rows)), state, notes)
    notes += _note_on_empty_rows(grid, columns)
    for column, feature in zip(columns, state["features"], strict=True):
        if feature.get("range"):
            low, high = feature["range"]
            notes += _note_on_far_numbers(column, low, high)
        elif "date" in feature and "trend" in feature["date"]["parts"]:
            notes += _note_on_far_dates(column, feature["date"], state["date_format"])
    return inputs


def _note_on_empty_rows(grid: Grid, columns: Sequence[Column]) -> list[str]:
    """Names the rows without any input, such as a row of units below the header.

    They are answered all the same, so that the others stay in line.
    """
    is_empty = np.ones(len(grid.rows), bool)
    for column in columns:
        if column.texts:
            is_empty &= column.is_empty
        else:
            is_empty &= np.isnan(column.values)
    if not grid.lines or not is_empty.any():
        return []
    lines = [grid.lines[row] for row in np.flatnonzero(is_empty).tolist()]
    return [f"Every input is empty in {Path(grid.origin).name}, line {wording.some(lines, 5)}."]


def _note_on_far_numbers(column: Column, low: float, high: float) -> list[str]:
    values = column.values.astype(np.float64)
    margin = high / 2 - low / 2
    # Thousands that were read as decimals land near zero, which a wide range's margin covers.
    is_tiny = (values != 0) & (np.abs(values) < max(low, -high) / 10)
    far = np.flatnonzero((values < low - margin) | (values > high + margin) | is_tiny)
    if not far.size:
        return []
    row = far[0]
    return [
        f"{column.grid.place(row, column.index)}: {values[row]:.12g} is far outside the "
        f"training rows' range, {low:.12g} to {high:.12g}{_and_more(far)}."
    ]


def _note_on_far_dates(column: Column, date: features.State, date_format: str | None) -> list[str]:
    seconds = dates.read(column, date_format, date["first"]).seconds
    middle = (date["origin"] + date["end"]) / 2
    width = date["end"] - date["origin"]
    far = np.flatnonzero(np.abs(seconds - middle) > width)
    if not far.size:
        return []
    row = far[0]
    cell = column.texts[column.codes[row]]
    span = f"{dates.as_day(date['origin'])} to {dates.as_day(date['end'])}"
    return [
        f"{column.grid.place(row, column.index)}: {cell} is far outside the training rows' dates, "
        f"{span}{_and_more(far)}."
    ]


def _and_more(rows: Array) -> str:
    if rows.size == 1:
        return ""
    return f", as in {wording.counted(rows.size - 1, 'more row')}"


def _row_names(grid: Grid) -> list[str]:
    return [f"{grid.origin}:{line}" for line in grid.lines]


def _input_names(state: features.State) -> list[str]:
    return [feature["name"] for feature in state["features"]]


def _values_grid(cells: Sequence[str], state: features.State) -> Grid:
    names = _input_names(state)
    origin = "the row of values"
    if len(cells) != len(names):
        raise gpurun.InputError(
            f"{origin} has {wording.counted(len(cells), 'value')}, but the model takes "
            f"{len(names)}: {wording.some(names, 30)}."
        )
    row = SEPARATOR.join(" ".join(cell.split()) for cell in cells)
    reading = Reading.for_predict(state.get("reading"))
    return Grid(origin=origin, names=names, rows=[row], lines=(), reading=reading)


def _file_grid(path: Path, state: features.State, notes: list[str]) -> Grid:
    """Reads a table with the training file's delimiter if that finds an input, or with its own."""
    delimiter = state["delimiter"]
    can_be_detected = delimiter in f"{DELIMITERS} "
    if not can_be_detected:
        return _read_with_delimiter(path, state, delimiter, notes)
    with contextlib.suppress(gpurun.InputError):
        trial_notes: list[str] = []
        grid = _read_with_delimiter(path, state, delimiter, trial_notes)
        input_keys = set(map(name_key, _input_names(state)))
        if input_keys.intersection(map(name_key, grid.names)):
            notes += trial_notes
            return grid
    return _read_with_delimiter(path, state, None, notes)


def _read_with_delimiter(
    path: Path, state: features.State, delimiter: str | None, notes: list[str]
) -> Grid:
    names = _input_names(state)
    # For a workbook's texts. What a file of semicolons showed says nothing of those.
    decimal = None
    if state["delimiter"] == ",":
        decimal = state["decimal"]
    categories = {
        name_key(feature["name"]): feature["categories"] or () for feature in state["features"]
    }
    header = state.get("header", {"rows": int(state["columns"] is None), "parts": {}})
    grid = read_grid(
        path,
        names,
        notes,
        reading=Reading.for_predict(state.get("reading")),
        header=header["rows"],
        parts=header["parts"],
        delimiter=delimiter,
        encoding=state["encoding"],
        has_sheet_option=False,
        decimal=decimal,
        categories=categories,
        keep_empty_rows=True,  # So that predictions line up with the table's rows.
    )
    if state["columns"] in (None, len(grid.names)):
        return grid
    # With no header to go by, the file has either all of training's columns or just the inputs.
    if len(grid.names) != len(names):
        raise gpurun.InputError(
            f"{path} has {wording.counted(len(grid.names), 'column')}. It needs the training "
            f"file's {state['columns']}, or the model's {len(names)} inputs."
        )
    return replace(grid, names=sorted(names, key=int))
