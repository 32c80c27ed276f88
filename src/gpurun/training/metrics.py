"""Metrics as sums and counts, so that batches and ranks add up to the whole split."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

Sums = dict[str, Tensor]

FOR_LABELS = ("accuracy", "balanced_accuracy", "macro_f1")
FOR_NUMBERS = ("mae", "rmse", "r2")
_LOWER_IS_BETTER = ("mae", "rmse")


@dataclass(frozen=True)
class Metric:
    name: str
    direction: str | None
    function: Callable[[Tensor, Tensor], object] | None = None
    """The user's `function(outputs, targets)`, called once with the whole split."""


def built_in(name: str) -> Metric:
    name = name.replace("-", "_")
    return Metric(name, "min" if name in _LOWER_IS_BETTER else "max")


def label_sums(predicted: Tensor, target: Tensor, counted: Tensor, classes: int) -> Sums:
    predicted, target, counted = (
        predicted.flatten(),
        (target * counted).flatten(),
        counted.flatten(),
    )

    def count(labels: Tensor, included: Tensor) -> Tensor:
        # bincount and a boolean index would each wait for the device.
        return labels.new_zeros(classes).scatter_add_(0, labels, included.long())

    return {
        "support": count(target, counted),
        "predicted": count(predicted, counted),
        "hits": count(target, counted & (predicted == target)),
    }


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
    if "support" in sums:
        support, predicted, hits = (sums[key].double() for key in ("support", "predicted", "hits"))
        return {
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
    return {}
