"""A table as a data set: which columns are inputs, and which rows are for testing."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gpurun
from gpurun_builtin.datasets import wording
from gpurun_builtin.datasets.options import CsvOptions
from gpurun_builtin.datasets.splits import Array, hold_out
from gpurun_builtin.datasets.table import features, target
from gpurun_builtin.datasets.table.columns import Column, Notation, read_columns
from gpurun_builtin.datasets.table.grid import Grid, read_grid

MAX_CATEGORIES = 1000
_FEW_CATEGORIES = 20
_UNNAMED = re.compile(r"(Unnamed: \d+(\.\d+)?)?")
_IDENTIFIER = re.compile(
    r"(?i:(.*[ _.-])?(id|no\.?|n[°º]|#)|.*(nr\.?|nummer)|index|num(ber)?"
    r"|row[ _]?(id|names?|number)?)|.*[a-z]I[dD]"
)


def build(options: CsvOptions, context: gpurun.Context) -> gpurun.Data:
    notes: list[str] = []
    grid = _read(options.path, options, notes)
    target_index = grid.find(options.target, "dataset.target")
    as_text = {grid.find(name, "dataset.categories") for name in options.categories}
    dropped: dict[str, list[str]] = defaultdict(list)
    candidates = _candidates(grid, target_index, options, dropped)
    notation = Notation(decimal=options.decimal, missing=options.missing)
    columns, decimal = read_columns(grid, [*candidates, target_index], as_text, notation)
    if decimal == ",":
        notes.append("Numbers have a decimal comma (dataset.decimal).")

    goal = target.infer(columns[target_index], target_index in as_text, options, notes)
    rows, targets = goal.encode(columns[target_index], notes)
    if goal.classes and (lone := np.flatnonzero(np.bincount(targets) == 1)).size:
        notes.append(f"Classes of one row: {wording.some([goal.classes[i] for i in lone], 5)}.")
    parts = hold_out(targets, 0 if options.test_path else options.test_fraction, context, notes)

    train_rows = rows[parts["train"]]
    used, described = [], []
    for index in candidates:
        column = columns[index]
        categorical = index in as_text or not (column.is_numeric or column.has_unit)
        why = _why_useless(column, rows, categorical, index in as_text, options)
        labels = None
        if categorical and not why:
            labels = features.fit_labels(column, train_rows, options.case_sensitive, notes)
            why = None if labels else "empty"
        if why:
            dropped[why].append(column.name)
        else:
            used.append(column)
            span = None if categorical else features.fit_range(column.values[train_rows])
            described.append({"name": column.name, "categories": labels, "range": span})
    dropped_notes = [f"Dropped as {why}: {wording.some(names)}." for why, names in dropped.items()]
    if not used:
        raise gpurun.InputError(
            " ".join([f"{grid.origin} has no input columns (dataset.features).", *dropped_notes])
        )
    numeric = [c for c, f in zip(used, described, strict=True) if f["categories"] is None]
    notes += _summary(numeric, rows, described) + dropped_notes

    state = {
        "features": described,
        "dtype": "float64" if any(features.needs_float64(c.values) for c in numeric) else "float32",
        "columns": None if options.header else len(grid.names),
        "delimiter": grid.delimiter,
        "decimal": decimal,
        "encoding": options.encoding,
        "missing": options.missing,
        "case_sensitive": options.case_sensitive,
    }
    splits = {
        split: (features.encode(used, rows[part], state, notes), targets[part])
        for split, part in parts.items()
    }
    if options.test_path:
        splits["test"] = _test_file(options.test_path, goal, state, options, notes)
    pairs = {s: (torch.from_numpy(x), torch.from_numpy(y)) for s, (x, y) in splits.items()}
    return gpurun.Data(
        train=pairs["train"],
        test=pairs.get("test"),
        classes=goal.classes,
        task="classification" if goal.classes else "regression",
        tabular=True,
        state=state,
        notes=notes,
    )


def _read(path: Path, options: CsvOptions, notes: list[str]) -> Grid:
    return read_grid(
        path,
        [options.target, *(options.features or ())],
        notes,
        header=options.header,
        delimiter=options.delimiter,
        encoding=options.encoding,
    )


def _candidates(
    grid: Grid, target_index: int, options: CsvOptions, dropped: dict[str, list[str]]
) -> list[int]:
    ignored = {target_index}
    for name in options.ignore:
        same = [index for index, other in enumerate(grid.names) if other == name]
        ignored.update(same or [grid.find(name, "dataset.ignore")])
    if options.features:
        chosen = [grid.find(name, "dataset.features") for name in options.features]
        if target_index in chosen:
            raise gpurun.InputError(f"dataset.features includes the target, {options.target!r}.")
        return [index for index in dict.fromkeys(chosen) if index not in ignored]
    chosen = []
    for index, name in enumerate(grid.names):
        if index in ignored:
            continue
        if _UNNAMED.fullmatch(name):
            dropped["unnamed"].append(f"column {index + 1}")
        else:
            chosen.append(grid.find(name, "dataset.features"))
    return chosen


def _why_useless(
    column: Column, rows: Array, categorical: bool, forced: bool, options: CsvOptions
) -> str | None:
    if not categorical:
        values = column.numbers()[rows]
        values = values[~np.isnan(values)]
        if not len(values):
            return "empty"
        named_so = not options.features and _IDENTIFIER.fullmatch(column.name)
        distinct = named_so and len(np.unique(values)) == len(values) and not (values % 1).any()
        return "row numbers (dataset.features keeps them)" if distinct else None
    count = len({features.label_key(text, options.case_sensitive) for text in column.texts if text})
    filled = np.array([*map(bool, column.texts)])[column.codes].sum()
    if forced or count <= min(MAX_CATEGORIES, max(_FEW_CATEGORIES, filled // 2)):
        return None
    if options.features:
        raise gpurun.InputError(
            f"dataset.features: {column.name!r} in {column.grid.origin} has {count:,} different "
            "texts, like a name or a date. Leave it out, or list it in dataset.categories."
        )
    return "names, dates or free text (dataset.categories keeps them)"


def _summary(
    numeric: Sequence[Column], rows: Array, described: Sequence[features.State]
) -> list[str]:
    gaps = {column.name: int(np.isnan(column.values[rows]).sum()) for column in numeric}
    lists = {
        "Numbers": list(gaps),
        "Categories": [
            f"{f['name']} ({len(f['categories'])})" for f in described if f["categories"]
        ],
        "Empty number cells": [f"{name} ({count:,})" for name, count in gaps.items() if count],
    }
    return [f"{title}: {wording.some(items)}." for title, items in lists.items() if items]


def _test_file(
    path: Path, goal: target.Target, state: dict[str, Any], options: CsvOptions, notes: list[str]
) -> tuple[Array, Array]:
    wanted = {"name": options.target, "categories": goal.classes if goal.is_text else None}
    *inputs, targets = features.read_like_training(
        _read(path, options, notes),
        [*state["features"], wanted],
        state,
        "dataset.test_path",
        options.decimal,
    )
    rows, values = goal.encode(targets, notes)
    return features.encode(inputs, rows, state, notes), values
