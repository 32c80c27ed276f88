"""The core's callbacks that steer a run by a metric. None may come from the test rows."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpurun.callbacks.run_view import RunView
from gpurun.config.experiment import Experiment
from gpurun.config.settings import Train
from gpurun.contract.callback import Callback, Run
from gpurun.contract.errors import InputError, suggest
from gpurun.evaluation.metrics import Metric
from gpurun.model.state import copy_of_weights
from gpurun.optim.schedules import Plateau
from gpurun.store.records import Metrics


class Score(NamedTuple):
    """A number to choose by."""

    name: str
    """As the run records it."""
    direction: str
    key: str
    """The setting that names it."""
    is_logged: bool = False
    """A step or a callback is to log it, which only the training will show."""


@dataclass(frozen=True, kw_only=True)
class Scores:
    """The numbers that a run can be steered or ranked by."""

    experiment: Experiment
    splits: Collection[str]
    """Those that are evaluated."""
    metrics: Sequence[Metric]
    scalars: Sequence[str]
    """What the objective returns beside its loss."""

    def choose(self, table: str, wanted: str, direction: str | None) -> Score:
        """Checks the `metric` and the `direction` of a table, such as train.early_stop."""
        key = f"{table}.metric"
        if re.match(r"test[\W_]", wanted):
            rest = re.sub(r"\W", "_", wanted[len("test_") :])
            problem = f"choosing by test_{rest} would spoil the test rows. Use validation_{rest}."
            raise InputError(problem, key=key)
        name = self._evaluated_name(wanted)
        if not name:
            self._check_logged(wanted, direction, key)
        elif name != "train_loss" and "validation" not in self.splits:
            raise InputError(f"{name} needs {self._what_validation_lacks()}", key=key)
        known = self.direction_of(wanted)
        if known and direction and known != direction:
            problem = f'for {name}, it must be "{known}". Remove it, or name another metric.'
            raise InputError(problem, key=f"{table}.direction")
        direction = direction or known
        if not direction:
            problem = f'give {name or wanted} a direction: "max" or "min", whichever is better'
            raise InputError(problem, key=f"{table}.direction")
        return Score(name or wanted, direction, key, is_logged=not name)

    def _what_validation_lacks(self) -> str:
        if not self.experiment.has_data:
            return "a data set. Name train_loss, or a number from a step or a callback."
        if not self.experiment.is_scored:
            return "a train.loss or train.objective beside the step function."
        return "validation rows. Set train.validation = 0.1."

    def direction_of(self, wanted: str) -> str | None:
        """Returns the direction that a loss or a metric comes with."""
        return self._directions.get(self._evaluated_name(wanted) or "")

    @cached_property
    def _directions(self) -> dict[str, str | None]:
        directions: dict[str, str | None] = {"train_loss": "min", "validation_loss": "min"}
        for name in self.scalars:
            directions[f"validation_{name}"] = None
        for metric in self.metrics:
            directions[f"validation_{metric.name}"] = metric.direction
        return directions

    def _evaluated_name(self, wanted: str) -> str | None:
        """Returns the full name of a number that gpurun computes, and None for any other."""
        for name in (wanted, re.sub(r"\W", "_", wanted)):
            for full_name in (name, f"validation_{name}"):
                if full_name in self._directions:
                    return full_name
        return None

    def _check_logged(self, name: str, direction: str | None, key: str) -> None:
        """Refuses a name that nothing can log, or that looks like a slip of the pen."""
        experiment = self.experiment
        has_own_step = experiment.objective or experiment.step_function
        is_from_a_step = has_own_step and name.startswith("train_")
        if is_from_a_step or (experiment.callbacks and direction):
            return
        problem = f"there is no metric {name!r}. {suggest(name, self._directions)}"
        if has_own_step:
            returned = name.removeprefix("validation_")
            problem += f" If the training steps return {returned!r}, write train_{returned}."
        if experiment.callbacks:
            problem += ' If a callback logs it, set `direction` to "max" or "min".'
        raise InputError(problem, key=key)


class MetricMonitor:
    """Follows one metric from evaluation to evaluation."""

    best: float
    stale_scorings: int
    """How many evaluations have passed since the best."""

    def __init__(self, metric: str, direction: str, margin: float = 0.0) -> None:
        """Follows a metric whose best is its "min" or its "max".

        `margin` is the share by which a value must beat the best.
        """
        self.metric = metric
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
        value = metrics.get(self.metric)
        if value is None:
            return False
        to_beat = self._sign * self.best
        if math.isfinite(self.best):
            to_beat += self._margin * abs(self.best)
        return self._sign * value > to_beat

    def update(self, metrics: Mapping[str, float | None]) -> bool:
        """Takes in an evaluation, and returns whether it is the best. A null does not count."""
        if self.is_beaten_by(metrics):
            self.best = metrics[self.metric] or 0.0
            self.stale_scorings = 0
            return True
        if metrics.get(self.metric) is not None:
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
class RankedBy(Callback):
    """Tells a sweep's trial which number it is ranked by, so that no test row goes into that."""

    metric: str

    def on_start(self, run: Run) -> None:
        assert isinstance(run, RunView)
        run.chosen_by[self.metric] = "sweep.metric"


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
