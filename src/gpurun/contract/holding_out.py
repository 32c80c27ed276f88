"""How a data set holds rows out: for testing, and for a fold of a cross-validation.

A run stores the rows that were drawn, and a resume reads them back.
"""

import base64
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from gpurun.contract.copies import Array, digest_rows, find_copies
from gpurun.contract.splitter import Splitter

Inputs = Array | tuple[Array, ...]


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

    def __init__(self, stored: Sequence[Mask] = (), has_old_rules: bool = False) -> None:
        self._stored = stored
        self._has_old_rules = has_old_rules
        self.masks: list[Mask] = []
        self.rows_digest: str | None = None
        """Of all the rows that `hold_out` was given."""

    def add_to_digest(self, targets: Array, inputs: Inputs | None) -> None:
        arrays = [targets]
        if isinstance(inputs, tuple):
            arrays += inputs
        elif inputs is not None:
            arrays.append(inputs)
        digest = hashlib.sha256((self.rows_digest or "").encode())
        for array in map(np.asarray, arrays):
            if array.dtype.kind == "O":
                digest.update(ascii(array.tolist()).encode())
            else:
                digest.update(digest_rows([array]).tobytes())
        self.rows_digest = digest.hexdigest()

    def splitter(
        self,
        targets: Array,
        times: ArrayLike | None,
        groups: ArrayLike | None,
        inputs: Inputs | None,
    ) -> Splitter:
        if self._has_old_rules:
            return Splitter.with_old_rules(targets)
        if inputs is None:
            return Splitter.of(targets, times=times, groups=groups)
        return Splitter.of(targets, times=times, groups=groups, copies=lambda: find_copies(inputs))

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
    targets: Array,
    fraction: float,
    context: DrawingContext,
    notes: list[str],
    *,
    times: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    inputs: Inputs | None = None,
) -> dict[str, Array]:
    """Returns the row numbers of "train" and, if it gets any, "test", each in the original order.

    With `times`, the latest rows are the test rows. Otherwise each of the `groups` stays on one
    side, or else the copies among the `inputs` do. Integer targets are classes, which keep their
    proportions. A sentence on the split is added to `notes`. The run stores the rows, so a resume
    gets the same.
    """
    rows = len(targets)
    log = context._held_out or HeldOutLog()
    splitter = log.splitter(targets, times, groups, inputs if fraction else None)
    log.add_to_digest(targets, inputs)
    # A seed that is left unread lets a sweep's seeds share the data.
    is_test = log.recall_or_draw(
        rows, lambda: splitter.share(fraction, lambda: context.seed, b"test")
    )
    if not is_test.any():
        if fraction:
            notes.append("There are too few rows to set any aside for testing.")
        return {"train": np.arange(rows)}
    count, how = splitter.describe(is_test)
    notes.append(f"Set {count} rows aside for testing{how} (dataset.test_fraction).")
    return {"train": np.flatnonzero(~is_test), "test": np.flatnonzero(is_test)}


@dataclass(frozen=True, kw_only=True)
class Fold:
    """One of the `count` parts that cross-validation cuts the training rows into."""

    index: int
    count: int
    seed: int
    _held_out: HeldOutLog | None = field(default=None, compare=False, repr=False)

    def validates(
        self,
        targets: Array,
        *,
        times: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        inputs: Inputs | None = None,
    ) -> Array:
        """Says for each training row whether it is in this fold, by the rules of `hold_out`.

        With `times` the folds go forward, so train only on the rows before this one's.
        """
        log = self._held_out or HeldOutLog()

        def draw() -> Array:
            splitter = log.splitter(targets, times, groups, inputs)
            return splitter.fold(self.index, self.count, self.seed)

        return log.recall_or_draw(len(targets), draw)
