"""Typed columns as the model's inputs. Training, the test file and `predict` all come here."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.types import Array
from gpurun_builtin.tables import calendar, dates
from gpurun_builtin.tables.categories import UNKNOWN, Matcher
from gpurun_builtin.tables.columns import Column, Notation, read_columns
from gpurun_builtin.tables.errors import TableError
from gpurun_builtin.tables.grid import Grid
from gpurun_builtin.tables.text import MAX_CELLS

State = Mapping[str, Any]
"""JSON. Each of its "features" has a "name", and is one of these:

- numbers, whose "categories" are None, with the "range" of the training rows;
- "categories", which are none where only emptiness counts;
- a "date", with its calendar "parts", "origin" and "end" in seconds, and what comes "first".

"marks_empty" adds an input that is 1 for an empty cell. A state of release 0.1.0 has no "coding".
"""
CODING = 2


def is_numbers(feature: State) -> bool:
    return feature["categories"] is None and "date" not in feature


def matcher_of(state: State) -> Matcher:
    return Matcher(state["case_sensitive"], by_value="coding" in state)


def notation_like(
    grid: Grid, state: State, decimal: str | None, missing: Sequence[str] | None = None
) -> Notation:
    """Training's, for what the user does not name."""
    same_dialect = grid.lines and grid.delimiter == state["delimiter"]  # --values has no lines.
    return Notation(
        decimal=decimal,
        likely_decimal=state["decimal"] if same_dialect else None,
        missing=state["missing"] if missing is None else missing,
    )


def read_like_training(
    grid: Grid, described: Sequence[State], state: State, wanted_by: str, decimal: str | None = None
) -> list[Column]:
    """Another table's columns, found by name and read as training's were."""
    found = [grid.find(feature["name"], wanted_by) for feature in described]
    as_text = {i for i, feature in zip(found, described, strict=True) if not is_numbers(feature)}
    columns, _ = read_columns(grid, found, as_text, notation_like(grid, state, decimal))
    return [columns[index] for index in found]


def _layout(feature: State) -> list[bool]:
    """For each of its inputs, whether that is a number, or else only 0 or 1."""
    if date := feature.get("date"):
        own = [part != "weekday" for part in date["parts"] for _ in range(calendar.WIDTHS[part])]
    else:
        own = [True] if is_numbers(feature) else [False] * len(feature["categories"])
    return [*own, False] if feature.get("marks_empty") else own


def number_inputs(state: State) -> list[int]:
    return np.flatnonzero([each for f in state["features"] for each in _layout(f)]).tolist()


def encode(columns: Sequence[Column], rows: Array, state: State, notes: list[str]) -> Array:
    """Numbers as they are, with NaN for empty cells, and categories one-hot."""
    widths = [len(_layout(feature)) for feature in state["features"]]
    grid = columns[0].grid
    if len(grid.rows) * sum(widths) > MAX_CELLS:  # All splits are in memory together.
        raise TableError(
            f"{grid.origin}: {len(grid.rows):,} rows of {sum(widths):,} inputs are over the "
            f"limit of {MAX_CELLS:,} values.",
            "Leave columns out with dataset.ignore.",
        )
    # Filled a column at a time, which is several times faster along the first axis.
    inputs = np.zeros((sum(widths), len(rows)), state["dtype"])
    start, unseen = 0, []
    for column, feature, width in zip(columns, state["features"], widths, strict=True):
        own, start = inputs[start : start + width], start + width
        if date := feature.get("date"):
            found = dates.read(column, state["date_format"], date["first"])
            if found.first and date["first"] not in (None, found.first):
                notes.append(
                    f"In {grid.origin}, {column.name!r} is read with the {found.first} first, "
                    f"since a cell needs that. Training had the {date['first']} first."
                )
            seconds = found.seconds[rows]
            parts = calendar.inputs(seconds, date["origin"], date["parts"])
            own[: len(parts)], is_empty = parts, np.isnan(seconds)
        elif is_numbers(feature):
            with np.errstate(over="ignore"):
                own[0] = column.numbers()[rows]
            if (too_large := np.isinf(own[0])).any():
                place = column.grid.place(rows[too_large.argmax()], column.index)
                raise gpurun.InputError(f"{place}: the number is too large for {state['dtype']}.")
            is_empty = np.isnan(own[0])
        elif feature["categories"]:
            codes = matcher_of(state).codes(column, feature["categories"])[rows]
            known = np.flatnonzero(codes >= 0)
            own[codes[known], known] = 1
            new = np.unique(column.codes[rows[codes == UNKNOWN]])
            unseen += [f"{column.name} = {wording.quoted(column.texts[code])}" for code in new]
        else:
            is_empty = column.is_empty[rows]
        if feature.get("marks_empty"):
            own[-1] = is_empty
    if unseen:
        notes.append(f"Not in the training rows, so read as empty: {wording.some(unseen, 5)}.")
    return np.ascontiguousarray(inputs.T)


def needs_float64(values: Array) -> bool:
    """Whether float32 would blur the column, as it does timestamps."""
    if values.dtype.kind == "f":
        values = values[~np.isnan(values)]
    if not len(values):
        return False
    low, high = float(values.min()), float(values.max())
    size = max(abs(low), abs(high))
    if size > 2**24:
        return True
    return values.dtype.kind == "f" and 0 < high - low < size * 1e-3
