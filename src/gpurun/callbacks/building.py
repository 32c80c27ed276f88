"""Builds the callbacks that an experiment names, and the core's that follow a metric."""

from collections.abc import Collection, Sequence

from gpurun.callbacks.dispatch import HOOKS, Named, overrides
from gpurun.callbacks.monitors import (
    EarlyStop,
    MetricMonitor,
    PlateauHistory,
    ReduceOnPlateau,
    selectable,
)
from gpurun.config.experiment import Experiment
from gpurun.config.parts import Part
from gpurun.contract.callback import Callback
from gpurun.contract.errors import InputError, suggest
from gpurun.contract.messages import warn
from gpurun.evaluation.metrics import Metric
from gpurun.optim.learner import Learner
from gpurun.optim.schedules import Schedule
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


def make_monitors(
    experiment: Experiment, learner: Learner, splits: Collection[str], metrics: Sequence[Metric]
) -> tuple[EarlyStop | None, ReduceOnPlateau | PlateauHistory | None]:
    """Builds early stopping, and what feeds a plateau scheduler, where the run has them."""
    early_stop = None
    wanted = experiment.train.early_stop
    if experiment.trains and wanted:
        name, direction = _followed("train.early_stop.metric", wanted.metric, splits, metrics)
        early_stop = EarlyStop(MetricMonitor(name, direction), wanted.patience)
    return early_stop, _plateau(experiment, learner.optimizer.schedule, splits, metrics)


def _followed(
    key: str, wanted: str, splits: Collection[str], metrics: Sequence[Metric]
) -> tuple[str, str]:
    """Returns the metric to steer by, and its direction. A fold leaves that to other rows."""
    name, direction = selectable(key, wanted, splits, metrics)
    if "stopping" in splits and name.startswith("validation_"):
        name = name.replace("validation_", "stopping_", 1)
    return name, direction


def _plateau(
    experiment: Experiment,
    schedule: Schedule | None,
    splits: Collection[str],
    metrics: Sequence[Metric],
) -> ReduceOnPlateau | PlateauHistory | None:
    def watched(name: str | None) -> tuple[str, str]:
        usual = "validation_loss" if "validation" in splits else "train_loss"
        return _followed("scheduler.metric", name or usual, splits, metrics)

    if schedule and schedule.plateau:
        name, direction = watched(schedule.plateau.options.metric)
        monitor = MetricMonitor(name, direction, ReduceOnPlateau.MARGIN)
        return ReduceOnPlateau(monitor, schedule.plateau)
    if isinstance(schedule, Replayed) and schedule.watches_a_metric:
        name, direction = watched(experiment.scheduling.metric)
        if schedule.scheduler.mode != direction:
            raise InputError(f'for {name}, it must be "{direction}"', key="scheduler.mode")
        return PlateauHistory(name, schedule.scores)
    if experiment.scheduling.metric:
        raise InputError("only a ReduceLROnPlateau follows a metric", key="scheduler.metric")
    return None
