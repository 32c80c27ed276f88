"""A table as a data set: which columns are inputs, and which rows are for testing."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gpurun
from gpurun_builtin.datasets import pictures, wording
from gpurun_builtin.datasets.options import CsvOptions
from gpurun_builtin.datasets.table import features, target
from gpurun_builtin.datasets.table.columns import Column, Notation, read_columns
from gpurun_builtin.datasets.table.grid import Grid, read_grid
from gpurun_builtin.datasets.types import Array

MAX_CATEGORIES = 1000
_FEW_CATEGORIES = 20
_UNNAMED = re.compile(r"(Unnamed: \d+(\.\d+)?)?")
_IDENTIFIER = re.compile(
    r"(?i:(.*[ _.-])?(id|no\.?|n[°º]|#)|.*(nr\.?|nummer)|index|num(ber)?"
    r"|row[ _]?(id|names?|number)?)|.*[a-z]I[dD]"
)


@dataclass(frozen=True)
class _Parsed:
    """All that does not depend on the seed."""

    grid: Grid
    target_index: int
    candidates: list[int]
    as_text: set[int]
    columns: dict[int, Column]
    decimal: str | None
    unnamed: list[str]
    notes: list[str]
    earlier: dict[int, features.State] | None
    """An earlier run's features, by their columns here."""
    recoded: str | None


def _parse(options: CsvOptions, context: gpurun.Context) -> _Parsed:
    state, notes = context.state, list[str]()
    grid = _read_once(options.path, options, context, notes)
    target_index = grid.find(options.target, "dataset.target")
    as_text = {grid.find(name, "dataset.categories") for name in options.categories}
    candidates, unnamed = _candidates(grid, target_index, options)
    notation = Notation(decimal=options.decimal, missing=options.missing)
    earlier, recoded = None, None
    if state:
        earlier, recoded = _find_again(state["features"], grid, candidates, as_text)
    if state and earlier:
        as_text |= {index for index, f in earlier.items() if f["categories"] is not None}
        notation = features.notation_like(grid, state, options.decimal, options.missing)
    wanted = [*(earlier or candidates), target_index]
    if (key := repr((wanted, sorted(as_text), notation))) not in context.cache:
        context.cache[key] = read_columns(grid, wanted, as_text, notation)
    columns, decimal = context.cache[key]
    if decimal == ",":
        notes.append("Numbers have a decimal comma (dataset.decimal).")
    return _Parsed(
        grid, target_index, candidates, as_text, columns, decimal, unnamed, notes, earlier, recoded
    )


def _find_again(
    described: Sequence[features.State], grid: Grid, candidates: list[int], as_text: set[int]
) -> tuple[dict[int, features.State] | None, str | None]:
    """An earlier run's features by name; or else why this table cannot give them."""
    found, missing = {}, []
    for feature in described:
        try:
            index = grid.find(feature["name"], "")
        except gpurun.InputError:
            index = -1
        if index not in candidates:
            missing.append(feature["name"])
        elif index in as_text and feature["categories"] is None:
            return None, f"{feature['name']!r} held numbers, and is now in dataset.categories."
        found[index] = feature
    if missing:
        return None, f"the input columns of {grid.origin} lack {wording.some(missing)}."
    return found, None


def _fit_features(
    parsed: _Parsed, rows: Array, train_rows: Array, options: CsvOptions, notes: list[str]
) -> tuple[list[Column], list[features.State], dict[str, list[str]]]:
    """The columns to use, what the state says of each, and the others' names by the reason."""
    used, described = [], list[features.State]()
    dropped: dict[str, list[str]] = defaultdict(list)
    if parsed.unnamed:
        dropped["unnamed"] = parsed.unnamed
    if parsed.earlier:
        if others := [parsed.grid.names[i] for i in parsed.candidates if i not in parsed.earlier]:
            dropped["unknown to the run's weights"] = others
        return [parsed.columns[i] for i in parsed.earlier], [*parsed.earlier.values()], dropped
    for index in parsed.candidates:
        column, is_forced = parsed.columns[index], index in parsed.as_text
        categorical = is_forced or not (column.is_numeric or column.has_unit)
        why = _why_useless(column, rows, categorical, is_forced, options)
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
    return used, described, dropped


def build(options: CsvOptions, context: gpurun.Context) -> gpurun.Data:
    parsed = _parse(options, context)
    grid, notes, column = parsed.grid, parsed.notes, parsed.columns[parsed.target_index]
    goal = target.infer(column, parsed.target_index in parsed.as_text, options, context, notes)
    rows, targets = goal.encode(column, notes)
    if goal.classes and (lone := np.flatnonzero(np.bincount(targets) == 1)).size:
        notes.append(f"Classes of one row: {wording.some([goal.classes[i] for i in lone], 5)}.")
    parts = gpurun.hold_out(
        targets, 0 if options.test_path else options.test_fraction, context, notes
    )

    used, described, dropped = _fit_features(parsed, rows, rows[parts["train"]], options, notes)
    dropped_notes = [f"Dropped as {why}: {wording.some(names)}." for why, names in dropped.items()]
    if not used:
        raise gpurun.InputError(
            " ".join([f"{grid.origin} has no input columns (dataset.features).", *dropped_notes])
        )
    numeric = [c for c, f in zip(used, described, strict=True) if f["categories"] is None]
    notes += _summary(numeric, rows, described) + dropped_notes

    is_wide = any(features.needs_float64(c.values) for c in numeric)
    earlier = (context.state if parsed.earlier else None) or {}
    state = {
        "features": described,
        "dtype": earlier.get("dtype") or ("float64" if is_wide else "float32"),
        "columns": None if options.header else len(grid.names),
        "delimiter": grid.delimiter,
        "decimal": parsed.decimal,
        "encoding": options.encoding,
        "missing": earlier.get("missing") if options.missing is None else options.missing,
        "case_sensitive": earlier.get("case_sensitive", options.case_sensitive),
    }
    splits = {
        split: (features.encode(used, rows[part], state, notes), targets[part])
        for split, part in parts.items()
    }
    if options.test_path:
        test_grid = _read_once(options.test_path, options, context, notes)
        splits["test"] = _test_rows(test_grid, goal, state, options, notes)
    pairs = {s: (torch.from_numpy(x), torch.from_numpy(y)) for s, (x, y) in splits.items()}
    return gpurun.Data(
        train=pairs["train"],
        test=pairs.get("test"),
        classes=goal.classes,
        task="classification" if goal.classes else "regression",
        tabular=True,
        state=state,
        notes=list(dict.fromkeys(notes)),
        recoded=parsed.recoded,
    )


def _read_once(path: Path, options: CsvOptions, context: gpurun.Context, notes: list[str]) -> Grid:
    if path not in context.cache:
        said: list[str] = []
        context.cache[path] = _read(path, options, said), said
    grid: Grid = context.cache[path][0]
    notes += context.cache[path][1]
    return grid


def _read(path: Path, options: CsvOptions, notes: list[str]) -> Grid:
    return read_grid(
        path,
        [options.target, *(options.features or ())],
        notes,
        header=options.header,
        delimiter=options.delimiter,
        encoding=options.encoding,
    )


def _candidates(grid: Grid, target_index: int, options: CsvOptions) -> tuple[list[int], list[str]]:
    """The columns that may be inputs, and those that have no name."""
    ignored = {target_index}
    for name in options.ignore:
        same = [index for index, other in enumerate(grid.names) if other == name]
        ignored.update(same or [grid.find(name, "dataset.ignore")])
    if options.features:
        chosen = [grid.find(name, "dataset.features") for name in options.features]
        if target_index in chosen:
            raise gpurun.InputError(f"dataset.features includes the target, {options.target!r}.")
        return [index for index in dict.fromkeys(chosen) if index not in ignored], []
    chosen, unnamed = [], []
    for index, name in enumerate(grid.names):
        if index in ignored:
            continue
        if _UNNAMED.fullmatch(name):
            unnamed.append(f"column {index + 1}")
        else:
            chosen.append(grid.find(name, "dataset.features"))
    return chosen, unnamed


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
    if not (forced or options.features) and count == filled > 1 and _names_images(column):
        return 'names of images (to train on those, use "image-folder" with dataset.labels)'
    if forced or count <= min(MAX_CATEGORIES, max(_FEW_CATEGORIES, filled // 2)):
        return None
    if options.features:
        raise gpurun.InputError(
            f"dataset.features: {column.name!r} in {column.grid.origin} has {count:,} different "
            "texts, like a name or a date. Leave it out, or list it in dataset.categories."
        )
    return "names, dates or free text (dataset.categories keeps them)"


def _names_images(column: Column) -> bool:
    return all(pictures.is_picture(text) for text in column.texts if text)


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


def _test_rows(
    grid: Grid, goal: target.Target, state: dict[str, Any], options: CsvOptions, notes: list[str]
) -> tuple[Array, Array]:
    wanted = {"name": options.target, "categories": goal.classes if goal.is_text else None}
    *inputs, targets = features.read_like_training(
        grid,
        [*state["features"], wanted],
        state,
        "dataset.test_path",
        options.decimal,
    )
    rows, values = goal.encode(targets, notes)
    return features.encode(inputs, rows, state, notes), values
