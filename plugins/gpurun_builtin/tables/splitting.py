"""Chooses what a table is split by: a column of times, a column of groups, or neither."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

import gpurun
from gpurun_builtin.common.types import Array
from gpurun_builtin.tables.columns import dates, groups
from gpurun_builtin.tables.columns.column import Column, Notation, read_columns
from gpurun_builtin.tables.grid.grid import Grid
from gpurun_builtin.tables.numerals import without_nan
from gpurun_builtin.tables.options import TableOptions
from gpurun_builtin.tables.parsing import Parsed

_FEWEST_ROWS_IN_ORDER = 10
_FEWEST_STEPS_WITHIN = 20
_MOST_ROWS_WITHIN = 20_000
# Logs have a few rows out of order, or without a date.
_MOST_EXCEPTIONS = 0.05
_NAMES_OF_TIMES = ("timestamp", "time", "date", "datetime", "day", "year")
_LAST_DAY_OF_A_MONTH = 31


@dataclass(frozen=True, kw_only=True)
class Choice:
    """What a table's rows are split by. With neither array, copies stay together."""

    note: str
    time_column: int | None = None
    group_column: int | None = None
    times: Array | None = None
    groups: Array | None = None

    def of_rows(self, rows: Array) -> "Choice":
        """Returns it with the times or the groups of only these rows."""
        times = None if self.times is None else self.times[rows]
        groups = None if self.groups is None else self.groups[rows]
        return replace(self, times=times, groups=groups)


@dataclass(frozen=True)
class Chooser:
    """Goes by the options, and then by all of the table's columns, be they inputs or not."""

    parsed: Parsed
    options: TableOptions
    test_grid: Grid | None

    def choose(self) -> Choice:
        choice = self._choose()
        unused = {"time": choice.time_column is None, "group": choice.group_column is None}
        for name, is_unused in unused.items():
            if is_unused and getattr(self.options, name):
                choice = replace(choice, note=f"{choice.note} dataset.{name} is not used.")
        return choice

    def _choose(self) -> Choice:
        """Follows dataset.split. Under "auto" it tries a time, then groups, and else chance."""
        options = self.options
        split = options.split
        if split == "random":
            note = "Split: at random, whatever rows belong together (dataset.split)."
            return Choice(note=note, groups=np.arange(len(self.parsed.grid.rows)))
        choice = None
        if split == "time" or (split == "auto" and options.time):
            choice = self._by_time()
        elif split == "auto" and not options.group:
            choice = self._by_time()
            if choice:
                choice = self._by_owner_of_the_target() or choice
        if not choice and split != "time":
            choice = self._by_group()
        if choice:
            return choice
        if split != "auto":
            problem = f'"{split}" needs a column: name it in dataset.{split}.'
            raise gpurun.InputError(problem, key="dataset.split")
        return Choice(
            note="Split: at random, but for copies of a row. To split by a column, set "
            "dataset.time or dataset.group."
        )

    @cached_property
    def _others(self) -> list[int]:
        """The columns that are no target."""
        targets = self.parsed.targets
        return [index for index in range(len(self.parsed.grid.names)) if index not in targets]

    @cached_property
    def _whole(self) -> Parsed:
        """The table with the columns that were left unread."""
        parsed = self.parsed
        unread = [index for index in self._others if index not in parsed.columns]
        if not unread:
            return parsed
        notation = Notation(decimal=parsed.decimal, missing=self.options.missing)
        columns, _ = read_columns(parsed.grid, unread, parsed.named_kinds, notation)
        return replace(parsed, columns=columns | parsed.columns)

    def _by_time(self) -> Choice | None:
        """Splits by dataset.time, or else by a date whose order the rows are in."""
        grid = self.parsed.grid
        if self.options.time:
            index = grid.find(self.options.time, "dataset.time")
            return self._time_choice(index, self._named_times(index), reason="")
        found = self._dates()
        columns = [self._whole.columns[index] for index in self._others]
        for index, seconds in found.items():
            if _is_in_order(seconds):
                return self._time_choice(index, seconds, ", whose order the rows are in")
        for index, seconds in found.items():
            series = _series_in_order(seconds, columns)
            if series:
                reason = f", whose order the rows of each {series.name!r} are in"
                return self._time_choice(index, seconds, reason)
        if self.options.split == "time" and len(found) == 1:
            [(index, seconds)] = found.items()
            return self._time_choice(index, seconds, reason="")
        return None

    def _time_choice(self, index: int, times: Array, reason: str) -> Choice:
        note = (
            f"Split: by the time in {self.parsed.grid.names[index]!r}{reason}, so a score is of "
            'later rows. dataset.split = "random" or "group" chooses another.'
        )
        return Choice(note=note, time_column=index, times=times)

    def _named_times(self, index: int) -> Array:
        """Reads the column that dataset.time names, which may also hold numbers such as years."""
        column = self._whole.columns[index]
        is_date = self._whole.kind(index, self.options) == "dates"
        if column.is_numeric and not is_date:
            return column.numbers()
        if not (is_date or dates.are_dates(column, self.options.date_format)):
            problem = f"{column.name!r} holds neither dates nor numbers."
            raise gpurun.InputError(problem, key="dataset.time")
        return dates.read(column, self.options.date_format).seconds

    def _dates(self) -> dict[int, Array]:
        """Returns the times of each column with a day, or a numbered time, in nearly all rows."""
        found = {}
        numbered = {}
        for index in self._others:
            column = self._whole.columns[index]
            if not column.texts or self._whole.kind(index, self.options) != "dates":
                if _numbers_times(column):
                    numbered[index] = column.values.astype(np.float64)
                continue
            # Fitting the inputs reports a wrong cell, and the other columns may have any.
            with suppress(gpurun.InputError):
                seconds = dates.read(column, self.options.date_format).seconds
                if _is_filled(seconds) and np.nanmax(np.abs(seconds)) >= 2 * dates.SECONDS_A_DAY:
                    found[index] = seconds
        return found | numbered

    def _by_group(self) -> Choice | None:
        grid = self.parsed.grid
        if self.options.group:
            index: int | None = grid.find(self.options.group, "dataset.group")
        else:
            likely = groups.likely_columns(grid, self._others)
            if self.options.split == "auto":
                likely = [index for index in likely if not self._is_shared_with_test(index)]
            way_out = (
                'Set dataset.split = "random" to score on known ones, or dataset.group to the one '
                "whose new values are to be scored."
            )
            index = groups.only_one(grid, likely, way_out)
        return None if index is None else self._group_choice(index)

    def _by_owner_of_the_target(self) -> Choice | None:
        """Splits by an id whose target never changes. Its later rows would only repeat that."""
        grid = self.parsed.grid
        targets = list(zip(*map(grid.texts, self.parsed.targets), strict=True))
        for index in groups.likely_columns(grid, self._others):
            is_owner = groups.determines(groups.of_rows(grid, index), targets)
            if is_owner and not self._is_shared_with_test(index):
                return self._group_choice(index)
        return None

    def _group_choice(self, index: int) -> Choice:
        grid = self.parsed.grid
        note = (
            f"Split: the rows of one {grid.names[index]!r} stay together, so a score is of new "
            'ones. dataset.split = "random" or "time" chooses another.'
        )
        return Choice(note=note, group_column=index, groups=np.array(groups.of_rows(grid, index)))

    def _is_shared_with_test(self, index: int) -> bool:
        """Whether most rows of `test_path` have a value of this column that training has."""
        grid = self.parsed.grid
        if not self.test_grid:
            return False
        in_test = self.test_grid.get(grid.names[index])
        if in_test is None:
            return False
        is_known = np.isin(groups.of_rows(self.test_grid, in_test), groups.of_rows(grid, index))
        return bool(is_known.mean() >= 0.5)


def _numbers_times(column: Column) -> bool:
    """Whether it is named as a time, and holds more than the hours or the days of a month."""
    if column.name.casefold() not in _NAMES_OF_TIMES or not _is_filled(column.values):
        return False
    return bool(np.nanmax(column.values) > _LAST_DAY_OF_A_MONTH)


def _is_filled(times: Array) -> bool:
    return bool(np.isnan(times).mean() <= _MOST_EXCEPTIONS)


def _is_in_order(seconds: Array) -> bool:
    known = without_nan(seconds)
    return len(known) >= _FEWEST_ROWS_IN_ORDER and _go_one_way(np.diff(known), fewest=2)


def _series_in_order(seconds: Array, columns: Sequence[Column]) -> Column | None:
    """Returns a column, such as a shop, within each of whose values the rows are in order."""
    seconds = seconds[:_MOST_ROWS_WITHIN]
    for column in columns:
        values = (column.codes if column.texts else column.values)[:_MOST_ROWS_WITHIN]
        order = np.argsort(values, kind="stable")
        is_within = values[order][1:] == values[order][:-1]
        steps = np.diff(seconds[order])[is_within]
        is_most_rows = len(steps) >= len(seconds) / 2
        if is_most_rows and _go_one_way(steps, fewest=_FEWEST_STEPS_WITHIN):
            return column
    return None


def _go_one_way(steps: Array, fewest: int) -> bool:
    """Whether at least so many steps change the time, and nearly all go forward, or all back."""
    forward = int((steps > 0).sum())
    back = int((steps < 0).sum())
    return forward + back >= fewest and min(forward, back) <= _MOST_EXCEPTIONS * (forward + back)
