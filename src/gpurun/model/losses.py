"""The core's losses. The engines know them by their type."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpurun.contract.component import Options
from gpurun.contract.data import DataInfo, Task
from gpurun.contract.errors import InputError
from gpurun.data.kinds.split import Split

USUAL_IGNORED_LABEL = -100
"""The label that torch's losses skip unless told otherwise."""
# Those of torch's losses whose mean is over every value of the target.
_BY_VALUE = {
    nn.MSELoss: F.mse_loss,
    nn.L1Loss: F.l1_loss,
    nn.SmoothL1Loss: F.smooth_l1_loss,
    nn.HuberLoss: F.huber_loss,
    nn.BCELoss: F.binary_cross_entropy,
    nn.BCEWithLogitsLoss: F.binary_cross_entropy_with_logits,
}
DEFAULT_LOSSES = {
    "classification": "cross-entropy",
    "binary": "bce-with-logits",
    "multi-label": "bce-with-logits",
    "regression": "mse",
    "other": "mse",
}


@dataclass(frozen=True, kw_only=True)
class Loss:
    """A built-in loss, with torch's mean reduction."""

    name: str
    class_weights: Tensor | None = None
    label_smoothing: float = 0.0
    ignore_index: int | None = None

    def __call__(self, output: Tensor, target: Tensor) -> Tensor:
        weights = self.class_weights
        ignored = USUAL_IGNORED_LABEL if self.ignore_index is None else self.ignore_index
        if self.name == "cross-entropy":
            return F.cross_entropy(
                output, target, weights, ignore_index=ignored, label_smoothing=self.label_smoothing
            )
        if self.name == "nll":
            # The CPU's backward pass refuses pixels whose classes were moved from the last axis.
            return F.nll_loss(output.contiguous(), target, weights, ignore_index=ignored)
        if self.name == "bce-with-logits":
            if weights is not None:
                weights = torch.lerp(weights[0], weights[1], target)
            return F.binary_cross_entropy_with_logits(output, target, weights)
        if self.name == "mse":
            return F.mse_loss(output, target)
        return F.l1_loss(output, target)

    def count(self, target: Tensor) -> Tensor | int:
        """Returns what the mean divides by, so that means over several batches add up right."""
        weights = self.class_weights
        if self.name == "bce-with-logits":
            # Its mean divides by the number of targets, whatever their weights.
            weights = None
        if self.ignore_index is None:
            if weights is None:
                return target.numel()
            return weights[target.long()].sum()
        is_counted = target != self.ignore_index
        if weights is None:
            return is_counted.sum()
        labels = (target * is_counted).long()
        return (weights[labels] * is_counted).sum()


def is_over_labels(loss: object) -> bool:
    """Whether it is cross-entropy or nll, as the core or torch defines them."""
    if isinstance(loss, Loss):
        return loss.name in ("cross-entropy", "nll")
    if isinstance(loss, partial):
        return is_over_labels(loss.func)
    if isinstance(loss, nn.Module):
        return type(loss).forward in (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward)
    return loss is F.cross_entropy or loss is F.nll_loss


def counter_of(loss: object, task: Task) -> Callable[[Tensor], Tensor | int] | None:
    """Returns the `count` of a built-in loss, or of the one that averages as torch's does."""
    if isinstance(loss, Loss):
        return loss.count
    function = loss
    setting: Callable[[str, Any], Any] = partial(getattr, loss)
    if isinstance(loss, partial):
        function = loss.func
        setting = loss.keywords.get
    if setting("reduction", "mean") != "mean":
        return None
    if function in _BY_VALUE.values() or type(function) in _BY_VALUE:
        return torch.numel
    if not (is_over_labels(loss) and task == "classification"):
        return None
    ignored = setting("ignore_index", USUAL_IGNORED_LABEL)
    return Loss(name="nll", class_weights=setting("weight", None), ignore_index=ignored).count


def one_label_a_row(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Gives each token or pixel a row of its own, for a loss that `is_over_labels`.

    The output has its classes second. The loss is the same, but torch then computes it with
    another kernel: on CUDA, the one for more than two axes has no deterministic mean or sum.
    Anything but a label for each place is returned as it is, for torch to take or refuse.
    """
    if output.ndim <= 2 or target.shape != (output.shape[0], *output.shape[2:]):
        return output, target
    return output.movedim(1, -1).flatten(0, -2), target.flatten()


def build(name: str, options: Options, data: DataInfo) -> Loss:
    """Builds the loss without its class weights, which may need the rows: see `weighted`."""
    return Loss(name=name, **options.model_dump(exclude={"class_weights"}))


def weighted(
    loss: Loss, wanted: str | list[float], info: DataInfo, train: Split, like: Tensor
) -> Loss:
    """Returns the loss with its class weights. `like` has the run's device and type of float."""
    classes = info.outputs if info.task == "classification" else 2
    if wanted == "balanced":
        weights = _balanced_weights(train.targets, classes, loss.ignore_index)
    elif len(wanted) == classes:
        weights = torch.tensor(wanted, dtype=torch.float64)
    else:
        problem = f"{len(wanted)} numbers, {classes} classes"
        raise InputError(problem, key="train.loss.class_weights")
    return replace(loss, class_weights=weights.to(like.dtype).to(like.device))


def _balanced_weights(targets: Tensor, classes: int, ignored: int | None) -> Tensor:
    """Weighs each class by how rare it is. One that does not occur gets 1."""
    labels = targets.flatten().long()
    is_counted = (labels >= 0) & (labels < classes) & (labels != ignored)
    counts = torch.bincount(labels[is_counted], minlength=classes).double()
    return torch.where(counts > 0, counts.sum() / (counts.count_nonzero() * counts), 1.0)
