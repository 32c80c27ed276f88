"""The one training loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gpurun.model.state import copy_of_weights, load_weights
from gpurun.optim.progress import diverged, means
from gpurun.store.records import Metrics
from gpurun.training.training import Training


class Event(NamedTuple):
    """One finished step. Between events the state is whole: it can be saved, or left."""

    step: int
    epoch: int
    metrics: Metrics
    """Empty unless the step was logged or ended an evaluated epoch."""


def fit(training: Training, evaluates: bool = True) -> Iterator[Event]:
    """Trains from wherever the progress stands. To stop early, stop iterating."""
    progress, callbacks, timetable = training.progress, training.callbacks, training.timetable
    training.start()
    while not training.is_done:
        # Unless a resumed run owes the scoring that it failed in.
        if (metrics := progress.unscored) is None:
            metrics = _step(training)
            if timetable.is_scoring_due(progress.step) or training.took_last_step:
                training.losses.settle()
                if training.learner.optimizers.scheduled:
                    metrics |= training.learner.optimizers.rates
                progress.unscored = metrics | callbacks.run.logged_scalars if evaluates else None
        if progress.unscored is not None:
            metrics = metrics | evaluate(training)
        yield Event(progress.step, callbacks.run.epoch, metrics)
        callbacks.raise_failure()


def _step(training: Training) -> Metrics:
    learner, progress, timetable = training.learner, training.progress, training.timetable
    step, begins_epoch = progress.step, timetable.ends_epoch(progress.step)
    if begins_epoch and learner.carried:
        learner.carried.values.clear()
    for optimizer in learner.optimizers.scheduled:
        optimizer.follow(step)
    is_first = timetable.is_scoring_due(step) if timetable.every_steps else begins_epoch
    training.losses.add(training.engine.step(step), is_first)
    metrics: Metrics = {}
    if progress.step % training.experiment.train.log_every_steps == 0:
        training.losses.settle()
        metrics = means("recent", progress.recent) | learner.optimizers.rates
        progress.recent = {}
    elif (warmup := training.experiment.scheduling.warmup_steps) and step in (0, warmup):
        # Or a plot of the rate would miss a short warm-up.
        metrics = learner.optimizers.rates
    if training.callbacks.follow_steps:
        training.callbacks.call("on_step")
    return metrics


def evaluate(training: Training) -> Metrics:
    """Scores the splits that are due, and lets the callbacks act on the result."""
    progress, callbacks = training.progress, training.callbacks
    epoch, every = callbacks.run.epoch, training.experiment.train.evaluate_every_epochs
    trained = means("train", progress.epoch)
    progress.metrics = progress.metrics | trained
    # One more after the last step must not steer the run, or extending it would change it.
    is_due = training.timetable.is_scoring_due(progress.step)
    with _timed(training):
        with callbacks.scoring():
            with_test = epoch % every == 0 or training.took_last_step
            metrics = trained | score(training, with_test)
            progress.metrics, progress.unscored = metrics, None
            if is_due:
                callbacks.call_core("on_evaluation")
        logged = _call_and_keep_logged(training, "on_evaluation")
    if is_due and training.early_stop and training.early_stop.monitor.stale_scorings == 0:
        training.early_stop.metrics |= logged
    return metrics


def score(training: Training, with_test: bool = True) -> Metrics:
    names = [name for name in training.splits if with_test or name != "test"]
    training.evaluations = {name: training.evaluator(training.splits[name]) for name in names}
    for name, evaluation in training.evaluations.items():
        if evaluation.metrics.get("loss", 0) is None:
            raise diverged(f"the {name} loss is not finite after step {training.progress.step}")
    return {
        f"{split}_{name}": value
        for split, evaluation in training.evaluations.items()
        for name, value in evaluation.metrics.items()
    }


@contextmanager
def final_weights(training: Training) -> Iterator[tuple[int, int] | None]:
    """Inside, the model has the weights that the run ends with, and the progress their metrics.

    Under early stopping, it gives their epoch and step.
    """
    progress, best, model = training.progress, training.early_stop, training.learner.model
    kept = None
    is_scored = training.evaluations.keys() == training.splits.keys()
    with training.callbacks.scoring():
        if best and best.monitor.is_beaten_by(progress.metrics):
            kept = training.callbacks.run.epoch, progress.step
        elif best and best.weights:
            kept = best.epoch, best.step
            load_weights(model, best.weights, "its best weights")
            progress.metrics, is_scored = best.metrics, False
        if not is_scored or training.callbacks.may_change_the_model:
            with _timed(training):
                progress.metrics = progress.metrics | score(training)
        yield kept
        saved = copy_of_weights(model) if training.callbacks.may_change_the_model else None
    training.callbacks.raise_failure()
    if saved:
        # on_finish sees the run's result, whatever `scoring` has swapped back.
        load_weights(model, saved, "its final weights")
    _call_and_keep_logged(training, "on_finish")


def _call_and_keep_logged(training: Training, hook: str) -> Metrics:
    """Returns the numbers that the callbacks log, which also join the run's metrics."""
    run = training.callbacks.run
    earlier, run.logged_scalars = run.logged_scalars, {}
    training.callbacks.call_named(hook)
    logged, run.logged_scalars = run.logged_scalars, earlier | run.logged_scalars
    training.progress.metrics = training.progress.metrics | logged
    return logged


@contextmanager
def _timed(training: Training) -> Iterator[None]:
    began = training.runtime.device.clock()
    yield
    training.evaluate_seconds += training.runtime.device.clock() - began
