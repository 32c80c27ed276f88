"""Settles what an experiment leaves to its data: the loss, and what is monitored."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from gpurun.callbacks.monitors import (
    EarlyStop,
    MetricMonitor,
    PlateauHistory,
    ReduceOnPlateau,
    selectable,
)
from gpurun.components.registry import Registry
from gpurun.config.experiment import Experiment
from gpurun.config.parts import Part
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.data.splits import LoadedData
from gpurun.evaluation.metrics import Metric
from gpurun.model.losses import DEFAULT_LOSSES
from gpurun.optim.learner import Learner
from gpurun.optim.schedules import Schedule
from gpurun.optim.torch_schedulers import Replayed
from gpurun.setup import task
from gpurun.start_from.weights import EarlierRun

_MANY_CLASSES = 20
_FEW_ROWS_A_CLASS = 10


def settle(
    experiment: Experiment,
    registry: Registry,
    loaded: LoadedData,
    earlier: EarlierRun | None,
    note: Callable[[str], None],
) -> tuple[Experiment, DataInfo]:
    """Fills in the loss, which may depend on the data, and the folder that start_from means."""
    if earlier and earlier.is_resumed:
        earlier = None
    if earlier and not Path(experiment.start_from or "").is_file():
        experiment = replace(experiment, start_from=str(earlier.folder.path))
    model, loss = experiment.model.component, experiment.loss
    by_objective = (
        experiment.objective or (model.objective and not loss) or not experiment.is_scored
    )
    if earlier and not (experiment.trains or by_objective or loss):
        loss = earlier.loss(registry, note)
    if model.loss and not (loss or by_objective):
        loss = Part.with_defaults(registry, "loss", model.loss)
    info = task.describe(loaded.data, loaded.splits, loss)
    tasks = {info.task, earlier.info.task} if earlier and not (loss or by_objective) else None
    if (
        earlier
        and tasks == {"binary", "classification"}
        and info.outputs + earlier.info.outputs == 3
    ):
        # Two classes, for which that run's loss chose between one output and two.
        loss = earlier.loss(registry, note)
        info = task.describe(loaded.data, loaded.splits, loss)
    stream = loaded.splits["train"].stream
    is_counted = info.task == "classification" and not info.classes and not by_objective
    if stream and stream.surveyed != stream.length and is_counted:
        items = "batches" if loaded.splits["train"].has_whole_batches else "rows"
        note(
            f"The data is taken to have {info.outputs:,} classes, though only the stream's first "
            f"{stream.surveyed:,} {items} were read. If it has more, list them in a gpurun.Data's "
            "`classes`."
        )
    rows = len(loaded.splits["train"])
    is_sparse = info.outputs > max(_MANY_CLASSES, rows / _FEW_ROWS_A_CLASS)
    if is_counted and is_sparse and not (loss or stream or loaded.data.task or info.target_shape):
        note(
            f"The whole-number targets are taken for {info.outputs:,} classes, in only {rows:,} "
            'rows. If they are amounts, set train.loss = "mse".'
        )
    if not by_objective:
        task.require_target(info, loaded.splits["train"])
        loss = loss or Part.with_defaults(registry, "loss", DEFAULT_LOSSES[info.task])
    return replace(experiment, loss=loss), info


def monitors(
    experiment: Experiment, learner: Learner, splits: Collection[str], metrics: Sequence[Metric]
) -> tuple[EarlyStop | None, ReduceOnPlateau | PlateauHistory | None]:
    early_stop = None
    if experiment.trains and (wanted := experiment.train.early_stop):
        metric = selectable("train.early_stop.metric", wanted.metric, splits, metrics)
        early_stop = EarlyStop(MetricMonitor(*metric), wanted.patience)
    return early_stop, _plateau(experiment, learner.optimizer.schedule, splits, metrics)


def _plateau(
    experiment: Experiment,
    schedule: Schedule | None,
    splits: Collection[str],
    metrics: Sequence[Metric],
) -> ReduceOnPlateau | PlateauHistory | None:
    def watched(name: str | None) -> tuple[str, str]:
        usual = "validation_loss" if "validation" in splits else "train_loss"
        return selectable("scheduler.metric", name or usual, splits, metrics)

    if schedule and (rate := schedule.plateau):
        monitor = MetricMonitor(*watched(rate.options.metric), ReduceOnPlateau.MARGIN)
        return ReduceOnPlateau(monitor, rate)
    if isinstance(schedule, Replayed) and schedule.watches_a_metric:
        name, direction = watched(experiment.scheduling.metric)
        if schedule.scheduler.mode != direction:
            raise InputError(f'for {name}, it must be "{direction}"', key="scheduler.mode")
        return PlateauHistory(name, schedule.scores)
    if experiment.scheduling.metric:
        raise InputError("only a ReduceLROnPlateau follows a metric", key="scheduler.metric")
    return None
