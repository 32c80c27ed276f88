"""What a table's metrics would be without a model: by the commonest class, or the mean."""

import math

import torch

from gpurun.contract.component import Options
from gpurun.evaluation import metrics
from gpurun.store.records import Metrics
from gpurun.training.training import Training

_COMPARED = (*metrics.FOR_LABELS, *metrics.FOR_NUMBERS)


def baseline(training: Training) -> Metrics | None:
    info, train, name = training.setup.info, training.batch_source.split, training.reported_split
    is_plain = info.task == "regression" or (info.task != "other" and not info.target_shape)
    if not (name and is_plain and training.loaded.data.tabular and train.is_in_memory):
        return None
    split = training.splits[name]
    trained, scored = train.targets.double(), split.targets.double()
    if info.task == "regression":
        scored = scored.reshape(len(split), -1)
        answer = trained.reshape(len(trained), -1).mean(0).expand_as(scored)
    elif info.task == "binary":
        answer = (trained.mean() - 0.5).expand_as(scored)
    else:
        counts = torch.bincount(trained[trained >= 0].long(), minlength=info.outputs)
        answer = counts.double().expand(len(scored), -1)
    found: Metrics = {}
    for metric in training.evaluator.metrics:
        if not metric.function and (core := metric.name.replace("_", "-")) in _COMPARED:
            value = metrics.build(core, Options(), info)(answer, scored)
            found[f"{name}_{metric.name}"] = value if math.isfinite(value) else None
    return found or None
