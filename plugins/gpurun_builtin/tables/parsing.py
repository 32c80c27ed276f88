"""Reads the training table, and decides its columns' roles and kinds.

No seed bears on that, so a sweep's worker keeps the result from one seed to the next.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.reading import Reading
from gpurun_builtin.tables import features
from gpurun_builtin.tables.columns import dates, kinds
from gpurun_builtin.tables.columns.column import Column, Notation, read_columns, zero_padded
from gpurun_builtin.tables.errors import TableError
from gpurun_builtin.tables.grid import frames, headers
from gpurun_builtin.tables.grid.grid import Grid, read_grid
from gpurun_builtin.tables.options import TableOptions

_UNNAMED = re.compile(r"(Unnamed: \d+(\.\d+)?)?")
_FRAME = Path("frame.to_csv()")
"""What messages call a DataFrame, whose lines they count as in that text."""


@dataclass(frozen=True, kw_only=True)
class Parsed:
    """The training table. Columns are given by their index in the grid."""

    grid: Grid
    coding: int
    """1 to read and code it as release 0.1.0 did."""
    targets: list[int]
    candidates: list[int]
    """The columns that may be inputs."""
    named_kinds: dict[int, kinds.Kind]
    """The kinds that the options name."""
    columns: dict[int, Column]
    decimal: str | None
    unnamed: list[str]
    """What notes call the columns that have no name."""
    earlier: dict[int, features.State] | None
    """An earlier run's features, by their columns here."""
    recoded: str | None
    """Why this table cannot give an earlier run's features."""

    def kind(self, index: int, options: TableOptions) -> kinds.Kind:
        if index in self.named_kinds:
            return self.named_kinds[index]
        column = self.columns[index]
        detects_dates = options.dates is None and self.coding > 1
        if detects_dates and column.texts and dates.are_dates(column, options.date_format):
            return "dates"
        if self.holds_numbers(index, column.has_unit):
            return "numbers"
        return "categories"

    def holds_numbers(self, index: int, has_unit: bool = False) -> bool:
        column = self.columns[index]
        if index in self.named_kinds or not (column.is_numeric or has_unit):
            return False
        # Coding 1 reads zero-padded codes as numbers. Release 0.1.0 refused the other codes.
        if self.coding == 1 and not column.is_word.any():
            return True
        return not kinds.holds_codes(column)


def parse(options: TableOptions, context: gpurun.Context, coding: int, notes: list[str]) -> Parsed:
    """Reads the targets and the columns that may be inputs, as any earlier run did."""
    state = context.state
    grid = cached_grid(options.path or _FRAME, options, context, coding, notes)
    if options.header is True and not grid.reading.is_old:
        _refuse_more_header(grid, options)
    targets = [grid.find(name, "dataset.target") for name in options.targets]
    if len(set(targets)) < len(targets):
        raise gpurun.InputError("dataset.target names a column twice.")
    named_kinds = _named_kinds(grid, targets, options)
    candidates, unnamed = _candidates(grid, targets, options)

    notation = Notation(decimal=options.decimal, missing=options.missing)
    as_text = set(named_kinds)
    earlier = None
    recoded = None
    if state:
        earlier, recoded = _find_earlier_features(state["features"], grid, candidates, named_kinds)
    if state and earlier:
        as_text |= {index for index, feature in earlier.items() if not features.is_numbers(feature)}
        notation = features.notation_like(grid, state, options.decimal, options.missing)

    wanted = [*(earlier or candidates), *targets]
    key = repr((wanted, sorted(as_text), notation, coding, grid.reading))
    if key not in context.cache:
        context.cache[key] = _read_columns(grid, wanted, as_text, notation, coding)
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


def _read_columns(
    grid: Grid, wanted: list[int], as_text: set[int], notation: Notation, coding: int
) -> tuple[dict[int, Column], str | None]:
    """Reads the columns, and also keeps the text of whole numbers that may be codes or dates."""
    if coding == 1:
        return read_columns(grid, wanted, as_text, notation)
    padded = zero_padded(grid)
    columns, decimal = read_columns(grid, wanted, as_text, notation)
    again = []
    for index, column in columns.items():
        if not column.texts and (index in padded or kinds.may_be_compact_dates(column)):
            again.append(index)
    if again:
        # Their values stay as pandas read them, which is what the rest of the file has shown.
        with_point = Notation(decimal=".", missing=notation.missing)
        with_texts, _ = read_columns(grid, wanted=again, as_text=again, notation=with_point)
        columns |= with_texts
    return columns, decimal


def cached_grid(
    path: Path,
    options: TableOptions,
    context: gpurun.Context,
    coding: int,
    notes: list[str],
    training: Grid | None = None,
) -> Grid:
    """Reads a table once for all seeds. Each seed gets its notes.

    The test table is read by what the `training` table has shown.
    """
    reading = Reading.for_training(options.reading, context)
    parts = None
    if training:
        reading = training.reading
        parts = training.parts
    key = (path, coding, reading)
    if key not in context.cache:
        context.cache[key] = _read_grid(path, options, coding, reading, parts)
    cached: tuple[Grid, list[str]] = context.cache[key]
    grid, grid_notes = cached
    notes += grid_notes
    return grid


def _read_grid(
    path: Path, options: TableOptions, coding: int, reading: Reading, parts: headers.Parts | None
) -> tuple[Grid, list[str]]:
    csv_lines = None
    if path is _FRAME:
        csv_lines = frames.frame_lines(path, options.frame, bool(options.header), options.decimal)
    sheet = None
    if path == options.path:
        sheet = options.sheet
    notes: list[str] = []
    grid = read_grid(
        path,
        [*options.targets, *(options.features or ())],
        notes,
        reading=reading,
        header=int(options.header),
        parts=parts,
        delimiter=options.delimiter,
        encoding=options.encoding,
        sheet=sheet,
        decimal=options.decimal,
        coding=coding,
        csv_lines=csv_lines,
    )
    return grid, notes


def _refuse_more_header(grid: Grid, options: TableOptions) -> None:
    missing = Notation(missing=options.missing).empty_keys
    count = headers.count_rows_below(grid.names, grid.rows, missing)
    if count:
        raise TableError(
            f"{grid.origin}, line {wording.some(grid.lines[:count])} looks like more of the "
            f"header, which begins at line {grid.header_lines[0]}.",
            f"Set dataset.header = {count + 1}, or to 1 if that is data.",
        )


def _named_kinds(grid: Grid, targets: list[int], options: TableOptions) -> dict[int, kinds.Kind]:
    named: dict[int, kinds.Kind] = {}
    for name in options.categories:
        named[grid.find(name, "dataset.categories")] = "categories"
    for name in options.dates or ():
        index = grid.find(name, "dataset.dates")
        if index in targets or named.get(index) == "categories":
            raise gpurun.InputError(
                f"{name!r} is also a target or a category.", key="dataset.dates"
            )
        named[index] = "dates"
    return named


def _candidates(
    grid: Grid, targets: list[int], options: TableOptions
) -> tuple[list[int], list[str]]:
    """Returns the columns that may be inputs, and what notes call those that have no name."""
    ignored = set(targets)
    for name in options.ignore:
        if name in grid.names:
            ignored.update(index for index, other in enumerate(grid.names) if other == name)
        else:
            ignored.add(grid.find(name, "dataset.ignore"))

    if options.features:
        chosen = [grid.find(name, "dataset.features") for name in options.features]
        for index in targets:
            if index in chosen:
                name = grid.names[index]
                raise gpurun.InputError(f"dataset.features includes the target, {name!r}.")
        return [index for index in dict.fromkeys(chosen) if index not in ignored], []

    chosen = []
    unnamed = []
    for index, name in enumerate(grid.names):
        if index in ignored:
            continue
        if _UNNAMED.fullmatch(name):
            unnamed.append(f"column {index + 1}")
        else:
            # Finding it refuses a name that two columns have.
            chosen.append(grid.find(name, "dataset.features"))
    return chosen, unnamed


def _find_earlier_features(
    earlier: Sequence[features.State],
    grid: Grid,
    candidates: list[int],
    named_kinds: dict[int, kinds.Kind],
) -> tuple[dict[int, features.State] | None, str | None]:
    """Returns an earlier run's features by column; or else why this table cannot give them."""
    found = {}
    missing = []
    for feature in earlier:
        name = feature["name"]
        index = grid.get(name)
        if index is None or index not in candidates:
            missing.append(name)
            continue
        earlier_kind = features.kind_of(feature)
        kind = named_kinds.get(index, earlier_kind)
        if kind != earlier_kind:
            return None, f"{name!r} held {earlier_kind}, and is now in dataset.{kind}."
        found[index] = feature
    if missing:
        return None, f"the input columns of {grid.origin} lack {wording.some(missing)}."
    return found, None
