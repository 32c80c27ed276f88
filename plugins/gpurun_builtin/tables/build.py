"""A table as a data set: its rows split, coded by the training rows, and described."""

from typing import Any

import numpy as np
import torch

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.types import Array
from gpurun_builtin.tables import features, giveaways, target
from gpurun_builtin.tables.fitting import Fitter
from gpurun_builtin.tables.grid import Grid
from gpurun_builtin.tables.options import TableOptions
from gpurun_builtin.tables.parsing import Parsed, parse, read_once


def build(options: TableOptions, context: gpurun.Context) -> gpurun.Data:
    notes: list[str] = []
    coding = options.coding or features.CODING
    if context.state:
        coding = context.state.get("coding", 1)
    parsed = parse(options, context, coding, notes)
    goal = target.infer(parsed, options, context, notes)
    rows, targets = goal.encode([parsed.columns[index] for index in parsed.targets], notes)
    if goal.classes and (lone := np.flatnonzero(np.bincount(targets) == 1)).size:
        notes.append(f"Classes of one row: {wording.some([goal.classes[i] for i in lone], 5)}.")
    parts = _parts(targets, options, context, notes)
    train_rows = rows[parts["train"]]

    fitter = Fitter(parsed=parsed, options=options, rows=rows, train_rows=train_rows, notes=notes)
    fitted = fitter.fit()
    used, state = [parsed.columns[i] for i in fitted], _state(parsed, fitted, options, context)
    splits = {
        split: (features.encode(used, rows[part], state, notes), targets[part])
        for split, part in parts.items()
    }
    notes += giveaways.find(used, state["features"], train_rows, splits["train"][1])
    lines = {split: np.array(parsed.grid.lines)[rows[part]] for split, part in parts.items()}
    if options.test_path:
        grid = read_once(options.test_path, options, context, coding, notes)
        splits["test"], lines["test"] = _test_rows(grid, goal, state, options, notes)
    pairs = {s: (torch.from_numpy(x), torch.from_numpy(y)) for s, (x, y) in splits.items()}
    return gpurun.Data(
        train=pairs["train"],
        validation=pairs.get("validation"),
        test=pairs.get("test"),
        classes=goal.classes,
        task="classification" if goal.classes else "regression",
        extra={} if coding == 1 else {"numbers": features.number_inputs(state)},
        tabular=True,
        state=state,
        lines={split: numbers.tolist() for split, numbers in lines.items()},
        target_names=[parsed.grid.names[index] for index in parsed.targets],
        notes=list(dict.fromkeys(notes)),
        recoded=parsed.recoded,
    )


def _parts(
    targets: Array, options: TableOptions, context: gpurun.Context, notes: list[str]
) -> dict[str, Array]:
    fraction = 0 if options.test_path else options.test_fraction
    parts = gpurun.hold_out(targets, fraction, context, notes)
    if context.fold:
        validates = context.fold.validates(targets[train := parts["train"]])
        parts |= {"train": train[~validates], "validation": train[validates]}
    return parts


def _state(
    parsed: Parsed,
    fitted: dict[int, features.State],
    options: TableOptions,
    context: gpurun.Context,
) -> dict[str, Any]:
    numbers = (parsed.columns[i].values for i, f in fitted.items() if features.is_numbers(f))
    dtype = "float64" if any(map(features.needs_float64, numbers)) else "float32"
    earlier = (context.state if parsed.earlier else None) or {}
    state = {
        "features": list(fitted.values()),
        "dtype": earlier.get("dtype") or dtype,
        "columns": None if options.header else len(parsed.grid.names),
        "delimiter": parsed.grid.delimiter,
        "decimal": parsed.decimal,
        "encoding": options.encoding,
        "missing": earlier.get("missing") if options.missing is None else options.missing,
        "case_sensitive": earlier.get("case_sensitive", options.case_sensitive),
    }
    if parsed.coding == 1:
        return state
    date_format = options.date_format or earlier.get("date_format")
    return state | {"coding": features.CODING, "date_format": date_format}


def _test_rows(
    grid: Grid, goal: target.Target, state: features.State, options: TableOptions, notes: list[str]
) -> tuple[tuple[Array, Array], Array]:
    """And their lines."""
    labels, count = goal.classes if goal.matcher else None, len(state["features"])
    wanted = [*state["features"], *({"name": n, "categories": labels} for n in options.targets)]
    columns = features.read_like_training(grid, wanted, state, "dataset.test_path", options.decimal)
    rows, values = goal.encode(columns[count:], notes)
    inputs = features.encode(columns[:count], rows, state, notes)
    return (inputs, values), np.array(grid.lines)[rows]
