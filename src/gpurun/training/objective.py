"""Turns a model and a batch into a loss, and the model's output into a prediction."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from gpurun.contract.data import Task
from gpurun.contract.errors import InputError
from gpurun.training.batches import Batch, forward, split_batch
from gpurun.training.losses import Loss
from gpurun.training.precision import Autocast, around_a_loss, can_widen, widened


class Scored(NamedTuple):
    scalars: dict[str, Tensor]
    """The loss, and whatever else an objective logs."""
    output: Any
    target: Any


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
        inputs, target = split_batch(data)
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
        return loss.count(split_batch(batch.data)[1]) if loss and batch.rows else batch.rows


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
