"""How a data set holds rows out: for testing, and for a fold of a cross-validation.

A run stores the rows that were drawn, and a resume reads them back. A run that stored none draws
them again, so changing a draw would move its rows.
"""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gpurun.contract.errors import InputError

Array = NDArray[Any]


class Mask(NamedTuple):
    """Which of some rows are held out, in the form that a run stores."""

    rows: int
    bits: str
    """One for each row, packed and in base 64."""

    @classmethod
    def of(cls, is_held_out: Array) -> "Mask":
        return cls(len(is_held_out), base64.b64encode(np.packbits(is_held_out).tobytes()).decode())

    def unpacked(self) -> Array:
        packed = np.frombuffer(base64.b64decode(self.bits), np.uint8)
        return np.unpackbits(packed, count=self.rows).astype(bool)


class HeldOutLog:
    """Records each draw of held-out rows in turn, or gives back those of a stored run."""

    def __init__(self, stored: Sequence[Mask] = ()) -> None:
        self._stored = stored
        self.masks: list[Mask] = []

    def recall_or_draw(self, rows: int, draw: Callable[[], Array]) -> Array:
        turn = len(self.masks)
        # With another number of rows the data has changed, which its fingerprint will show.
        if turn < len(self._stored) and self._stored[turn].rows == rows:
            is_held_out = self._stored[turn].unpacked()
        else:
            is_held_out = draw()
        self.masks.append(Mask.of(is_held_out))
        return is_held_out


class DrawingContext(Protocol):
    """What `hold_out` uses of a data set's Context."""

    @property
    def seed(self) -> int: ...

    @property
    def _held_out(self) -> HeldOutLog | None: ...


def hold_out(
    targets: Array, fraction: float, context: DrawingContext, notes: list[str]
) -> dict[str, Array]:
    """Returns the row numbers of "train" and, if it gets any, "test", each in the original order.

    Integer targets are classes: each gives its share, and keeps at least one row for training.
    """
    rows = len(targets)
    log = context._held_out or HeldOutLog()
    is_test = log.recall_or_draw(rows, lambda: _draw_test_rows(targets, fraction, context))
    if not is_test.any():
        if fraction:
            notes.append("There are too few rows to set any aside for testing.")
        return {"train": np.arange(rows)}
    how = ", stratified by class" if _are_classes(targets) else ""
    notes.append(
        f"Set {is_test.sum():,} of {rows:,} rows aside for testing{how} (dataset.test_fraction)."
    )
    return {"train": np.flatnonzero(~is_test), "test": np.flatnonzero(is_test)}


def _draw_test_rows(targets: Array, fraction: float, context: DrawingContext) -> Array:
    rows = len(targets)
    strata = targets if _are_classes(targets) else np.zeros(rows, np.int64)
    counts = np.bincount(strata)
    # Rounding the running total keeps the overall share right when classes are small.
    quotas = np.diff(np.floor(np.cumsum(counts) * fraction + 0.5), prepend=0)
    quotas = np.minimum(quotas, np.maximum(counts - 1, 0))
    is_test = np.zeros(rows, bool)
    # Otherwise the seed is left unread, so that a sweep's seeds share the data.
    if quotas.any():
        order = _shuffled_within(strata, context.seed, b"test")
        rank_in_stratum = np.arange(rows) - np.repeat(np.cumsum(counts) - counts, counts)
        is_test[order] = rank_in_stratum < np.repeat(quotas, counts)
    return is_test


@dataclass(frozen=True, kw_only=True)
class Fold:
    """One of the `count` parts that cross-validation cuts the training rows into."""

    index: int
    count: int
    seed: int
    _held_out: HeldOutLog | None = field(default=None, compare=False, repr=False)

    def validates(self, targets: Array) -> Array:
        """Says for each training row whether it is in this fold. Classes are spread evenly."""
        rows = len(targets)
        if rows < self.count:
            problem = f"{rows} training rows cannot make {self.count} folds"
            raise InputError(problem, key="train.folds")
        log = self._held_out or HeldOutLog()
        return log.recall_or_draw(rows, lambda: self._draw(targets))

    def _draw(self, targets: Array) -> Array:
        strata = np.zeros(len(targets))
        if _are_classes(targets) and targets.ndim == 1:
            strata = targets
        order = _shuffled_within(strata, self.seed, b"fold")
        is_in_fold = np.zeros(len(targets), bool)
        is_in_fold[order[self.index :: self.count]] = True
        return is_in_fold


def _are_classes(targets: Array) -> bool:
    return targets.dtype.kind == "i"


def _shuffled_within(strata: Array, seed: int, purpose: bytes) -> Array:
    """Returns the row numbers sorted by stratum, and shuffled within each."""
    # NumPy promises a stable stream for the raw bits, and not for shuffle.
    lots = np.random.PCG64([seed % 2**64, *purpose]).random_raw(len(strata))
    return np.lexsort((lots, strata))
