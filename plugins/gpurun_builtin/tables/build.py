"""Builds the data set `table`: splits the rows, and codes them by the training rows."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import gpurun
from gpurun_builtin.common.types import Array
from gpurun_builtin.tables import features, suspects, target
from gpurun_builtin.tables.columns.column import Column
from gpurun_builtin.tables.fitting import Fitter
from gpurun_builtin.tables.grid.grid import Grid
from gpurun_builtin.tables.options import TableOptions
from gpurun_builtin.tables.parsing import Parsed, cached_grid, parse
from gpurun_builtin.tables.splitting import Choice, Chooser


class _Split(NamedTuple):
    inputs: Array
    targets: Array
    lines: Array
    """Each row's line in its file."""


def build(options: TableOptions, context: gpurun.Context) -> gpurun.Data:
    """Reads the table, fits its coding, and encodes each split."""
    notes: list[str] = []
    coding = options.coding or features.CODING
    if context.state:
        coding = features.coding_of(context.state)
    parsed = parse(options, context, coding, notes)

    goal = target.infer(parsed, options, context, notes)
    rows, targets = goal.encode([parsed.columns[index] for index in parsed.targets], notes)
    if goal.classes:
        notes += suspects.lone_classes(goal.classes, targets)
    test_grid = None
    if options.test_path:
        test_grid = cached_grid(options.test_path, options, context, coding, notes, parsed.grid)
    choice = _cached_choice(parsed, options, test_grid, context).of_rows(rows)
    notes.append(choice.note)

    fit = partial(_fit, parsed, options, context, goal, choice, rows)
    test_fraction = 0 if test_grid else options.test_fraction
    compared = None
    if context.fold or (test_fraction and choice.times is None):
        # The inputs show copies, and whether runs with other splits had the same table. Only a
        # fit shows which columns they are. The one that counts comes after the split.
        columns, state = fit(train_rows=rows, notes=[])
        compared = _compared_values(columns, state, rows)
    labels = targets > 0 if goal.is_multi_label else targets
    parts = _split_rows(labels, choice, compared, test_fraction, context, notes)
    train_rows = rows[parts["train"]]
    columns, state = fit(train_rows=train_rows, notes=notes)

    lines = np.array(parsed.grid.lines)
    splits = {}
    for name, part in parts.items():
        inputs = features.encode(columns, rows[part], state, notes)
        splits[name] = _Split(inputs=inputs, targets=targets[part], lines=lines[rows[part]])
    train_targets = splits["train"].targets
    notes += suspects.giveaways(columns, state, train_rows, train_targets, choice.time_column)
    numbers = [
        column
        for column, feature in zip(columns, state["features"], strict=True)
        if features.is_numbers(feature)
    ]
    if not goal.classes:
        numbers += [parsed.columns[index] for index in parsed.targets]
    notes += suspects.placeholders(numbers)
    if test_grid:
        splits["test"] = _test_split(test_grid, goal, state, options, notes)
    return _as_data(splits, parsed, goal, choice.of_rows(parts["train"]), state, notes)


def _fit(
    parsed: Parsed,
    options: TableOptions,
    context: gpurun.Context,
    goal: target.Target,
    choice: Choice,
    rows: Array,
    *,
    train_rows: Array,
    notes: list[str],
) -> tuple[list[Column], dict[str, Any]]:
    """Fits the coding to the training rows, and returns the input columns and the run's state."""
    fitted = Fitter(
        parsed=parsed,
        options=options,
        rows=rows,
        train_rows=train_rows,
        group_column=choice.group_column,
        is_resumed=context.restoring,
        notes=notes,
    ).fit()
    state = _state(parsed, fitted, options, context)
    if goal.is_multi_label:
        state["is_multi_label"] = True
    return [parsed.columns[index] for index in fitted], state


def _cached_choice(
    parsed: Parsed, options: TableOptions, test_grid: Grid | None, context: gpurun.Context
) -> Choice:
    """Chooses what to split by, once for all seeds."""
    key = ("split", parsed.coding)
    if key not in context.cache:
        context.cache[key] = Chooser(parsed, options, test_grid).choose()
    choice: Choice = context.cache[key]
    return choice


def _compared_values(
    columns: list[Column], state: features.State, rows: Array
) -> tuple[Array, ...]:
    """Returns the input columns, by which one row is a copy of another."""
    # A slice copies nothing.
    kept = slice(None) if len(rows) == len(columns[0].grid.rows) else rows
    pairs = zip(columns, state["features"], strict=True)
    return tuple(features.as_one_number(column, feature, state)[kept] for column, feature in pairs)


def _split_rows(
    targets: Array,
    choice: Choice,
    compared: tuple[Array, ...] | None,
    test_fraction: float,
    context: gpurun.Context,
    notes: list[str],
) -> dict[str, Array]:
    """Returns each split's places among `targets`."""
    parts = gpurun.hold_out(
        targets,
        test_fraction,
        context,
        notes,
        times=choice.times,
        groups=choice.groups,
        inputs=compared,
    )
    if not context.fold:
        return parts
    train = parts["train"]
    choice = choice.of_rows(train)
    if compared:
        compared = tuple(values[train] for values in compared)
    validates = context.fold.validates(
        targets[train], times=choice.times, groups=choice.groups, inputs=compared
    )
    trains = ~validates
    if choice.times is not None:
        trains &= ~(choice.times > choice.times[validates].max())
    return parts | {"train": train[trains], "validation": train[validates]}


def _state(
    parsed: Parsed,
    fitted: dict[int, features.State],
    options: TableOptions,
    context: gpurun.Context,
) -> dict[str, Any]:
    """Returns what a run stores, to read and encode other tables in the same way."""
    earlier: features.State = {}
    if parsed.earlier and context.state:
        earlier = context.state
    dtype = earlier.get("dtype") or features.float_type(fitted, parsed.columns)
    # Only a table without a header is known by its width.
    width = None if options.header else len(parsed.grid.names)
    missing = options.missing
    if missing is None:
        missing = earlier.get("missing")
    state = {
        "features": list(fitted.values()),
        "dtype": dtype,
        "columns": width,
        "delimiter": parsed.grid.delimiter,
        "decimal": parsed.decimal,
        "encoding": options.encoding,
        "missing": missing,
        "case_sensitive": earlier.get("case_sensitive", options.case_sensitive),
        "reading": parsed.grid.reading.as_json(),
    }
    if options.header > 1:
        state["header"] = {"rows": options.header, "parts": parsed.grid.parts}
    if parsed.coding > 1:
        state["coding"] = features.CODING
        state["date_format"] = options.date_format or earlier.get("date_format")
    return state


def _test_split(
    grid: Grid, goal: target.Target, state: features.State, options: TableOptions, notes: list[str]
) -> _Split:
    """Encodes the table in `test_path` as the training rows were."""
    labels = goal.classes if goal.matcher else None
    target_features = [{"name": name, "categories": labels} for name in options.targets]
    wanted = [*state["features"], *target_features]
    columns = features.read_like_training(
        grid, wanted, state, key="dataset.test_path", decimal=options.decimal
    )
    input_count = len(state["features"])
    rows, targets = goal.encode(columns[input_count:], notes)
    inputs = features.encode(columns[:input_count], rows, state, notes)
    return _Split(inputs=inputs, targets=targets, lines=np.array(grid.lines)[rows])


def _as_data(
    splits: dict[str, _Split],
    parsed: Parsed,
    goal: target.Target,
    choice: Choice,
    state: dict[str, Any],
    notes: list[str],
) -> gpurun.Data:
    tensors = {
        name: (torch.from_numpy(split.inputs), torch.from_numpy(split.targets))
        for name, split in splits.items()
    }
    extra = {}
    if parsed.coding > 1:
        extra["numbers"] = features.number_inputs(state)
    return gpurun.Data(
        train=tensors["train"],
        validation=tensors.get("validation"),
        test=tensors.get("test"),
        classes=goal.classes,
        task=goal.task,
        times=choice.times,
        groups=choice.groups,
        extra=extra,
        tabular=True,
        state=state,
        lines={name: split.lines.tolist() for name, split in splits.items()},
        input_names=features.input_names(state),
        target_names=[parsed.grid.names[index] for index in parsed.targets],
        notes=list(dict.fromkeys(notes)),
        recoded=parsed.recoded,
    )
