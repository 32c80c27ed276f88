"""Metrics as sums and counts, so that batches and ranks add up to the whole split."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gpurun.contract.component import Options
from gpurun.contract.data import YES_OR_NO, DataInfo, Task
from gpurun.contract.errors import InputError
from gpurun.model.decoding import Decoder, decoded_as

Sums = dict[str, Tensor]

FOR_LABELS = ("accuracy", "balanced-accuracy", "macro-f1", "auc")
_OVERLAPS = ("dice", "iou")
_FOR_CLASSES = ("top-5-accuracy", "perplexity")
FOR_NUMBERS = ("mae", "rmse", "r2")
BY_CLASS = ("balanced_accuracy", "macro_f1", "auc")
"""The means over the classes, by their recorded names."""
DEFAULT_METRICS = {
    "classification": FOR_LABELS[:1],
    "binary": FOR_LABELS[:1],
    "multi-label": ("accuracy", "macro-f1"),
    "regression": FOR_NUMBERS,
    "other": (),
}


@dataclass(frozen=True)
class Metric:
    """A metric that a run records."""

    name: str
    direction: str | None
    function: Callable[[Tensor, Tensor], object] | None
    """Called once with the whole split. None for the core's, which add up batch by batch."""
    is_asked_for: bool = False


def build(name: str, options: Options, data: DataInfo) -> Callable[[Tensor, Tensor], float]:
    """Builds the metric as a function of a whole split's logits or numbers, as a plugin's is."""
    if not _suits(name, data.task):
        raise InputError(f"{name} does not suit a {data.task} task", key="train.metrics")
    recorded_name = name.replace("-", "_")

    def metric(outputs: Tensor, targets: Tensor) -> float:
        if name in FOR_NUMBERS:
            sums = number_sums(outputs.double(), targets.double(), shift=float(targets.mean()))
            return from_sums(sums)[recorded_name]
        labels = targets.long()
        counted = targets >= 0
        if name in _FOR_CLASSES:
            sums = class_sums({recorded_name}, outputs, labels, counted, are_probabilities=False)
            return from_sums(sums)[recorded_name]
        decoder = Decoder(task=decoded_as(data.task), gives_probabilities=False)
        predicted = decoder.predictions(outputs)
        if data.task == "multi-label":
            sums = flag_sums(predicted, labels, counted)
        else:
            sums = label_sums(predicted, labels, counted, classes=max(2, data.outputs))
        if recorded_name in why_undefined(sums):
            return math.nan
        if name == "auc":
            return auc(**to_rank(decoder, outputs, labels, counted))
        return from_sums(sums)[recorded_name]

    return metric


def _suits(name: str, task: Task) -> bool:
    if name in _FOR_CLASSES:
        # Rows of tokens may have no target, since an objective shifts them itself.
        return task in ("classification", "other")
    if task in ("classification", *YES_OR_NO):
        return name in (*FOR_LABELS, *_OVERLAPS)
    return name in FOR_NUMBERS


def label_sums(predicted: Tensor, target: Tensor, counted: Tensor, classes: int) -> Sums:
    """Counts each class's labels, predictions and hits, at the places that are `counted`."""
    target = (target * counted).flatten()
    predicted = predicted.flatten()
    counted = counted.flatten()

    def count(labels: Tensor, included: Tensor) -> Tensor:
        # bincount and a boolean index would each wait for the device.
        return labels.new_zeros(classes).scatter_add_(0, labels, included.long())

    return {
        "support": count(target, counted),
        "predicted": count(predicted, counted),
        "hits": count(target, counted & (predicted == target)),
    }


def flag_sums(predicted: Tensor, target: Tensor, counted: Tensor) -> Sums:
    """Counts the same for each of several labels, and the rows in which all are right."""
    is_yes = counted & (target == 1)
    says_yes = counted & (predicted == 1)
    has_labels = counted.any(1)
    return {
        "support": is_yes.sum(0),
        "predicted": says_yes.sum(0),
        "hits": (is_yes & says_yes).sum(0),
        "counted": counted.sum(0),
        "right_rows": ((is_yes == says_yes).all(1) & has_labels).sum(),
        "rows": has_labels.sum(),
    }


def class_sums(
    wanted: Collection[str],
    output: Tensor,
    target: Tensor,
    counted: Tensor,
    are_probabilities: bool,
) -> Sums:
    """Returns the sums for top-5 accuracy and perplexity.

    Only those that are `wanted` are computed, since each takes a pass over every class's output.
    """
    labels = (target * counted).unsqueeze(1)
    sums = {}
    if "top_5_accuracy" in wanted:
        likeliest = output.topk(min(5, output.shape[1]), dim=1).indices
        is_hit = (likeliest == labels).any(1) & counted
        sums["top_5_hits"] = is_hit.sum()
    if "perplexity" in wanted:
        if are_probabilities:
            logs = output.log()
        else:
            logs = output.log_softmax(1)
        logs_of_labels = logs.gather(1, labels).squeeze(1)
        sums["surprise"] = -torch.where(counted, logs_of_labels, 0).double().sum()
    if sums:
        sums["labels"] = counted.sum().double()
    return sums


def to_rank(decoder: Decoder, output: Tensor, target: Tensor, counted: Tensor) -> Sums:
    """Returns the arguments of `auc`. It needs every row at once, so they are not added up."""
    rows = len(output)
    scores = output.double().reshape(rows, -1)
    target = target.reshape(rows, -1)
    counted = counted.reshape(rows, -1)
    if decoder.task == "classification":
        if not decoder.gives_probabilities:
            scores = scores.log_softmax(1)
        classes = torch.arange(scores.shape[1], device=target.device)
        target = (target == classes).long()
    truths = torch.where(counted, target, -1).to(torch.int8)
    return {"scores": scores, "truths": truths}


def auc(scores: Tensor, truths: Tensor) -> float:
    """Returns how often a 1 scores above a 0, as a mean over the columns. A tie counts half."""
    areas = []
    for score, truth in zip(scores.T, truths.T, strict=True):
        ones = score[truth == 1]
        zeros = score[truth == 0].sort().values
        if len(ones) and len(zeros):
            below = torch.searchsorted(zeros, ones).sum()
            below_or_tied = torch.searchsorted(zeros, ones, right=True).sum()
            areas.append(int(below + below_or_tied) / (2 * len(ones) * len(zeros)))
    if not areas:
        return math.nan
    return sum(areas) / len(areas)


def number_sums(output: Tensor, target: Tensor, shift: float) -> Sums:
    """Returns each column's sums for the regression metrics.

    `shift` is near the targets, so that their variance keeps its digits.
    """
    error = output - target
    centred = target - shift
    return {
        "count": torch.tensor(len(target)),
        "absolute": error.abs().sum(0),
        "squared": error.square().sum(0),
        "total": centred.sum(0),
        "total_squared": centred.square().sum(0),
    }


def from_sums(sums: Mapping[str, Tensor]) -> dict[str, float]:
    """Computes every built-in metric that the sums give. One that is undefined is NaN."""
    found = {}
    if "top_5_hits" in sums:
        found["top_5_accuracy"] = float(sums["top_5_hits"] / sums["labels"])
    if "surprise" in sums:
        found["perplexity"] = float((sums["surprise"] / sums["labels"]).exp())
    if "support" in sums:
        support = sums["support"].double()
        predicted = sums["predicted"].double()
        hits = sums["hits"].double()
        recalls = hits / support
        if "rows" in sums:
            found["accuracy"] = float(sums["right_rows"].double() / sums["rows"])
            specificities = 1 - (predicted - hits) / (sums["counted"] - support)
            recalls = (recalls + specificities) / 2
        else:
            found["accuracy"] = float(hits.sum() / support.sum())
        found["balanced_accuracy"] = float(recalls.nanmean())
        dice = 2 * hits / (support + predicted)
        iou = hits / (support + predicted - hits)
        found["macro_f1"] = float(dice.nanmean())
        # Of two classes, the first is the background.
        first = 1 if len(support) == 2 and "rows" not in sums else 0
        found["dice"] = float(dice[first:].nanmean())
        found["iou"] = float(iou[first:].nanmean())
    elif "squared" in sums:
        count = sums["count"]
        variation = sums["total_squared"] - sums["total"].square() / count
        varies = bool((variation > 1e-12 * sums["total_squared"]).all())
        found["mae"] = float(sums["absolute"].mean() / count)
        found["rmse"] = float((sums["squared"] / count).sqrt().mean())
        if varies:
            found["r2"] = float((1 - sums["squared"] / variation).mean())
        else:
            found["r2"] = math.nan
    return found


def why_undefined(sums: Sums, needed: Mapping[int, str] | None = None) -> dict[str, str]:
    """Returns the metrics that a split's targets leave undefined, each with the reason.

    A mean over the classes needs two, and all the `needed` ones, which are given with their names.
    """
    if "squared" in sums and math.isnan(from_sums(sums)["r2"]):
        return {"r2": "a target does not vary"}
    if "support" not in sums:
        return {}
    support = sums["support"]
    has_several_labels = "rows" in sums
    counted = sums["counted"] if has_several_labels else support
    if not counted.any():
        return dict.fromkeys(("accuracy", *BY_CLASS), "no label counts")
    absent = [name for label, name in (needed or {}).items() if not support[label]]
    if absent:
        others = f" or {len(absent) - 1:,} others" if len(absent) > 1 else ""
        return dict.fromkeys(BY_CLASS, f"no row has {absent[0]}{others}")
    if not has_several_labels:
        if support.count_nonzero() < 2:
            return dict.fromkeys(BY_CLASS, "all rows have the same class")
        return {}
    if not support.any():
        return dict.fromkeys(BY_CLASS, "no row has any label")
    if ((support == counted) & (support > 0)).any():
        return dict.fromkeys(("balanced_accuracy", "auc"), "one label is on every row")
    return {}
