"""Computes a table's metrics without a model: by always giving the commonest class or the mean."""

import math

import torch
from torch import Tensor

from gpurun.contract.component import Options
from gpurun.contract.data import YES_OR_NO, DataInfo
from gpurun.evaluation import metrics
from gpurun.store.records import Metrics
from gpurun.training.training import Training

_COMPARED = (*metrics.FOR_LABELS, *metrics.FOR_NUMBERS)


def baseline(training: Training) -> Metrics | None:
    """Returns the built-in metrics of that answer on the reported split, if the data is a table."""
    info = training.setup.info
    train = training.batch_source.split
    split_name = training.reported_split
    has_columns = info.task in ("regression", "multi-label")
    has_plain_target = has_columns or (info.task != "other" and not info.target_shape)
    is_table = training.loaded.data.tabular and train.is_in_memory
    if not (split_name and has_plain_target and is_table):
        return None
    split = training.splits[split_name]
    targets = split.targets.double()
    if has_columns:
        targets = targets.reshape(len(split), -1)
    outputs = _constant_outputs(info, trained=train.targets.double(), scored=targets)
    found: Metrics = {}
    for metric in training.evaluator.metrics:
        component_name = metric.name.replace("_", "-")
        if not metric.function and component_name in _COMPARED:
            value = metrics.build(component_name, Options(), info)(outputs, targets)
            is_defined = metric.name not in training.evaluations[split_name].reasons
            name = f"{split_name}_{metric.name}"
            found[name] = value if is_defined and math.isfinite(value) else None
    return found or None


def _constant_outputs(info: DataInfo, *, trained: Tensor, scored: Tensor) -> Tensor:
    """Returns, for each scored target, the output that the trained targets alone suggest."""
    if info.task == "regression":
        return trained.reshape(len(trained), -1).mean(0).expand_as(scored)
    if info.task in YES_OR_NO:
        # As a logit, this is positive if most of the labels are 1.
        return (trained.mean(0) - 0.5).expand_as(scored)
    counts = torch.bincount(trained[trained >= 0].long(), minlength=info.outputs)
    return counts.double().expand(len(scored), -1)
