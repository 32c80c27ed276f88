"""The one training loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gpurun.contract.errors import InputError
from gpurun.contract.messages import warn
from gpurun.evaluation.evaluator import Evaluation
from gpurun.model.state import copy_of_weights, go_back_to
from gpurun.optim.progress import diverged, means
from gpurun.store.records import Metrics
from gpurun.training.training import Training

# Their losses are all held until the last of them is taken.
_MOST_QUIET_STEPS = 1000


class Event(NamedTuple):
    """One finished step. Between events the state is whole: it can be saved, or left."""

    step: int
    epoch: int
    metrics: Metrics
    """Empty unless the step was logged or ended an evaluated epoch."""


def fit(training: Training, evaluates: bool = True) -> Iterator[Event]:
    """Trains from wherever the progress stands. To stop early, stop iterating."""
    progress = training.progress
    callbacks = training.callbacks
    timetable = training.timetable
    optimizers = training.learner.optimizers
    training.start()
    while not training.is_done:
        # A resumed run may owe the evaluation that it failed in, and then takes no step first.
        metrics = progress.unscored
        if metrics is None:
            metrics = _step(training)
            if timetable.is_scoring_due(progress.step) or training.took_last_step:
                training.losses.settle()
                if optimizers.scheduled:
                    metrics |= optimizers.rates
                if evaluates:
                    progress.unscored = metrics | callbacks.run.logged_scalars
        if progress.unscored is not None:
            metrics = metrics | evaluate(training)
        yield Event(progress.step, callbacks.run.epoch, metrics)
        callbacks.raise_failure()


def _step(training: Training) -> Metrics:
    """Takes one step, and returns what is to be logged for it."""
    learner = training.learner
    progress = training.progress
    step = progress.step
    if learner.carried and training.timetable.ends_epoch(step):
        learner.carried.values.clear()
    for optimizer in learner.optimizers.scheduled:
        optimizer.follow(step)
    restarts_means = _restarts_train_means(training, step)
    training.losses.add(training.engine.step(step), restarts_means)
    metrics: Metrics = {}
    if _logs_losses(training, step):
        training.losses.settle()
        metrics = means("recent", progress.recent) | learner.optimizers.rates
        progress.recent = {}
    elif _logs_warm_up(training, step):
        metrics = learner.optimizers.rates
    if training.callbacks.follow_steps:
        training.callbacks.call("on_step")
    return metrics


def _restarts_train_means(training: Training, step: int) -> bool:
    """Whether the train_ metrics begin again at this step, which is counted from 0."""
    timetable = training.timetable
    if timetable.every_steps:
        return timetable.is_scoring_due(step)
    return timetable.ends_epoch(step)


def _logs_losses(training: Training, step: int) -> bool:
    return (step + 1) % training.experiment.train.log_every_steps == 0


def _logs_warm_up(training: Training, step: int) -> bool:
    """Whether the step is at an end of the warm-up. A plot would otherwise miss a short one."""
    warmup_steps = training.experiment.scheduling.warmup_steps
    return bool(warmup_steps) and step in (0, warmup_steps)


class QuietSteps(NamedTuple):
    """Steps in a row at which `fit` would only update the weights and add up the losses."""

    steps: range
    rows: list[int]
    restarts_means: list[bool]


def next_quiet_steps(training: Training) -> QuietSteps:
    """Finds the steps before the next one that is logged, evaluated or watched, or is the last.

    A stack takes them for all its seeds at once, and hands each its losses. `fit` must then take
    a step before the run is saved, since only that brings the learning rates up to date.
    """
    source = training.batch_source
    first = training.progress.step
    is_watched = training.callbacks.follow_steps or training.learner.carried
    is_stepping = not training.took_last_step and training.progress.unscored is None
    end = first
    if is_stepping and source.is_regular and not is_watched:
        while end - first < _MOST_QUIET_STEPS and _is_quiet(training, end):
            end += 1
    steps = range(first, end)
    return QuietSteps(
        steps=steps,
        rows=[source.rows(step) for step in steps],
        restarts_means=[_restarts_train_means(training, step) for step in steps],
    )


def _is_quiet(training: Training, step: int) -> bool:
    timetable = training.timetable
    is_evaluated = timetable.is_scoring_due(step + 1) or timetable.is_over(step + 1)
    return not (is_evaluated or _logs_losses(training, step) or _logs_warm_up(training, step))


def evaluate(training: Training) -> Metrics:
    """Scores the splits that are due, and lets the callbacks act on the result."""
    progress = training.progress
    callbacks = training.callbacks
    is_first = not progress.metrics
    train_metrics = means("train", progress.epoch)
    progress.metrics = progress.metrics | train_metrics
    # An extra evaluation after the last step must not steer the run, or extending the run would
    # change it.
    is_regular = training.timetable.is_scoring_due(progress.step)
    is_test_due = callbacks.run.epoch % training.experiment.train.evaluate_every_epochs == 0
    early_stop = training.early_stop if is_regular else None
    with _timed(training):
        with callbacks.scoring():
            metrics = train_metrics | score(training, is_test_due or training.took_last_step)
            progress.metrics = metrics
            progress.unscored = None
            _call_and_keep_logged(training, "on_scored")
            awaits_score = early_stop and early_stop.monitor.metric not in progress.metrics
            if early_stop and not awaits_score:
                early_stop.on_evaluation(callbacks.run)
        logged = _call_and_keep_logged(training, "on_evaluation")
        _check_followed(training, logged, is_first)
        if early_stop and awaits_score:
            early_stop.on_evaluation(callbacks.run)
        if is_regular:
            callbacks.call_core("on_evaluation")
    if early_stop and early_stop.step == progress.step:
        early_stop.metrics |= logged
    return metrics


def _check_followed(training: Training, logged: Metrics, is_first: bool) -> None:
    """Refuses to steer by a number that is missing, or is not of the weights that would be kept.

    `logged` is what on_evaluation has logged.
    """
    callbacks = training.callbacks
    for name, key in callbacks.run.chosen_by.items():
        # The rate belongs to the live weights.
        if name in logged and callbacks.swap_weights and not key.startswith("scheduler"):
            raise InputError(
                f"on_evaluation logs {name} for the live weights, and the run keeps those that a "
                "callback such as ema swaps in. Rename that method to on_scored, which sees them.",
                key=key,
            )
    if not is_first or callbacks.has_failed:
        return
    for followed in training.followed:
        if followed.is_logged and followed.name not in training.progress.metrics:
            known = ", ".join(callbacks.run.metrics) or "none"
            raise InputError(
                f"the first evaluation has no {followed.name}. Its numbers are: {known}. A "
                "callback must log it in on_evaluation or on_scored; NaN skips an evaluation.",
                key=followed.key,
            )


def score(training: Training, with_test: bool = True) -> Metrics:
    """Evaluates the splits, and returns their metrics under names such as `test_loss`."""
    names = [name for name in training.splits if with_test or name != "test"]
    training.evaluations = {name: training.evaluator(training.splits[name]) for name in names}
    metrics: Metrics = {}
    for split, evaluation in training.evaluations.items():
        if evaluation.metrics.get("loss", 0) is None:
            finding = f"the {split} loss is not finite after step {training.progress.step}"
            raise diverged(finding, split=split)
        for name, value in evaluation.metrics.items():
            metrics[f"{split}_{name}"] = value
        _explain_nulls(training, split, evaluation)
    return metrics


def _explain_nulls(training: Training, split: str, evaluation: Evaluation) -> None:
    """Says once for each metric why it is null."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in evaluation.reasons.items():
        if f"{split}_{name}" not in training.null_metrics:
            by_reason.setdefault(reason, []).append(f"{split}_{name}")
    for reason, names in by_reason.items():
        training.null_metrics.update(names)
        warn(f"Null, and not used to stop or rank: {', '.join(names)}, since {reason}.")


@contextmanager
def final_weights(training: Training) -> Iterator[tuple[int, int] | None]:
    """Gives the model the weights that the run ends with, and the progress their metrics.

    Under early stopping, it yields their epoch and step.
    """
    progress = training.progress
    callbacks = training.callbacks
    early_stop = training.early_stop
    model = training.learner.model
    epoch_and_step = None
    final_copy = None
    is_scored = training.evaluations.keys() == training.splits.keys()
    with callbacks.scoring():
        if early_stop and early_stop.monitor.is_beaten_by(progress.metrics):
            epoch_and_step = (callbacks.run.epoch, progress.step)
        elif early_stop and early_stop.weights:
            epoch_and_step = (early_stop.epoch, early_stop.step)
            go_back_to(model, early_stop.weights, "its best weights")
            progress.metrics = early_stop.metrics
            is_scored = False
        if not is_scored or callbacks.may_change_the_model:
            with _timed(training):
                progress.metrics = progress.metrics | score(training)
        for name, split in training.unseen.items():
            with _timed(training):
                found = training.evaluator(split)
            _explain_nulls(training, f"{name}_unseen", found)
            unseen = {f"{name}_unseen_{metric}": value for metric, value in found.metrics.items()}
            progress.metrics = progress.metrics | unseen
        yield epoch_and_step
        if callbacks.may_change_the_model:
            final_copy = copy_of_weights(model)
    callbacks.raise_failure()
    if final_copy:
        # on_finish sees the run's result, whatever `scoring` has swapped back.
        go_back_to(model, final_copy, "its final weights")
    _call_and_keep_logged(training, "on_finish")


def _call_and_keep_logged(training: Training, hook: str) -> Metrics:
    """Calls a hook, and returns the numbers that it logs, which also join the run's metrics."""
    run = training.callbacks.run
    logged_before = run.logged_scalars
    run.logged_scalars = {}
    training.callbacks.call_named(hook)
    logged = run.logged_scalars
    if any(followed.is_logged for followed in training.followed):
        # The ranks must steer alike, so all take the first one's numbers.
        logged = training.runtime.ranks.gather(logged)[0]
    run.logged_scalars = logged_before | logged
    training.progress.metrics = training.progress.metrics | logged
    return logged


@contextmanager
def _timed(training: Training) -> Iterator[None]:
    """Counts the time inside as the evaluations'."""
    began = training.runtime.device.clock()
    yield
    training.evaluate_seconds += training.runtime.device.clock() - began
