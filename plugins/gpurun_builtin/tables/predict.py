"""Tables and `--values` as inputs for `predict`."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.types import Array
from gpurun_builtin.tables import dates, features
from gpurun_builtin.tables.cells import TypedColumns
from gpurun_builtin.tables.columns import Column, Notation, read_columns
from gpurun_builtin.tables.dialect import name_key
from gpurun_builtin.tables.errors import without_advice
from gpurun_builtin.tables.grid import Grid, read_grid
from gpurun_builtin.tables.text import DELIMITERS, SEPARATOR


@without_advice()
def read(state: features.State, inputs: Sequence[str | Sequence[str]]) -> gpurun.Rows:
    if not inputs:
        raise gpurun.InputError("There is nothing to predict: give a table or --values.")
    expected = [feature["name"] for feature in state["features"]]
    blocks, names, grids = [], [], []
    notes: list[str] = []
    for item in inputs:
        if isinstance(item, str):
            grid = _file_grid(Path(item), expected, state, notes)
            names += _row_names(grid)
        else:
            grid = _values_grid(item, expected)
            names.append(",".join(item))
        columns = features.read_like_training(grid, state["features"], state, "The model's inputs")
        blocks.append(features.encode(columns, np.arange(len(grid.rows)), state, notes))
        grids.append(grid)
        notes += _without_inputs(grid, columns)
        for column, feature in zip(columns, state["features"], strict=True):
            if span := feature.get("range"):
                notes += _far_outside(column, *span)
            elif "trend" in feature.get("date", {}).get("parts", ()):
                notes += _far_in_time(column, feature["date"], state["date_format"])
    return gpurun.Rows(
        inputs=torch.from_numpy(np.concatenate(blocks)),
        names=names,
        columns=TypedColumns(grids),
        notes=[note.replace(" (dataset.sheet)", "") for note in notes],
    )


@without_advice()
def read_matrix(path: Path, width: int, notes: list[str]) -> tuple[Array, list[str]]:
    """A table of `width` numbers a row, with or without a header, and its rows' names."""
    grid = read_grid(path, (), notes, header=None)
    if len(grid.names) != width:
        raise gpurun.InputError(
            f"{path} has {wording.counted(len(grid.names), 'column')}, but the model takes {width}."
        )
    columns, _ = read_columns(grid, range(width), (), Notation())
    matrix = np.stack([columns[index].numbers() for index in range(width)], axis=1)
    if len(empty := np.argwhere(np.isnan(matrix))):
        raise gpurun.InputError(f"{grid.place(*empty[0])} is empty.")
    return matrix, _row_names(grid)


def _without_inputs(grid: Grid, columns: Sequence[Column]) -> list[str]:
    """Such as a row of units below the header. It is answered, so that the others stay in line."""
    gaps = (column.is_empty if column.texts else np.isnan(column.values) for column in columns)
    rows = np.flatnonzero(functools.reduce(np.logical_and, gaps)).tolist()
    if not (rows and grid.lines):
        return []
    lines = wording.some([grid.lines[row] for row in rows], 5)
    return [f"Every input is empty in {Path(grid.origin).name}, line {lines}."]


def _far_outside(column: Column, low: float, high: float) -> list[str]:
    values, margin = column.values.astype(np.float64), high / 2 - low / 2
    # Thousands that were read as decimals land near zero, which a wide range's margin covers.
    tiny = (values != 0) & (np.abs(values) < max(low, -high) / 10)
    far = np.flatnonzero((values < low - margin) | (values > high + margin) | tiny)
    if not far.size:
        return []
    return [
        f"{column.grid.place(far[0], column.index)}: {values[far[0]]:.12g} is far outside the "
        f"training rows' range, {low:.12g} to {high:.12g}{_and_more(far)}."
    ]


def _far_in_time(column: Column, date: features.State, date_format: str | None) -> list[str]:
    seconds = dates.read(column, date_format, date["first"]).seconds
    middle, width = (date["origin"] + date["end"]) / 2, date["end"] - date["origin"]
    if not (far := np.flatnonzero(np.abs(seconds - middle) > width)).size:
        return []
    first, last = (dates.as_day(date[key]) for key in ("origin", "end"))
    return [
        f"{column.grid.place(far[0], column.index)}: {column.texts[column.codes[far[0]]]} is far "
        f"outside the training rows' dates, {first} to {last}{_and_more(far)}."
    ]


def _and_more(rows: Array) -> str:
    return f", as in {wording.counted(rows.size - 1, 'more row')}" if rows.size > 1 else ""


def _row_names(grid: Grid) -> list[str]:
    return [f"{grid.origin}:{line}" for line in grid.lines]


def _values_grid(cells: Sequence[str], expected: list[str]) -> Grid:
    if len(cells) != len(expected):
        raise gpurun.InputError(
            f"--values has {wording.counted(len(cells), 'value')}, but the model takes "
            f"{len(expected)}: {wording.some(expected, 30)}."
        )
    return Grid("--values", expected, [SEPARATOR.join(" ".join(c.split()) for c in cells)], ())


def _file_grid(path: Path, expected: list[str], state: features.State, notes: list[str]) -> Grid:
    """In the training file's dialect if that finds an input, and otherwise in its own."""
    if state["delimiter"] not in f"{DELIMITERS} ":
        return _grid(path, expected, state, state["delimiter"], notes)
    own_notes: list[str] = []
    with contextlib.suppress(gpurun.InputError):
        grid = _grid(path, expected, state, state["delimiter"], own_notes)
        if set(map(name_key, expected)).intersection(map(name_key, grid.names)):
            notes += own_notes
            return grid
    return _grid(path, expected, state, None, notes)


def _grid(
    path: Path, expected: list[str], state: features.State, delimiter: str | None, notes: list[str]
) -> Grid:
    grid = read_grid(
        path,
        expected,
        notes,
        header=state["columns"] is None,
        delimiter=delimiter,
        encoding=state["encoding"],
        # For a workbook's texts. What a file of semicolons showed says nothing of those.
        decimal=state["decimal"] if state["delimiter"] == "," else None,
        categories={name_key(f["name"]): f["categories"] or () for f in state["features"]},
        keep_empty_rows=True,  # So that predictions line up with the table's rows.
    )
    if state["columns"] in (None, len(grid.names)):
        return grid
    # With no header to go by, the file has either all of training's columns or just the inputs.
    if len(grid.names) != len(expected):
        raise gpurun.InputError(
            f"{path} has {wording.counted(len(grid.names), 'column')}. It needs the training "
            f"file's {state['columns']}, or the model's {len(expected)} inputs."
        )
    return replace(grid, names=sorted(expected, key=int))
