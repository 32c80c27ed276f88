"""The core's callbacks that steer a run by a metric. None may come from the test rows."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gpurun.config.settings import Train
from gpurun.contract.callback import Callback, Run
from gpurun.contract.errors import InputError, suggest
from gpurun.evaluation.metrics import Metric
from gpurun.model.state import copy_of_weights
from gpurun.optim.schedules import Plateau
from gpurun.store.records import Metrics


def selectable(
    key: str, wanted: str, splits: Collection[str], metrics: Sequence[Metric]
) -> tuple[str, str]:
    """Checks a metric to choose by, and returns its full name and its direction."""
    name = re.sub(r"\W", "_", wanted)
    if name == "train_loss":
        return name, "min"
    if name.startswith("test_"):
        raise InputError(
            f"choosing by {name} would spoil the test rows. "
            f"Use {name.replace('test_', 'validation_', 1)}.",
            key=key,
        )
    if not name.startswith("validation_"):
        name = f"validation_{name}"
    directions: dict[str, str | None] = {"validation_loss": "min"}
    for metric in metrics:
        directions[f"validation_{metric.name}"] = metric.direction
    if name not in directions:
        raise InputError(f"there is no metric {name!r}. {suggest(name, directions)}", key=key)
    if "validation" not in splits:
        raise InputError(f"{name} needs validation rows. Set train.validation = 0.1.", key=key)
    direction = directions[name]
    if not direction:
        raise InputError(f'give {name} a direction, "max" or "min", in train.metrics', key=key)
    return name, direction


class MetricMonitor:
    """Follows one metric from evaluation to evaluation."""

    best: float
    stale_scorings: int
    """How many evaluations have passed since the best."""

    def __init__(self, metric: str, direction: str, margin: float = 0.0) -> None:
        """Follows a metric whose best is its "min" or its "max".

        `margin` is the share by which a value must beat the best.
        """
        self._metric = metric
        self._margin = margin
        self._sign = 1 if direction == "max" else -1
        self.restore(None)

    def saved(self) -> list[Any]:
        return [self.best, self.stale_scorings]

    def restore(self, saved: Sequence[Any] | None) -> None:
        """Undoes `saved`, or with None starts afresh."""
        if saved:
            self.best, self.stale_scorings = saved
        else:
            self.best = -self._sign * math.inf
            self.stale_scorings = 0

    def is_beaten_by(self, metrics: Mapping[str, float | None]) -> bool:
        value = metrics.get(self._metric)
        if value is None:
            return False
        to_beat = self._sign * self.best
        if math.isfinite(self.best):
            to_beat += self._margin * abs(self.best)
        return self._sign * value > to_beat

    def update(self, metrics: Mapping[str, float | None]) -> bool:
        """Takes in an evaluation, and returns whether it is the best. A null does not count."""
        if self.is_beaten_by(metrics):
            self.best = metrics[self._metric] or 0.0
            self.stale_scorings = 0
            return True
        if metrics.get(self._metric) is not None:
            self.stale_scorings += 1
        return False


@dataclass
class EarlyStop(Callback):
    """Keeps the best evaluation's weights, and stops the run when none better comes."""

    monitor: MetricMonitor
    patience: int
    weights: dict[str, Tensor] = field(default_factory=dict)
    epoch: int = 0
    step: int = 0
    metrics: Metrics = field(default_factory=dict)

    def on_evaluation(self, run: Run) -> None:
        if self.monitor.update(run.metrics):
            self.weights = copy_of_weights(run.model)
            self.epoch = run.epoch
            self.step = run.step
            self.metrics = dict(run.metrics)
        elif self.monitor.stale_scorings >= self.patience:
            run.stop("early_stop")

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self.monitor.saved(),
            "weights": self.weights,
            "metrics": self.metrics,
            "epoch": self.epoch,
            "step": self.step,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.monitor.restore(state["best"])
        self.weights = state["weights"]
        self.metrics = state["metrics"]
        self.epoch = state["epoch"]
        # Older checkpoints have no step.
        self.step = state.get("step", 0)


@dataclass
class ReduceOnPlateau(Callback):
    """Tells the plateau scheduler when to lower the learning rate."""

    # As in torch's ReduceLROnPlateau.
    MARGIN = 1e-4

    monitor: MetricMonitor
    rate: Plateau

    def on_evaluation(self, run: Run) -> None:
        self.monitor.update(run.metrics)
        if self.monitor.stale_scorings > self.rate.options.patience_epochs:
            self.rate.reductions += 1
            self.monitor.stale_scorings = 0

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.monitor.saved(), "reductions": self.rate.reductions}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.monitor.restore(state["best"])
        self.rate.reductions = state["reductions"]


@dataclass
class PlateauHistory(Callback):
    """Keeps a metric's values for a scheduler that is stepped with them."""

    metric: str
    values: list[float]

    def on_evaluation(self, run: Run) -> None:
        value = run.metrics.get(self.metric)
        if value is not None:
            self.values.append(value)

    def state_dict(self) -> dict[str, Any]:
        return {"values": torch.tensor(self.values, dtype=torch.float64)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.values[:] = state["values"].tolist()


@dataclass
class Pruning(Callback):
    """Stops a trial that a search has no hope for."""

    is_hopeless: Callable[[int, Mapping[str, Any]], bool]
    train: Train

    def on_evaluation(self, run: Run) -> None:
        train = self.train
        if train.steps:
            goes_on = run.step < train.steps
        else:
            goes_on = run.finished_epochs < train.epochs
        counts_steps = train.steps or train.evaluate_every_steps
        point = run.step if counts_steps else run.epoch
        if goes_on and self.is_hopeless(point, run.metrics):
            run.stop("pruning")
