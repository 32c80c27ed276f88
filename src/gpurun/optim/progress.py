"""How far a run has come: its position and its running sums."""

import copy
import math
from collections.abc import Mapping, Sequence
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
    """All JSON, since a checkpoint holds it."""

    step: int = 0
    recent: dict[str, list[float]] = field(default_factory=dict)
    """[sum, rows] of each training scalar since the last log line."""
    epoch: dict[str, list[float]] = field(default_factory=dict)
    """The same, over this epoch; under train.evaluate_every_steps, since the last scoring."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    """At the latest evaluation."""
    stopped_by: str | None = None
    unscored: dict[str, float | None] | None = None
    """While a scoring is under way: what its step has logged so far."""

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({"unscored": None, **copy.deepcopy(state)})


class Diverged(RunError):
    """The state is worth less than the last checkpoint's."""


def diverged(what: str) -> Diverged:
    return Diverged(
        f"{what}. Lower optimizer.lr, set train.clip_norm, or look for huge values in the data."
    )


class LossBuffer:
    """Keeps the steps' losses on the device, and reads them in bulk."""

    def __init__(self, batch_source: BatchSource, progress: Progress) -> None:
        self._batch_source, self._progress = batch_source, progress
        self._unread: list[tuple[Mapping[str, Tensor | float], int, bool]] = []
        self._latest: Mapping[str, Tensor | float] = {}

    def add(self, scalars: Mapping[str, Tensor | float], is_first: bool = False) -> None:
        """With `is_first`, the sums for the train_ metrics begin again at this step."""
        self._unread.append((scalars, self._batch_source.rows(self._progress.step), is_first))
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
        """For the eye: it waits for the device, and among ranks it is this rank's."""
        loss = self._latest.get("loss")
        return None if loss is None else float(loss) * self._batch_source.ranks.size

    def settle(self) -> None:
        """Sums go step by step, so that when they are read never changes a bit."""
        unread, self._unread = self._unread, []
        found: list[Any] = [value for scalars, _, _ in unread for value in scalars.values()]
        if found and isinstance(found[0], Tensor):
            found = self._batch_source.ranks.sum(torch.stack(found)).tolist()
        values, progress = iter(found), self._progress
        for step, (scalars, rows, is_first) in enumerate(unread, progress.step - len(unread)):
            if is_first:
                progress.epoch = {}
            read = {name: next(values) for name in scalars}
            counted = rows * read.pop(COUNTED, 1)
            for name, value in read.items():
                if name == "loss" and not math.isfinite(value):
                    raise diverged(f"the loss became {value} at step {step + 1}")
                for sums in (progress.recent, progress.epoch):
                    total, count = sums.get(name) or (0.0, 0)
                    sums[name] = [total + value * rows, count + counted]


def means(prefix: str, sums: Mapping[str, list[float]]) -> dict[str, float | None]:
    found = {f"{prefix}_{name}": total / n if n else math.nan for name, (total, n) in sums.items()}
    return {name: value if math.isfinite(value) else None for name, value in found.items()}
