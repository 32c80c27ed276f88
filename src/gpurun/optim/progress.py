"""Tracks how far a run has come: its step, and the running sums of its losses."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from gpurun.contract.errors import RunError
from gpurun.data.batch_source import BatchSource
from gpurun.model.objective import COUNTED

_MAX_UNREAD_STEPS = 1000


@dataclass
class Progress:
    """A run's position and sums. It is all JSON, since a checkpoint holds it."""

    step: int = 0
    recent: dict[str, list[float]] = field(default_factory=dict)
    """[sum, rows] of each training scalar since the last log line."""
    epoch: dict[str, list[float]] = field(default_factory=dict)
    """The same, over this epoch; under train.evaluate_every_steps, since the last evaluation."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    """The metrics of the latest evaluation."""
    stopped_by: str | None = None
    unscored: dict[str, float | None] | None = None
    """While an evaluation is under way: what its step has logged so far."""

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # An older checkpoint lacks it.
        self.unscored = None
        vars(self).update(copy.deepcopy(state))


class Diverged(RunError):
    """The loss or the weights are not finite, so the last checkpoint is worth more than they."""

    finding = ""
    step = 0
    """The training step that showed it, counted from 1. 0 if an evaluation did."""
    split = "train"


def diverged(finding: str, *, step: int = 0, split: str = "train") -> Diverged:
    """Returns the error for this finding, with advice."""
    error = Diverged(
        f"{finding}. Lower optimizer.lr, set train.clip_norm, or look for huge values in the data."
    )
    error.finding = finding
    error.step = step
    error.split = split
    return error


class LossBuffer:
    """Keeps the steps' losses on the device, and reads them in bulk."""

    def __init__(self, batch_source: BatchSource, progress: Progress) -> None:
        self._batch_source = batch_source
        self._progress = progress
        self._unread: list[tuple[Mapping[str, Tensor | float], int, bool]] = []
        """The scalars, the rows and the `is_first` of each step that is not in the sums yet."""
        self._latest: Mapping[str, Tensor | float] = {}

    def add(self, scalars: Mapping[str, Tensor | float], is_first: bool = False) -> None:
        """Keeps a step's scalars, and counts the step.

        With `is_first`, the sums for the train_ metrics begin again at this step.
        """
        rows = self._batch_source.rows(self._progress.step)
        self._unread.append((scalars, rows, is_first))
        self._latest = scalars
        self._progress.step += 1
        if len(self._unread) >= _MAX_UNREAD_STEPS:
            self.settle()

    def add_many(
        self, losses: Sequence[float], rows: Sequence[int], are_first: Sequence[bool]
    ) -> None:
        """Does what `add` would for each of these losses, with far less work for each.

        `rows` and `are_first` describe the same steps, and may go on beyond them.
        """
        if not all(map(math.isfinite, losses)):
            # The run then fails at the step where it would have.
            for loss, is_first in zip(losses, are_first, strict=False):
                self.add({"loss": loss}, is_first)
            return
        self.settle()
        progress = self._progress
        recent_total, recent_rows = progress.recent.get("loss") or (0.0, 0)
        epoch_total, epoch_rows = progress.epoch.get("loss") or (0.0, 0)
        for loss, count, is_first in zip(losses, rows, are_first, strict=False):
            if is_first:
                epoch_total = 0.0
                epoch_rows = 0
            recent_total += loss * count
            recent_rows += count
            epoch_total += loss * count
            epoch_rows += count
        progress.recent["loss"] = [recent_total, recent_rows]
        progress.epoch["loss"] = [epoch_total, epoch_rows]
        progress.step += len(losses)

    def latest(self) -> float | None:
        """Returns the last step's loss, only for display.

        It waits for the device, and among ranks it is this rank's.
        """
        loss = self._latest.get("loss")
        if loss is None:
            return None
        return float(loss) * self._batch_source.ranks.size

    def settle(self) -> None:
        """Reads the unread steps' scalars, and adds them to the progress's sums.

        The sums go step by step, so that when they are read never changes a bit.
        """
        unread = self._unread
        self._unread = []
        progress = self._progress
        values = iter(self._read(scalars for scalars, _, _ in unread))
        first_step = progress.step - len(unread)
        for step, (scalars, rows, is_first) in enumerate(unread, first_step):
            if is_first:
                progress.epoch = {}
            numbers = {name: next(values) for name in scalars}
            counted_rows = rows * numbers.pop(COUNTED, 1)
            for name, value in numbers.items():
                if name == "loss" and not math.isfinite(value):
                    raise diverged(f"the loss became {value} at step {step + 1}", step=step + 1)
                for sums in (progress.recent, progress.epoch):
                    total, count = sums.get(name) or (0.0, 0)
                    sums[name] = [total + value * rows, count + counted_rows]

    def _read(self, steps: Iterable[Mapping[str, Tensor | float]]) -> list[float]:
        """Returns these steps' scalars in order, summed over the ranks, with one wait for a GPU."""
        values: list[Any] = []
        for scalars in steps:
            values += scalars.values()
        if values and isinstance(values[0], Tensor):
            return self._batch_source.ranks.sum(torch.stack(values)).tolist()
        return values


def means(prefix: str, sums: Mapping[str, list[float]]) -> dict[str, float | None]:
    """Turns sums into means named `prefix_name`. One of no rows, or not finite, is None."""
    result: dict[str, float | None] = {}
    for name, (total, rows) in sums.items():
        mean = None
        if rows and math.isfinite(total / rows):
            mean = total / rows
        result[f"{prefix}_{name}"] = mean
    return result
