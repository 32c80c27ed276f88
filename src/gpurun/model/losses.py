"""The core's losses. The engines know them by their type."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpurun.contract.component import Options
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.data.kinds.split import Split

DEFAULT_LOSSES = {
    "classification": "cross-entropy",
    "binary": "bce-with-logits",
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
        ignored = -100 if self.ignore_index is None else self.ignore_index
        if self.name == "cross-entropy":
            return F.cross_entropy(
                output, target, weights, ignore_index=ignored, label_smoothing=self.label_smoothing
            )
        if self.name == "nll":
            # The CPU's backward pass refuses pixels whose classes were moved from the last axis.
            return F.nll_loss(output.contiguous(), target, weights, ignore_index=ignored)
        if self.name == "bce-with-logits":
            each = None if weights is None else torch.lerp(weights[0], weights[1], target)
            return F.binary_cross_entropy_with_logits(output, target, each)
        return (F.mse_loss if self.name == "mse" else F.l1_loss)(output, target)

    def count(self, target: Tensor) -> Tensor | int:
        """What the mean divides by, so that means over several batches add up right."""
        weights = self.class_weights if self.name != "bce-with-logits" else None
        if self.ignore_index is None:
            return target.numel() if weights is None else weights[target.long()].sum()
        kept = target != self.ignore_index
        return kept.sum() if weights is None else (weights[(target * kept).long()] * kept).sum()


def is_over_labels(loss: object) -> bool:
    """Whether it is cross-entropy or nll, as the core or torch defines them."""
    if isinstance(loss, Loss):
        return loss.name in ("cross-entropy", "nll")
    if isinstance(loss, partial):
        return is_over_labels(loss.func)
    if isinstance(loss, nn.Module):
        return type(loss).forward in (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward)
    return loss is F.cross_entropy or loss is F.nll_loss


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
    """Without the class weights, which may need the rows: see `weighted`."""
    return Loss(name=name, **options.model_dump(exclude={"class_weights"}))


def weighted(
    loss: Loss, wanted: str | list[float], info: DataInfo, train: Split, like: Tensor
) -> Loss:
    """`like` has the run's device and type of float."""
    classes = info.outputs if info.task == "classification" else 2
    if wanted == "balanced":
        labels = train.targets.flatten().long()
        labels = labels[(labels >= 0) & (labels < classes) & (labels != loss.ignore_index)]
        counts = torch.bincount(labels, minlength=classes).double()
        weights = torch.where(counts > 0, counts.sum() / (counts.count_nonzero() * counts), 1.0)
    elif len(wanted) == classes:
        weights = torch.tensor(wanted, dtype=torch.float64)
    else:
        raise InputError(
            f"{len(wanted)} numbers, {classes} classes", key="train.loss.class_weights"
        )
    return replace(loss, class_weights=weights.to(like.dtype).to(like.device))
