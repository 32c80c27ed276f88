"""The one training loop."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from torch import Tensor

from gpurun.experiment.settings import Train
from gpurun.training.evaluation import Evaluation, Evaluator
from gpurun.training.feed import Feed
from gpurun.training.learner import Learner, load_weights
from gpurun.training.placement import Placement
from gpurun.training.progress import Ledger, Progress, Watch, diverged, means
from gpurun.training.splits import Split

Metrics = dict[str, float | None]


class Engine(Protocol):
    """A way to compute a step. It owns no state that a checkpoint would need."""

    name: str
    notes: list[str]

    def step(self, step: int) -> Mapping[str, Tensor | float]:
        """Update the learner with this step's batches. Returns the loss, and waits for no GPU."""


class Event(NamedTuple):
    """One finished step. Between events the state is whole: it can be saved, or left."""

    step: int
    epoch: int
    metrics: Metrics
    """Empty unless the step was logged or ended an evaluated epoch."""


@dataclass(kw_only=True)
class Training:
    settings: Train
    epochs: int
    placement: Placement
    learner: Learner
    feed: Feed
    engine: Engine
    evaluate: Evaluator
    splits: Mapping[str, Split]
    """The ones to score: validation and test, where the data has them."""
    plateau: Watch | None = None
    early_stop: Watch | None = None
    progress: Progress = field(default_factory=Progress)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    evaluations: dict[str, Evaluation] = field(default_factory=dict)
    evaluate_seconds: float = 0.0

    def __post_init__(self) -> None:
        self.ledger = Ledger(self.feed)

    @cached_property
    def total_steps(self) -> int:
        return self.epochs * self.feed.steps_per_epoch

    @property
    def is_done(self) -> bool:
        return self.progress.step >= self.total_steps or self.progress.stopped_by is not None


def fit(training: Training) -> Iterator[Event]:
    """Trains from wherever the progress stands. To stop early, stop iterating."""
    learner, progress, ledger = training.learner, training.progress, training.ledger
    per_epoch, log_every = training.feed.steps_per_epoch, training.settings.log_every_steps
    total_steps, step = training.total_steps, training.engine.step
    watched = training.plateau or training.early_stop
    scored_every = per_epoch * (1 if watched else training.settings.evaluate_every_epochs)
    learner.model.train()
    while progress.step < total_steps and not progress.stopped_by:
        learner.begin(progress.step)
        ledger.add(step(progress.step), progress)
        epoch = (progress.step - 1) // per_epoch + 1
        metrics: Metrics = {}
        if progress.step % log_every == 0:
            ledger.settle(progress)
            metrics = means("recent", progress.recent) | {"lr": learner.optimizer.lr}
            progress.recent = {}
        if progress.step % scored_every == 0 or progress.step == total_steps:
            metrics |= _end_epoch(training, epoch)
        yield Event(progress.step, epoch, metrics)


def _end_epoch(training: Training, epoch: int) -> Metrics:
    progress, plateau, early_stop = training.progress, training.plateau, training.early_stop
    due = epoch % training.settings.evaluate_every_epochs == 0 or epoch == training.epochs
    training.ledger.settle(progress)
    metrics = means("train", progress.epoch) | score(training, with_test=due)
    progress.metrics = metrics
    if plateau and plateau.stale_epochs(metrics, progress) > plateau.patience:
        training.learner.schedule.reductions += 1
        progress.best[plateau.name][1] = 0
    if early_stop:
        stale = early_stop.stale_epochs(metrics, progress)
        if stale == 0:
            weights = training.learner.model.state_dict()
            training.best_weights = {name: tensor.clone() for name, tensor in weights.items()}
            progress.best_epoch, progress.best_metrics = epoch, metrics
        elif stale >= early_stop.patience:
            progress.stopped_by = "early_stop"
    return metrics


def score(training: Training, with_test: bool = True) -> Metrics:
    began = training.placement.clock()
    names = [name for name in training.splits if with_test or name != "test"]
    training.evaluations = {name: training.evaluate(training.splits[name]) for name in names}
    training.evaluate_seconds += training.placement.clock() - began
    for name, evaluation in training.evaluations.items():
        if evaluation.metrics.get("loss", 0) is None:
            raise diverged(f"the {name} loss is not finite after step {training.progress.step}")
    return _named(training.evaluations)


def _named(evaluations: Mapping[str, Evaluation]) -> Metrics:
    each = evaluations.items()
    return {f"{split}_{name}": v for split, found in each for name, v in found.metrics.items()}


def conclude(training: Training) -> Metrics:
    """The run's final metrics. Under early stopping, the model gets its best weights back."""
    progress = training.progress
    if training.best_weights:
        load_weights(training.learner.model, training.best_weights, "its best weights")
        return progress.best_metrics | score(training)
    if training.evaluations.keys() != training.splits.keys():
        return progress.metrics | score(training)
    return progress.metrics | _named(training.evaluations)
