"""Metrics as sums and counts, so that batches and ranks add up to the whole split."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gpurun.contract.component import Options
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.model.decoding import Decoder

Sums = dict[str, Tensor]

FOR_LABELS = ("accuracy", "balanced-accuracy", "macro-f1", "auc")
_FOR_CLASSES = ("top-5-accuracy", "perplexity")
FOR_NUMBERS = ("mae", "rmse", "r2")
DEFAULT_METRICS = {
    "classification": FOR_LABELS[:1],
    "binary": FOR_LABELS[:1],
    "regression": FOR_NUMBERS,
    "other": (),
}


@dataclass(frozen=True)
class Metric:
    name: str
    direction: str | None
    function: Callable[[Tensor, Tensor], object] | None
    """Called once with the whole split. None for the core's, which add up batch by batch."""
    is_asked_for: bool = False


def build(name: str, options: Options, data: DataInfo) -> Callable[[Tensor, Tensor], float]:
    """The metric as a function of a whole split's logits or numbers, as a plugin's is."""
    has_labels = data.task in ("classification", "binary")
    suits = name in (FOR_LABELS if has_labels else FOR_NUMBERS)
    # Rows of tokens may have no target, since an objective shifts them itself.
    if not (suits or (name in _FOR_CLASSES and data.task in ("classification", "other"))):
        raise InputError(f"{name} does not suit a {data.task} task", key="train.metrics")

    def metric(outputs: Tensor, targets: Tensor) -> float:
        if name in _FOR_CLASSES:
            sums = class_sums(
                {name.replace("-", "_")}, outputs, targets.long(), targets >= 0, False
            )
        elif has_labels:
            decoder = Decoder(task=data.task, gives_probabilities=False)
            if name == "auc":
                return auc(**to_rank(decoder, outputs, targets.long(), targets >= 0))
            predicted = decoder.predictions(outputs)
            sums = label_sums(predicted, targets.long(), targets >= 0, max(2, data.outputs))
        else:
            sums = number_sums(outputs.double(), targets.double(), float(targets.mean()))
        return from_sums(sums)[name.replace("-", "_")]

    return metric


def label_sums(predicted: Tensor, target: Tensor, counted: Tensor, classes: int) -> Sums:
    target = (target * counted).flatten()
    predicted, counted = predicted.flatten(), counted.flatten()

    def count(labels: Tensor, included: Tensor) -> Tensor:
        # bincount and a boolean index would each wait for the device.
        return labels.new_zeros(classes).scatter_add_(0, labels, included.long())

    return {
        "support": count(target, counted),
        "predicted": count(predicted, counted),
        "hits": count(target, counted & (predicted == target)),
    }


def class_sums(
    wanted: Collection[str],
    output: Tensor,
    target: Tensor,
    counted: Tensor,
    are_probabilities: bool,
) -> Sums:
    """Only those that are `wanted`, since each takes a pass over every class's output."""
    labels, sums = (target * counted).unsqueeze(1), {}
    if "top_5_accuracy" in wanted:
        likeliest = output.topk(min(5, output.shape[1]), dim=1).indices
        sums["top_5_hits"] = ((likeliest == labels).any(1) & counted).sum()
    if "perplexity" in wanted:
        logs = output.log() if are_probabilities else output.log_softmax(1)
        sums["surprise"] = (
            -torch.where(counted, logs.gather(1, labels).squeeze(1), 0).double().sum()
        )
    return sums and sums | {"labels": counted.sum().double()}


def to_rank(decoder: Decoder, output: Tensor, target: Tensor, counted: Tensor) -> Sums:
    """What `auc` takes. It needs every row at once, so these are kept and not added up."""
    scores = output.double().reshape(len(output), -1)
    target, counted = target.reshape(len(output), -1), counted.reshape(len(output), -1)
    if decoder.task == "classification":
        if not decoder.gives_probabilities:
            scores = scores.log_softmax(1)
        target = (target == torch.arange(scores.shape[1], device=target.device)).long()
    return {"scores": scores, "truths": torch.where(counted, target, -1).to(torch.int8)}


def auc(scores: Tensor, truths: Tensor) -> float:
    """The mean over the columns of how often a 1 scores above a 0. A tie counts half."""
    areas = []
    for score, truth in zip(scores.T, truths.T, strict=True):
        ones, zeros = score[truth == 1], score[truth == 0].sort().values
        if len(ones) and len(zeros):
            below = sum(torch.searchsorted(zeros, ones, right=tie).sum() for tie in (False, True))
            areas.append(int(below) / (2 * len(ones) * len(zeros)))
    return sum(areas) / len(areas) if areas else math.nan


def number_sums(output: Tensor, target: Tensor, shift: float) -> Sums:
    """For each column. `shift` is near the targets, so that their variance keeps its digits."""
    error, centred = output - target, target - shift
    return {
        "count": torch.tensor(len(target)),
        "absolute": error.abs().sum(0),
        "squared": error.square().sum(0),
        "total": centred.sum(0),
        "total_squared": centred.square().sum(0),
    }


def from_sums(sums: Mapping[str, Tensor]) -> dict[str, float]:
    """Every built-in metric that the sums give. One that is undefined is NaN."""
    found = {}
    if "top_5_hits" in sums:
        found["top_5_accuracy"] = float(sums["top_5_hits"] / sums["labels"])
    if "surprise" in sums:
        found["perplexity"] = float((sums["surprise"] / sums["labels"]).exp())
    if "support" in sums:
        support, predicted, hits = (sums[key].double() for key in ("support", "predicted", "hits"))
        return found | {
            "accuracy": float(hits.sum() / support.sum()),
            "balanced_accuracy": float((hits / support).nanmean()),
            "macro_f1": float((2 * hits / (support + predicted)).nanmean()),
        }
    if "squared" in sums:
        count = sums["count"]
        variation = sums["total_squared"] - sums["total"].square() / count
        varies = bool((variation > 1e-12 * sums["total_squared"]).all())
        return {
            "mae": float(sums["absolute"].mean() / count),
            "rmse": math.sqrt(sums["squared"].mean() / count),
            "r2": float((1 - sums["squared"] / variation).mean()) if varies else math.nan,
        }
    return found
