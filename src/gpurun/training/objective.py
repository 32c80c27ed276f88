"""Model + batch -> loss, and model output -> prediction."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpurun.contract.data import Task
from gpurun.contract.errors import InputError
from gpurun.training.batches import Batch, forward, parts
from gpurun.training.precision import Autocast, around_a_loss, can_widen, widened

DEFAULT_LOSSES = {
    "classification": "cross-entropy",
    "binary": "bce-with-logits",
    "regression": "mse",
    "other": "mse",
}


class Scored(NamedTuple):
    scalars: dict[str, Tensor]
    """The loss, and whatever else an objective logs."""
    output: Any
    target: Any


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


@dataclass(frozen=True, kw_only=True)
class Objective:
    task: Task
    loss: Callable[[Any, Any], Any] | None = None
    function: Callable[[nn.Module, Any], Any] | None = None
    """The user's or the model's own `objective(model, batch)`, in place of a loss."""
    ignored: int | None = None
    """The label that the loss skips, and so the metrics too."""

    @property
    def built_in(self) -> Loss | None:
        return self.loss if isinstance(self.loss, Loss) else None

    def __call__(self, model: nn.Module, data: Any, mixed: Autocast | None = None) -> Scored:
        if self.function:
            with around_a_loss(mixed) if mixed else nullcontext():
                return _unpack(self.function(model, data))
        inputs, target = parts(data)
        with mixed() if mixed else nullcontext():
            output = forward(model, inputs)
        if mixed and not can_widen(output):
            with around_a_loss(mixed):
                return self._compare(output, target)
        return self._compare(
            widened(output) if mixed or isinstance(output, Tensor) else output, target
        )

    def _compare(self, output: Any, target: Any) -> Scored:
        assert self.loss is not None
        if isinstance(output, Tensor) and isinstance(target, Tensor):
            fitted = align(self.task, output, target)
            if fitted is None and self.built_in:
                raise InputError(_misfit(self.task, output, target))
            target = target if fitted is None else fitted
        elif self.built_in:
            raise InputError(
                f"the model returns a {type(output).__name__}, and {self.built_in.name} needs one "
                "tensor. Name a train.objective that turns it into a loss."
            )
        return Scored({"loss": _scalar("the loss", self.loss(output, target))}, output, target)

    def count(self, batch: Batch) -> Tensor | int:
        loss = self.built_in
        return loss.count(parts(batch.data)[1]) if loss and batch.rows else batch.rows


def align(task: Task, output: Tensor, target: Tensor) -> Tensor | None:
    """The target in the form that the output calls for; None where torch would broadcast."""
    if task == "classification":
        if target.ndim == output.ndim > 1 and target.shape[1] == 1:
            target = target.squeeze(1)
        fits = output.ndim > 1 and target.shape == (output.shape[0], *output.shape[2:])
        return target.long() if fits else None
    if target.shape != output.shape:
        if target.numel() != output.numel() or (output.ndim and len(output) != len(target)):
            return None
        if output.ndim > 2 and output.squeeze().shape != target.squeeze().shape:
            return None
        target = target.reshape(output.shape)
    return target.to(output.dtype)


def _misfit(task: Task, output: Tensor, target: Tensor) -> str:
    shapes = (
        f"the model's output has shape {tuple(output.shape)} and the target {tuple(target.shape)}"
    )
    if task == "classification":
        wanted = ", ".join(map(str, (len(target), "classes", *target.shape[1:])))
        return f"{shapes}. For these labels it should be ({wanted})."
    return f"{shapes}. They must match, or the loss would broadcast one against the other."


def _unpack(returned: Any) -> Scored:
    named = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    output, target = named.pop("output", None), named.pop("target", None)
    if "loss" not in named:
        raise InputError("train.objective must return the loss, or a dict with the key 'loss'")
    loss = _scalar("train.objective's loss", named.pop("loss"))
    others = {
        name: _scalar(f"train.objective's {name!r}", _tensor(value, loss))
        for name, value in named.items()
    }
    return Scored({"loss": loss, **others}, output, target)


def _tensor(value: Any, like: Tensor) -> Any:
    return like.new_full((), value) if isinstance(value, int | float) else value


def _scalar(what: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise InputError(f"{what} must be a tensor with one number, such as a mean, not {got}")
    return value.reshape(()) if value.ndim else value


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """How an output becomes a prediction."""

    task: Task
    gives_probabilities: bool
    """Otherwise logits, or log-probabilities, which decode alike."""

    def predictions(self, output: Tensor) -> Tensor:
        if self.task == "classification":
            return output.argmax(1)
        if self.task == "binary":
            return (output >= 0.5 if self.gives_probabilities else output > 0).long()
        return output

    def probabilities(self, output: Tensor) -> Tensor:
        """Of each class; for a binary task, of 1."""
        if self.gives_probabilities:
            return output.clamp(0, 1)
        return output.softmax(1) if self.task == "classification" else output.sigmoid()
