"""The core's losses. The engines know them by their type."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from gpurun.contract.component import Options
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.training.splits import Split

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
            return F.nll_loss(output, target, weights, ignore_index=ignored)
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
        raise InputError(f"train.loss.class_weights: {len(wanted)} numbers, {classes} classes")
    return replace(loss, class_weights=weights.to(like.dtype).to(like.device))
