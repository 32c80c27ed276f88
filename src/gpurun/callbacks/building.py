"""Builds the callbacks that an experiment names, and the core's that follow a metric."""

from typing import NamedTuple

from gpurun.callbacks.dispatch import HOOKS, Named, overrides
from gpurun.callbacks.monitors import (
    EarlyStop,
    MetricMonitor,
    PlateauHistory,
    ReduceOnPlateau,
    Score,
    Scores,
)
from gpurun.config.experiment import Experiment
from gpurun.config.parts import Part
from gpurun.contract.callback import Callback
from gpurun.contract.errors import InputError, suggest
from gpurun.contract.messages import warn
from gpurun.optim.learner import Learner
from gpurun.optim.torch_schedulers import Replayed


def make_callback(part: Part) -> Named:
    callback = part.build()
    if not isinstance(callback, Callback):
        problem = f"{part.name} gave {callback!r:.60}, not a gpurun.Callback"
        raise InputError(problem, key="callbacks")
    if overrides(callback, "state_dict") != overrides(callback, "load_state_dict"):
        problem = f"{part.name} needs both state_dict and load_state_dict"
        raise InputError(problem, key="callbacks")
    for name in dir(type(callback)):
        if name.startswith("on_") and name not in HOOKS:
            warn(f"gpurun never calls {name} of the callback {part.name}. {suggest(name, HOOKS)}")
    return Named(part.name, callback, is_users=bool(part.code))


class Monitors(NamedTuple):
    early_stop: EarlyStop | None
    plateau: ReduceOnPlateau | PlateauHistory | None
    followed: list[Score]


def make_monitors(experiment: Experiment, learner: Learner, scores: Scores) -> Monitors:
    """Builds early stopping, and what feeds a plateau scheduler, where the run has them."""
    followed = []

    def follow(table: str, wanted: str, direction: str | None) -> Score:
        followed.append(_apart_from_a_fold(scores.choose(table, wanted, direction), scores))
        return followed[-1]

    early_stop = None
    wanted = experiment.train.early_stop
    if experiment.trains and wanted:
        score = follow("train.early_stop", wanted.metric, wanted.direction)
        early_stop = EarlyStop(MetricMonitor(score.name, score.direction), wanted.patience)

    plateau: ReduceOnPlateau | PlateauHistory | None = None
    schedule = learner.optimizer.schedule
    usual = "validation_loss" if "validation" in scores.splits else "train_loss"
    if schedule and schedule.plateau:
        options = schedule.plateau.options
        score = follow("scheduler", options.metric or usual, options.direction)
        monitor = MetricMonitor(score.name, score.direction, ReduceOnPlateau.MARGIN)
        plateau = ReduceOnPlateau(monitor, schedule.plateau)
    elif isinstance(schedule, Replayed) and schedule.watches_a_metric:
        name = experiment.scheduling.metric or usual
        direction = _mode(experiment, schedule.scheduler.mode, name, scores.direction_of(name))
        plateau = PlateauHistory(follow("scheduler", name, direction).name, schedule.scores)
    elif experiment.scheduling.metric:
        raise InputError("only a ReduceLROnPlateau follows a metric", key="scheduler.metric")
    return Monitors(early_stop, plateau, followed)


def _mode(experiment: Experiment, mode: str, name: str, known: str | None) -> str:
    """Checks the `mode` of a ReduceLROnPlateau, which is its word for the direction."""
    if known and mode != known:
        raise InputError(f'for {name}, it must be "{known}"', key="scheduler.mode")
    scheduler = experiment.scheduler
    assert scheduler
    if not known and scheduler.name.startswith("torch.") and "mode" not in scheduler.arguments:
        raise InputError(f'for {name}, write out "max" or "min"', key="scheduler.mode")
    return mode


def _apart_from_a_fold(score: Score, scores: Scores) -> Score:
    """Leaves the steering to other rows than a fold's, which must only score."""
    if score.name.startswith("train_") or not scores.experiment.train.folds:
        return score
    if score.is_logged:
        raise InputError(
            f"a callback's {score.name} cannot steer a fold, whose rows must only score. Compute "
            "it in a metric or an objective, or cross-validate without steering by it.",
            key=score.key,
        )
    if "stopping" not in scores.splits:
        return score
    return score._replace(name=score.name.replace("validation_", "stopping_", 1))
