"""What a table's metrics would be without a model: by the commonest class, or the mean."""

import math

import torch

from gpurun.contract.component import Options
from gpurun.store.records import Metrics
from gpurun.training import metrics
from gpurun.training.batches import split_batch
from gpurun.training.splits import Split, TensorSplit
from gpurun.training.training import Training

_COMPARED = ("accuracy", "balanced-accuracy", "macro-f1", "auc", "mae", "rmse", "r2")


def baseline(training: Training) -> Metrics | None:
    info, train = training.info, training.batch_source.split
    name = next((name for name in ("test", "validation") if name in training.evaluations), None)
    is_plain = info.task == "regression" or (info.task != "other" and not info.target_shape)
    if not (name and is_plain and training.loaded.data.tabular and isinstance(train, TensorSplit)):
        return None
    trained, scored = _targets(train), _targets(training.splits[name])
    if info.task == "regression":
        scored = scored.reshape(len(scored), -1)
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


def _targets(split: Split) -> torch.Tensor:
    return torch.cat([split_batch(chunk)[1].cpu() for chunk in split.chunks(2**14)]).double()
