"""How far a run has come: its position, its running sums, and its best so far."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gpurun.contract.errors import RunError
from gpurun.training.feed import Feed

_MAX_UNREAD_STEPS = 1000


@dataclass
class Progress:
    """All JSON, since a checkpoint holds it."""

    step: int = 0
    recent: dict[str, list[float]] = field(default_factory=dict)
    """[sum, rows] of each training scalar since the last log line."""
    epoch: dict[str, list[float]] = field(default_factory=dict)
    """The same, over this epoch."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    """At the latest evaluation."""
    best: dict[str, list[float]] = field(default_factory=dict)
    """[value, epochs since] for each watch."""
    best_epoch: int = 0
    best_metrics: dict[str, float | None] = field(default_factory=dict)
    stopped_by: str | None = None


def diverged(what: str) -> RunError:
    return RunError(
        f"{what}. Lower optimizer.lr, set train.clip_norm, or look for huge values in the data."
    )


class Ledger:
    """Keeps the steps' losses on the device, and reads them in bulk."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._unread: list[Mapping[str, Tensor | float]] = []

    def add(self, scalars: Mapping[str, Tensor | float], progress: Progress) -> None:
        self._unread.append(scalars)
        progress.step += 1
        if len(self._unread) >= _MAX_UNREAD_STEPS:
            self.settle(progress)

    def settle(self, progress: Progress) -> None:
        """Sums go step by step, so that when they are read never changes a bit."""
        unread, self._unread = self._unread, []
        if not unread:
            return
        found: list[Any] = [value for scalars in unread for value in scalars.values()]
        if isinstance(found[0], Tensor):
            found = self._feed.ranks.sum(torch.stack(found)).tolist()
        values = iter(found)
        per_epoch, usual, last = self._feed.steps_per_epoch, self._feed.rows(0), self._feed.rows(-1)
        for step, scalars in enumerate(unread, progress.step - len(unread)):
            if step % per_epoch == 0:
                progress.epoch = {}
            rows = usual if (step + 1) % per_epoch else last
            for name in scalars:
                value = next(values)
                if name == "loss" and not math.isfinite(value):
                    raise diverged(f"the loss became {value} at step {step + 1}")
                for sums in (progress.recent, progress.epoch):
                    total, count = sums.get(name) or (0.0, 0)
                    sums[name] = [total + value * rows, count + rows]


def means(prefix: str, sums: Mapping[str, list[float]]) -> dict[str, float | None]:
    found = {f"{prefix}_{name}": total / count for name, (total, count) in sums.items()}
    return {name: value if math.isfinite(value) else None for name, value in found.items()}


@dataclass(frozen=True)
class Watch:
    """Follows one metric from epoch to epoch."""

    name: str
    metric: str
    direction: str
    patience: int
    margin: float = 0.0
    """The share by which a value must beat the best."""

    def stale_epochs(self, metrics: Mapping[str, float | None], progress: Progress) -> int:
        """Takes in an epoch's metrics. 0 means a new best."""
        value, sign = metrics.get(self.metric), 1 if self.direction == "max" else -1
        best = progress.best.setdefault(self.name, [-sign * math.inf, 0])
        needed = sign * best[0] + (self.margin * abs(best[0]) if math.isfinite(best[0]) else 0)
        if value is not None and sign * value > needed:
            best[:] = value, 0
        else:
            best[1] += 1
        return int(best[1])
