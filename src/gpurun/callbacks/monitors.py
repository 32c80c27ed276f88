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
    """The full name and the direction of a metric to choose by."""
    name = re.sub(r"\W", "_", wanted)
    if name == "train_loss":
        return name, "min"
    if name.startswith("test_"):
        raise InputError(
            f"choosing by {name} would spoil the test rows. "
            f"Use {name.replace('test_', 'validation_', 1)}.",
            key=key,
        )
    name = name if name.startswith("validation_") else f"validation_{name}"
    directions = {"validation_loss": "min"} | {f"validation_{m.name}": m.direction for m in metrics}
    if name not in directions:
        raise InputError(f"there is no metric {name!r}. {suggest(name, directions)}", key=key)
    if "validation" not in splits:
        raise InputError(f"{name} needs validation rows. Set train.validation = 0.1.", key=key)
    if not (direction := directions[name]):
        raise InputError(f'give {name} a direction, "max" or "min", in train.metrics', key=key)
    return name, direction


class MetricMonitor:
    """Follows one metric from scoring to scoring."""

    best: float
    stale_scorings: int

    def __init__(self, metric: str, direction: str, margin: float = 0.0) -> None:
        """`margin` is the share by which a value must beat the best."""
        self._metric, self._margin = metric, margin
        self._sign = 1 if direction == "max" else -1
        self.restore(None)

    def restore(self, saved: Sequence[Any] | None) -> None:
        self.best, self.stale_scorings = saved or (-self._sign * math.inf, 0)

    def is_beaten_by(self, metrics: Mapping[str, float | None]) -> bool:
        value = metrics.get(self._metric)
        margin = self._margin * abs(self.best) if math.isfinite(self.best) else 0
        return value is not None and self._sign * value > self._sign * self.best + margin

    def update(self, metrics: Mapping[str, float | None]) -> None:
        if self.is_beaten_by(metrics):
            self.best, self.stale_scorings = metrics[self._metric] or 0.0, 0
        else:
            self.stale_scorings += 1


@dataclass
class EarlyStop(Callback):
    """Keeps the best scoring's weights, and stops the run when none better comes."""

    monitor: MetricMonitor
    patience: int
    weights: dict[str, Tensor] = field(default_factory=dict)
    epoch: int = 0
    step: int = 0
    metrics: Metrics = field(default_factory=dict)

    def on_evaluation(self, run: Run) -> None:
        self.monitor.update(run.metrics)
        if self.monitor.stale_scorings == 0:
            self.weights = copy_of_weights(run.model)
            self.epoch, self.step, self.metrics = run.epoch, run.step, dict(run.metrics)
        elif self.monitor.stale_scorings >= self.patience:
            run.stop("early_stop")

    def state_dict(self) -> dict[str, Any]:
        best = [self.monitor.best, self.monitor.stale_scorings]
        when = {"epoch": self.epoch, "step": self.step}
        return {"best": best, "weights": self.weights, "metrics": self.metrics, **when}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.monitor.restore(state["best"])
        self.weights, self.epoch, self.metrics = state["weights"], state["epoch"], state["metrics"]
        self.step = state.get("step", 0)


@dataclass
class ReduceOnPlateau(Callback):
    """Tells the plateau scheduler when to lower the rate."""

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
        best = [self.monitor.best, self.monitor.stale_scorings]
        return {"best": best, "reductions": self.rate.reductions}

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
        self.values.append(math.nan if value is None else value)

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
        goes_on = run.step < train.steps if train.steps else run.finished_epochs < train.epochs
        point = run.step if train.steps or train.evaluate_every_steps else run.epoch
        if goes_on and self.is_hopeless(point, run.metrics):
            run.stop("pruning")
