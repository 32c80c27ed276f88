"""Reads the training table, and tells its columns' roles and kinds. No seed bears on that."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.tables import dates, features, frames, kinds
from gpurun_builtin.tables.columns import Column, Notation, read_columns, zero_padded
from gpurun_builtin.tables.grid import Grid, read_grid
from gpurun_builtin.tables.options import TableOptions

_UNNAMED = re.compile(r"(Unnamed: \d+(\.\d+)?)?")
_FRAME = Path("frame.to_csv()")
"""What messages call a DataFrame, whose lines they count as in that text."""


@dataclass(frozen=True, kw_only=True)
class Parsed:
    grid: Grid
    coding: int
    """1 to read and code it as release 0.1.0 did."""
    targets: list[int]
    candidates: list[int]
    named_kinds: dict[int, kinds.Kind]
    """Those that the options name."""
    columns: dict[int, Column]
    decimal: str | None
    unnamed: list[str]
    earlier: dict[int, features.State] | None
    """An earlier run's features, by their columns here."""
    recoded: str | None

    def kind(self, index: int, options: TableOptions) -> kinds.Kind:
        column = self.columns[index]
        if named := self.named_kinds.get(index):
            return named
        finds_dates = options.dates is None and self.coding > 1
        if finds_dates and column.texts and dates.are_dates(column, options.date_format):
            return "dates"
        return "numbers" if self.holds_numbers(index, column.has_unit) else "categories"

    def holds_numbers(self, index: int, has_unit: bool = False) -> bool:
        column = self.columns[index]
        if index in self.named_kinds or not (column.is_numeric or has_unit):
            return False
        # Release 0.1.0 read zero-padded codes as numbers, and refused the others.
        return (self.coding == 1 and not column.is_word.any()) or not kinds.holds_codes(column)


def parse(options: TableOptions, context: gpurun.Context, coding: int, notes: list[str]) -> Parsed:
    state = context.state
    grid = read_once(options.path or _FRAME, options, context, coding, notes)
    targets = [grid.find(name, "dataset.target") for name in options.targets]
    if len(set(targets)) < len(targets):
        raise gpurun.InputError("dataset.target names a column twice.")
    named_kinds = _named_kinds(grid, targets, options)
    candidates, unnamed = _candidates(grid, targets, options)
    notation = Notation(decimal=options.decimal, missing=options.missing)
    earlier, recoded, as_text = None, None, set(named_kinds)
    if state:
        earlier, recoded = _find_again(state["features"], grid, candidates, named_kinds)
    if state and earlier:
        as_text |= {index for index, f in earlier.items() if not features.is_numbers(f)}
        notation = features.notation_like(grid, state, options.decimal, options.missing)
    wanted = [*(earlier or candidates), *targets]
    if (key := repr((wanted, sorted(as_text), notation, coding))) not in context.cache:
        read = read_columns if coding == 1 else _read_with_spellings
        context.cache[key] = read(grid, wanted, as_text, notation)
    columns, decimal = context.cache[key]
    if decimal == ",":
        notes.append("Numbers have a decimal comma (dataset.decimal).")
    return Parsed(
        grid=grid,
        coding=coding,
        targets=targets,
        candidates=candidates,
        named_kinds=named_kinds,
        columns=columns,
        decimal=decimal,
        unnamed=unnamed,
        earlier=earlier,
        recoded=recoded,
    )


def _read_with_spellings(
    grid: Grid, wanted: list[int], as_text: set[int], notation: Notation
) -> tuple[dict[int, Column], str | None]:
    """Also as text, for the whole numbers that may be codes or dates."""
    padded = zero_padded(grid)
    columns, decimal = read_columns(grid, wanted, as_text, notation)
    again = [
        index
        for index, column in columns.items()
        if not column.texts and (index in padded or kinds.may_be_compact_dates(column))
    ]
    if again:
        # Their values stay as pandas read them, which is what the rest of the file has shown.
        notation = Notation(decimal=".", missing=notation.missing)
        columns |= read_columns(grid, again, again, notation)[0]
    return columns, decimal


def read_once(
    path: Path, options: TableOptions, context: gpurun.Context, coding: int, notes: list[str]
) -> Grid:
    if (key := (path, coding)) not in context.cache:
        said: list[str] = []
        grid = read_grid(
            path,
            [*options.targets, *(options.features or ())],
            said,
            header=options.header,
            delimiter=options.delimiter,
            encoding=options.encoding,
            sheet=options.sheet if path == options.path else None,
            decimal=options.decimal,
            coding=coding,
            typed=frames.lines_of(path, options.frame, options.header, options.decimal)
            if path is _FRAME
            else None,
        )
        context.cache[key] = grid, said
    kept: tuple[Grid, list[str]] = context.cache[key]
    notes += kept[1]
    return kept[0]


def _named_kinds(grid: Grid, targets: list[int], options: TableOptions) -> dict[int, kinds.Kind]:
    named: dict[int, kinds.Kind] = {
        grid.find(name, "dataset.categories"): "categories" for name in options.categories
    }
    for name in options.dates or ():
        index = grid.find(name, "dataset.dates")
        if index in targets or named.setdefault(index, "dates") != "dates":
            raise gpurun.InputError(f"dataset.dates: {name!r} is also a target or a category.")
    return named


def _candidates(
    grid: Grid, targets: list[int], options: TableOptions
) -> tuple[list[int], list[str]]:
    """The columns that may be inputs, and those that have no name."""
    ignored = set(targets)
    for name in options.ignore:
        same = [index for index, other in enumerate(grid.names) if other == name]
        ignored.update(same or [grid.find(name, "dataset.ignore")])
    if options.features:
        chosen = [grid.find(name, "dataset.features") for name in options.features]
        if both := [grid.names[index] for index in targets if index in chosen]:
            raise gpurun.InputError(f"dataset.features includes the target, {both[0]!r}.")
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


def _find_again(
    described: Sequence[features.State],
    grid: Grid,
    candidates: list[int],
    named_kinds: dict[int, kinds.Kind],
) -> tuple[dict[int, features.State] | None, str | None]:
    """An earlier run's features by name; or else why this table cannot give them."""
    found, missing = {}, []
    for feature in described:
        try:
            index = grid.find(feature["name"], "")
        except gpurun.InputError:
            index = -1
        then = "numbers" if features.is_numbers(feature) else "categories"
        then = "dates" if "date" in feature else then
        if index not in candidates:
            missing.append(feature["name"])
        elif (now := named_kinds.get(index, then)) != then:
            return None, f"{feature['name']!r} held {then}, and is now in dataset.{now}."
        found[index] = feature
    if missing:
        return None, f"the input columns of {grid.origin} lack {wording.some(missing)}."
    return found, None
