"""Encodes typed columns as the model's inputs. Training, the test file and `predict` all do so."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.types import Array
from gpurun_builtin.tables.columns import dates
from gpurun_builtin.tables.columns.categories import UNKNOWN, Matcher
from gpurun_builtin.tables.columns.column import Column, Notation, read_columns
from gpurun_builtin.tables.columns.dates import SECONDS_A_DAY
from gpurun_builtin.tables.columns.kinds import Kind
from gpurun_builtin.tables.errors import TableError
from gpurun_builtin.tables.grid.grid import Grid
from gpurun_builtin.tables.grid.text import MAX_CELLS
from gpurun_builtin.tables.numerals import without_nan

State = Mapping[str, Any]
"""JSON. Each of its "features" has a "name", and is one of these:

- numbers, whose "categories" are None, with the "range" of the training rows;
- "categories", which are none where only emptiness counts;
- a "date", with its calendar "parts", "origin" and "end" in seconds, and what comes "first".

"marks_empty" adds an input that is 1 for an empty cell.
"""
CODING = 2
"""The version of the rules by which columns become inputs. Release 0.1.0 had coding 1."""

_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_INPUTS_BY_DATE_PART = {
    "trend": ("trend",),
    "season": ("season sine", "season cosine"),
    "day of month": ("day of month",),
    "weekday": _WEEKDAYS,
    "time of day": ("hour", "hour sine", "hour cosine"),
}
_DAYS_A_YEAR = 365.2425


def coding_of(state: State) -> int:
    coding: int = state.get("coding", 1)
    return coding


def kind_of(feature: State) -> Kind:
    if "date" in feature:
        return "dates"
    if feature["categories"] is None:
        return "numbers"
    return "categories"


def is_numbers(feature: State) -> bool:
    return kind_of(feature) == "numbers"


def notation_like(
    grid: Grid, state: State, decimal: str | None, missing: Sequence[str | float] | None = None
) -> Notation:
    """Returns training's notation, except for what the user names."""
    likely_decimal = None
    # A row of values has no lines, and no dialect.
    if grid.lines and grid.delimiter == state["delimiter"]:
        likely_decimal = state["decimal"]
    if missing is None:
        missing = state["missing"]
    return Notation(decimal=decimal, likely_decimal=likely_decimal, missing=missing)


def read_like_training(
    grid: Grid,
    features: Sequence[State],
    state: State,
    *,
    key: str | None = None,
    decimal: str | None = None,
) -> list[Column]:
    """Finds another table's columns by name, and reads them as training's were.

    `key` is the option that is blamed for a missing column.
    """
    indices = []
    as_text = set()
    for feature in features:
        index = grid.find(feature["name"], key)
        indices.append(index)
        if not is_numbers(feature):
            as_text.add(index)
    columns, _ = read_columns(grid, indices, as_text, notation_like(grid, state, decimal))
    return [columns[index] for index in indices]


def _layout(feature: State) -> list[bool]:
    """Says for each of a feature's inputs whether it is a number, or else only 0 or 1."""
    kind = kind_of(feature)
    layout = []
    if kind == "numbers":
        layout.append(True)
    elif kind == "categories":
        layout += [False] * len(feature["categories"])
    else:
        for part in feature["date"]["parts"]:
            is_number = part != "weekday"
            layout += [is_number] * len(_INPUTS_BY_DATE_PART[part])
    if feature.get("marks_empty"):
        layout.append(False)
    return layout


def input_names(state: State) -> list[str]:
    """Names each input, as "mass", "island=Dream", "day: Monday" or "mass: empty"."""
    names = []
    for feature in state["features"]:
        name = feature["name"]
        kind = kind_of(feature)
        if kind == "numbers":
            names.append(name)
        elif kind == "categories":
            names += [f"{name}={category}" for category in feature["categories"]]
        else:
            for part in feature["date"]["parts"]:
                names += [f"{name}: {each}" for each in _INPUTS_BY_DATE_PART[part]]
        if feature.get("marks_empty"):
            names.append(f"{name}: empty")
    return names


def number_inputs(state: State) -> list[int]:
    """Returns the places of the inputs that are numbers."""
    layout = []
    for feature in state["features"]:
        layout += _layout(feature)
    return np.flatnonzero(layout).tolist()


def encode(columns: Sequence[Column], rows: Array, state: State, notes: list[str]) -> Array:
    """Returns the inputs: numbers as they are, with NaN if empty, and categories one-hot."""
    widths = [len(_layout(feature)) for feature in state["features"]]
    _check_size(columns[0].grid, sum(widths))
    # Filled a column at a time, which is several times faster along the first axis.
    inputs = np.zeros((sum(widths), len(rows)), state["dtype"])
    unseen = []
    start = 0
    for column, feature, width in zip(columns, state["features"], widths, strict=True):
        block = inputs[start : start + width]
        start += width
        kind = kind_of(feature)
        if kind == "dates":
            seconds = _read_dates(column, feature["date"], state["date_format"], notes)[rows]
            parts = _date_inputs(seconds, feature["date"])
            block[: len(parts)] = parts
            is_empty = np.isnan(seconds)
        elif kind == "numbers":
            _fill_numbers(block[0], column, rows)
            is_empty = np.isnan(block[0])
        elif feature["categories"]:
            unseen += _fill_one_hot(block, column, rows, feature["categories"], state)
        else:
            is_empty = column.is_empty[rows]
        if feature.get("marks_empty"):
            block[-1] = is_empty
    if unseen:
        notes.append(f"Not in the training rows, so read as empty: {wording.some(unseen, 5)}.")
    return np.ascontiguousarray(inputs.T)


def as_one_number(column: Column, feature: State, state: State) -> Array:
    """Returns each row's number, seconds or category, and NaN for an empty cell."""
    kind = kind_of(feature)
    if kind == "numbers":
        return column.numbers()
    if kind == "dates":
        return _read_dates(column, feature["date"], state["date_format"], notes=[])
    return np.where(column.is_empty, np.nan, _codes(column, feature["categories"], state))


def _codes(column: Column, categories: Sequence[str], state: State) -> Array:
    """Returns each row's place among the categories, by the run's rules for their spelling."""
    matcher = Matcher(state["case_sensitive"], by_value=coding_of(state) > 1)
    return matcher.codes(column, categories)


def _check_size(grid: Grid, width: int) -> None:
    """Counts all rows, since all splits are in memory together."""
    if len(grid.rows) * width > MAX_CELLS:
        raise TableError(
            f"{grid.origin}: {len(grid.rows):,} rows of {width:,} inputs are over the "
            f"limit of {MAX_CELLS:,} values.",
            "Leave columns out with dataset.ignore.",
        )


def _fill_numbers(inputs: Array, column: Column, rows: Array) -> None:
    with np.errstate(over="ignore"):
        inputs[:] = column.numbers()[rows]
    too_large = np.isinf(inputs)
    if too_large.any():
        place = column.grid.place(rows[too_large.argmax()], column.index)
        raise gpurun.InputError(f"{place}: the number is too large for {inputs.dtype}.")


def _fill_one_hot(
    block: Array, column: Column, rows: Array, categories: Sequence[str], state: State
) -> list[str]:
    """Sets each row's category to 1, and describes the values that training lacked."""
    codes = _codes(column, categories, state)[rows]
    known = np.flatnonzero(codes >= 0)
    block[codes[known], known] = 1
    unseen = np.unique(column.codes[rows[codes == UNKNOWN]])
    return [f"{column.name} = {wording.quoted(column.texts[code])}" for code in unseen]


def float_type(fitted: Mapping[int, State], columns: Mapping[int, Column]) -> str:
    """Returns the type of the inputs. The features and their columns go by the same index."""
    for index, feature in fitted.items():
        if is_numbers(feature) and _needs_float64(columns[index].values):
            return "float64"
    return "float32"


def _needs_float64(values: Array) -> bool:
    """Whether float32 would blur the column, as it does timestamps."""
    is_float = values.dtype.kind == "f"
    if is_float:
        values = without_nan(values)
    if not len(values):
        return False
    low = float(values.min())
    high = float(values.max())
    size = max(abs(low), abs(high))
    if size > 2**24:
        return True
    return is_float and 0 < high - low < size * 1e-3


def date_parts(seconds: Array) -> list[str]:
    """Chooses a date's inputs: a trend, and its place in each cycle that these rows cover.

    A cycle that the rows do not repeat would only mislead the model outside their range.
    """
    days = np.unique(seconds // SECONDS_A_DAY)
    span = days[-1] - days[0]
    # Monthly or yearly rows fall on the first of a month, or on its last.
    are_daily = len(np.unique(_day_of_month(days))) > 4
    is_covered = {
        "trend": span > 0,
        "season": span >= 360 and np.ptp(_months(days) % 12) > 0,
        "day of month": span >= 59 and are_daily,
        "weekday": span >= 13 and are_daily and np.ptp(days % 7) > 0,
        "time of day": np.ptp(seconds % SECONDS_A_DAY) > 0,
    }
    return [part for part in _INPUTS_BY_DATE_PART if is_covered[part]]


def _read_dates(column: Column, date: State, date_format: str | None, notes: list[str]) -> Array:
    """Returns each row's seconds, and notes an order of day and month that is not training's."""
    found = dates.read(column, date_format, date["first"])
    if found.first and date["first"] not in (None, found.first):
        notes.append(
            f"In {column.grid.origin}, {column.name!r} is read with the {found.first} first, "
            f"since a cell needs that. Training had the {date['first']} first."
        )
    return found.seconds


def _date_inputs(seconds: Array, date: State) -> list[Array]:
    """Returns each input of the date's parts. An empty cell gives NaN, and has no weekday."""
    days = seconds // SECONDS_A_DAY
    hours = seconds % SECONDS_A_DAY / 3600
    weekdays = (days + 3) % 7  # 1970 began on a Thursday.
    by_part = {
        "trend": [(seconds - date["origin"]) / SECONDS_A_DAY],
        "season": _sine_and_cosine(days / _DAYS_A_YEAR),
        "day of month": [_day_of_month(days)],
        "weekday": [weekdays == weekday for weekday in range(7)],
        "time of day": [hours, *_sine_and_cosine(hours / 24)],
    }
    inputs = []
    for part in date["parts"]:
        inputs += by_part[part]
    return inputs


def _months(days: Array) -> Array:
    """Turns days since 1970 into months since 1970."""
    whole = np.nan_to_num(days).astype(np.int64)
    return whole.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)


def _day_of_month(days: Array) -> Array:
    firsts = _months(days).astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)
    return np.asarray(days - firsts + 1)


def _sine_and_cosine(turns: Array) -> list[Array]:
    # Rounded, since the last bits of a sine differ between machines, and a run's rows must not.
    angles = 2 * np.pi * turns
    return [np.round(np.sin(angles), 5), np.round(np.cos(angles), 5)]
