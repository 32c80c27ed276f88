"""The one splitter. It draws test rows, validation rows and folds, and never parts a unit.

A unit is the rows of one time, of one group, or that are copies of each other. Otherwise each row
is a unit of its own.
"""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpurun.contract.copies import Array, numbered
from gpurun.contract.errors import InputError

Rule = Literal["time", "group", "copies", "random"]

_ANOTHER_SPLIT = 'Split by something else, as with a table\'s split = "random".'
_UNIT_NAMES = {"time": "times", "group": "groups", "copies": "different rows", "random": "rows"}


class _Classes(NamedTuple):
    """Which classes the units have: one entry for each pair, in the order of the classes."""

    classes: Array
    units: Array


@dataclass(frozen=True, kw_only=True, eq=False)
class Splitter:
    """Divides some rows by one rule."""

    rule: Rule
    units: Array
    """Each row's unit, from 0. Times are numbered from the earliest."""
    targets: Array
    """Integers are classes, and rows of booleans are several labels. Anything else is ignored."""
    covers_classes: bool = True
    """Whether a rare class gets a held-out row. Release 0.2.0 and earlier gave it none."""

    @classmethod
    def of(
        cls,
        targets: Array,
        *,
        times: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        copies: Callable[[], Array | None] = lambda: None,
    ) -> "Splitter":
        """Takes the first rule that applies. `copies` is called only if it is needed."""
        rows = len(targets)
        rule: Rule = "random"
        units = np.arange(rows)
        if times is not None:
            rule = "time"
            units = _ranks(_one_a_row("times", times, rows))
        elif groups is not None:
            units = numbered(_one_a_row("groups", groups, rows).tolist())
            if units.max() + 1 < rows:
                rule = "group"
        else:
            found = copies()
            if found is not None:
                rule = "copies"
                units = numbered(found.tolist())
        return cls(rule=rule, units=units, targets=targets)

    @classmethod
    def with_old_rules(cls, targets: Array) -> "Splitter":
        """Returns one that draws the test rows and the folds as release 0.2.0 did."""
        if targets.ndim > 1:
            targets = np.zeros(len(targets))
        return replace(cls.of(targets), covers_classes=False)

    def subset(self, is_kept: Array) -> "Splitter":
        _, units = np.unique(self.units[is_kept], return_inverse=True)
        return replace(self, units=units, targets=self.targets[is_kept])

    def describe(self, is_held_out: Array) -> tuple[str, str]:
        """Returns words for how many rows are held out, and a clause for how they were drawn."""
        count = f"{is_held_out.sum():,} of {len(is_held_out):,}"
        if self.rule == "time":
            return f"the latest {count}", ""
        if self.rule == "group":
            groups = len(np.unique(self.units[is_held_out]))
            return count, f", as {groups:,} of {len(self._sizes):,} groups"
        if self.rule == "copies":
            repeats = len(self.units) - len(self._sizes)
            return count, f", with each of the {repeats:,} copies on its original's side"
        if len(self._classes.classes):
            return count, ", stratified by class"
        return count, ""

    def share(self, fraction: float, seed: Callable[[], int], purpose: bytes) -> Array:
        """Marks about this share of the rows. `seed` is called only if something is drawn."""
        sizes = self._sizes
        is_held_out = np.zeros(len(sizes), bool)
        wanted = np.floor(fraction * len(self.units) + 0.5)
        if wanted and len(sizes) > 1:
            if self.rule == "time":
                is_held_out[self._first_of_the_latest(wanted) :] = True
            else:
                is_held_out = self._draw_units(fraction, self._lots(seed(), purpose))
        marks: Array = is_held_out[self.units]
        return marks

    def fold(self, index: int, count: int, seed: int) -> Array:
        """Marks the rows of one fold. Under times, the rows before the first fold are in none."""
        first = 1 if self.rule == "time" else 0
        units = len(self._sizes)
        if units < first + count:
            problem = f"{units} training {_UNIT_NAMES[self.rule]} cannot make {count} folds"
            if self.rule != "random":
                problem += f". {_ANOTHER_SPLIT}"
            raise InputError(problem, key="train.folds")
        marks: Array = self.parts(first + count, seed, b"fold") == first + index
        return marks

    def parts(self, count: int, seed: int, purpose: bytes) -> Array:
        """Returns each row's part, of so many that are alike. Times give successive stretches."""
        sizes = self._sizes
        if self.rule == "time":
            stretches: Array = self.units * count // len(sizes)
            return stretches
        order = np.lexsort((self._lots(seed, purpose), self._strata))
        parts = np.empty(len(sizes), np.int64)
        # Each unit joins the part that has the fewest rows of its stratum, and then of any.
        heap = [(0, 0, part) for part in range(count)]
        for stratum in np.split(order, 1 + np.flatnonzero(np.diff(self._strata[order]))):
            heap = sorted((0, total, part) for _, total, part in heap)
            for unit, size in zip(stratum.tolist(), sizes[stratum].tolist(), strict=True):
                of_stratum, total, part = heap[0]
                heapq.heapreplace(heap, (of_stratum + size, total + size, part))
                parts[unit] = part
        by_row: Array = parts[self.units]
        return by_row

    def is_after(self, is_marked: Array) -> Array:
        """Marks the rows that are later than all the marked ones. Only times have any."""
        if self.rule != "time":
            return np.zeros(len(self.units), bool)
        is_later: Array = self.units > self.units[is_marked].max()
        return is_later

    @cached_property
    def _sizes(self) -> Array:
        return np.bincount(self.units)

    @cached_property
    def _classes(self) -> _Classes:
        targets = self.targets
        rows = np.empty(0, np.int64)
        classes = np.empty(0, np.int64)
        if targets.dtype.kind == "i" and targets.ndim == 1:
            rows = np.arange(len(targets))
            _, classes = np.unique(targets, return_inverse=True)
        elif targets.dtype.kind == "b" and targets.ndim == 2:
            rows, classes = np.nonzero(targets)
        unit_count = len(self._sizes)
        pairs = np.unique(classes * unit_count + self.units[rows])
        return _Classes(*np.divmod(pairs, unit_count))

    @cached_property
    def _strata(self) -> Array:
        """Each unit's stratum: its rarest class, counted from 1, or 0 if it has none."""
        classes, units = self._classes
        rarest_first = np.argsort(np.bincount(classes)[classes], kind="stable")
        with_classes, first = np.unique(units[rarest_first], return_index=True)
        strata = np.zeros(len(self._sizes), np.int64)
        strata[with_classes] = 1 + classes[rarest_first][first]
        return strata

    def _first_of_the_latest(self, wanted: float) -> int:
        """Returns the time from which on there are most nearly so many rows."""
        rows_from = np.cumsum(self._sizes[::-1])[::-1]
        first = 1 + int(np.abs(rows_from[1:] - wanted).argmin())
        if rows_from[first] > max(len(self.units) / 2, 2 * wanted):
            raise InputError(
                f"{rows_from[first]:,} of {len(self.units):,} rows have the latest time, too many "
                f"to hold out. {_ANOTHER_SPLIT}",
                key="dataset",
            )
        return first

    def _lots(self, seed: int, purpose: bytes) -> Array:
        # NumPy promises a stable stream for the raw bits, and not for shuffle.
        lots: Array = np.random.PCG64([seed % 2**64, *purpose]).random_raw(len(self._sizes))
        return lots

    def _draw_units(self, fraction: float, lots: Array) -> Array:
        """Marks units in the order of their lots, until each stratum has given its share."""
        sizes = self._sizes
        strata = self._strata
        counts = np.bincount(strata, sizes)
        # Rounding the running total keeps the overall share right when classes are small.
        quotas = np.diff(np.floor(np.cumsum(counts) * fraction + 0.5), prepend=0)
        quotas = np.minimum(quotas, np.maximum(counts - 1, 0))[strata]
        # A unit that would far exceed its quota comes last, so that it does not block the others.
        is_too_large = sizes > 2 * quotas
        order = np.lexsort((lots, is_too_large, strata))
        # A unit is taken if, with its stratum's rows in this order, its middle is within the quota.
        stratum_starts = (np.cumsum(counts) - counts)[strata[order]]
        middles = np.cumsum(sizes[order]) - stratum_starts - sizes[order] / 2
        is_held_out = np.zeros(len(sizes), bool)
        is_held_out[order] = middles < quotas[order]
        if not self.covers_classes:
            return is_held_out
        self._cover_classes(is_held_out, lots)
        if not len(self._classes.classes) and is_held_out.all() == is_held_out.any():
            # A few large units have all fallen on one side.
            is_held_out[order[0]] = not is_held_out[order[0]]
        return is_held_out

    def _cover_classes(self, is_held_out: Array, lots: Array) -> None:
        """Moves units until each class is trained on, and is held out if a unit can be spared."""
        classes, units = self._classes
        totals = np.bincount(classes)
        starts = np.cumsum(totals) - totals
        by_unit = np.argsort(units, kind="stable")
        unit_starts = np.searchsorted(units[by_unit], np.arange(len(self._sizes) + 1))
        trained = np.bincount(classes[~is_held_out[units]], minlength=len(totals))

        def units_with(label: int) -> Array:
            found = units[starts[label] : starts[label] + totals[label]]
            by_lot: Array = found[np.argsort(lots[found])]
            return by_lot

        def classes_in(unit: int) -> Array:
            found: Array = classes[by_unit[unit_starts[unit] : unit_starts[unit + 1]]]
            return found

        for label in np.flatnonzero(totals).tolist():
            if not trained[label]:
                unit = units_with(label)[-1]
                is_held_out[unit] = False
                trained[classes_in(unit)] += 1
        for label in np.flatnonzero(totals > 1).tolist():
            if trained[label] < totals[label]:
                continue
            for unit in units_with(label):
                if (trained[classes_in(unit)] > 1).all():
                    is_held_out[unit] = True
                    trained[classes_in(unit)] -= 1
                    break


def _one_a_row(name: str, values: ArrayLike, rows: int) -> Array:
    array = np.asarray(values)
    if array.shape != (rows,):
        problem = f"`{name}` needs one value for each of the {rows:,} rows, not shape {array.shape}"
        raise InputError(problem, key="dataset")
    return array


def _ranks(times: Array) -> Array:
    """Numbers the distinct times from the earliest. A missing one counts as earlier than any."""
    if any(isinstance(time, str) for time in times[:100].tolist()):
        try:
            times = times.astype("datetime64[ms]")
        except ValueError as error:
            problem = f"`times` must be numbers, dates, or texts such as 2024-12-31: {error}"
            raise InputError(problem, key="dataset") from None
    is_known = times == times
    ranks = np.zeros(len(times), np.int64)
    try:
        _, known_ranks = np.unique(times[is_known], return_inverse=True)
    except TypeError as error:
        raise InputError(f"`times` cannot be put in order: {error}", key="dataset") from None
    ranks[is_known] = known_ranks + (not is_known.all())
    return ranks
