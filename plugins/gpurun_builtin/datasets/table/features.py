"""Typed columns as the model's inputs. Training, the test file and `predict` all come here."""

import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import gpurun
from gpurun_builtin.datasets import wording
from gpurun_builtin.datasets.table.columns import Column, Notation, read_columns
from gpurun_builtin.datasets.table.errors import TableError
from gpurun_builtin.datasets.table.grid import Grid
from gpurun_builtin.datasets.table.text import MAX_CELLS
from gpurun_builtin.datasets.types import Array

State = Mapping[str, Any]
"""JSON. Its "features" are each a "name" with "categories", which are None for numbers,
and the "range" of the training rows' numbers."""
ABOUT_CASE = " (see dataset.case_sensitive)"


def label_key(label: str, case_sensitive: bool) -> str:
    key = unicodedata.normalize("NFKC", label)
    key = key.removesuffix(".") or key
    return key if case_sensitive else key.casefold()


def fit_labels(
    column: Column, rows: Array, case_sensitive: bool, notes: list[str] | None = None
) -> list[str]:
    """The labels in these rows, in order, each in its commonest spelling."""
    counts = np.bincount(column.codes[rows], minlength=len(column.texts))
    spellings: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for text, count in zip(column.texts, counts.tolist(), strict=True):
        if text and count:
            spellings[label_key(text, case_sensitive)][text] += count
    merged = [" = ".join(map(wording.quoted, s)) for s in spellings.values() if len(s) > 1]
    if merged and notes is not None:
        notes.append(f"In {column.name!r}, {wording.some(merged, 3)}{ABOUT_CASE}.")
    return [max(group, key=group.__getitem__) for _, group in sorted(spellings.items())]


def fit_range(values: Array) -> list[float] | None:
    values = values[~np.isnan(values)]
    return [float(values.min()), float(values.max())] if len(values) else None


def label_codes(column: Column, labels: Sequence[str], case_sensitive: bool) -> Array:
    """Each row's place in `labels`: -1 for an empty cell, -2 for another label."""
    places = {label_key(label, case_sensitive): place for place, label in enumerate(labels)}
    known = [places.get(label_key(t, case_sensitive), -2) if t else -1 for t in column.texts]
    codes: Array = np.array(known, np.int64)[column.codes]
    return codes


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
    as_text = {i for i, f in zip(found, described, strict=True) if f["categories"] is not None}
    columns, _ = read_columns(grid, found, as_text, notation_like(grid, state, decimal))
    return [columns[index] for index in found]


def encode(columns: Sequence[Column], rows: Array, state: State, notes: list[str]) -> Array:
    """Numbers as they are, with NaN for empty cells, and categories one-hot."""
    widths = [1 if f["categories"] is None else len(f["categories"]) for f in state["features"]]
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
        if feature["categories"] is None:
            with np.errstate(over="ignore"):
                inputs[start] = column.numbers()[rows]
            if (too_large := np.isinf(inputs[start])).any():
                place = column.grid.place(rows[too_large.argmax()], column.index)
                raise gpurun.InputError(f"{place}: the number is too large for {state['dtype']}.")
        else:
            codes = label_codes(column, feature["categories"], state["case_sensitive"])[rows]
            known = np.flatnonzero(codes >= 0)
            inputs[start + codes[known], known] = 1
            new = np.unique(column.codes[rows[codes == -2]])
            unseen += [f"{column.name} = {wording.quoted(column.texts[code])}" for code in new]
        start += width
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
