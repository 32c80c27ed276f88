"""Turns a model and a batch into a loss."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpurun.contract.data import Task
from gpurun.contract.errors import InputError
from gpurun.data.batches import Batch, forward, leaves, split_batch
from gpurun.model.carried import detach_all
from gpurun.model.decoding import align, classes_second, logits_of
from gpurun.model.losses import Loss, one_label_a_row
from gpurun.model.precision import Autocast, around_a_loss, can_widen, widened

COUNTED = "#counted"
"""Among the scalars where labels may be ignored: 0 for a batch that has no others, else 1."""


class Scored(NamedTuple):
    scalars: dict[str, Tensor]
    """The loss, and whatever else an objective logs."""
    output: Any
    """In the model's own layout."""
    target: Any


@dataclass(frozen=True, kw_only=True)
class Objective:
    task: Task
    loss: Callable[[Any, Any], Any] | None = None
    function: Callable[..., Any] | None = None
    """The user's or the model's own `objective(model, batch)`, in place of a loss."""
    takes_state: bool = False
    takes_rows: bool = False
    ignored: int | None = None
    """The label that the loss skips, and so the metrics too."""
    class_axis: int | None = None
    """Set for a loss that takes bare logits with their classes second: where the model has them."""
    flattens_labels: bool = False
    """Whether the loss gets each token or pixel as a row of its own."""

    @property
    def built_in(self) -> Loss | None:
        return self.loss if isinstance(self.loss, Loss) else None

    @property
    def module(self) -> nn.Module | None:
        """A loss that may have a mode and buffers."""
        own = self.function or self.loss
        return own if isinstance(own, nn.Module) else None

    @property
    def can_score(self) -> bool:
        """False beside a step function, where the file names neither a loss nor an objective."""
        return self.loss is not None or self.function is not None

    def __call__(
        self,
        model: nn.Module,
        data: Any,
        mixed: Autocast | None = None,
        state: dict[str, Any] | None = None,
        rows: Tensor | None = None,
    ) -> Scored:
        """A probe gives no `rows`, and its batch then counts from 0."""
        asked: dict[str, Any] = (
            {"state": {} if state is None else state} if self.takes_state else {}
        )
        if self.takes_rows:
            first = leaves(data)[0]
            asked["rows"] = (torch.arange(len(first)) if rows is None else rows).to(first.device)
        scored = self._score(model, data, mixed, asked)
        if self.task != "classification" or self.ignored is None:
            return scored
        labels = split_batch(data)[1] if scored.target is None else scored.target
        if not isinstance(labels, Tensor) or not labels.numel():
            return scored
        # torch's mean over no labels is NaN, with a gradient of zero.
        loss = scored.scalars["loss"]
        # The user's code may pad its sequences with a label that gpurun is not told of.
        padding = labels.flatten()[0] if labels.ndim > 1 and not self.built_in else self.ignored
        is_empty = loss.isnan() & (labels == padding).all()
        scalars = {name: torch.where(is_empty, 0, v) for name, v in scored.scalars.items()}
        return scored._replace(scalars=scalars | {COUNTED: (~is_empty).to(loss.dtype)})

    def _score(
        self, model: nn.Module, data: Any, mixed: Autocast | None, asked: dict[str, Any]
    ) -> Scored:
        if self.function:
            with around_a_loss(mixed) if mixed else nullcontext():
                returned = self.function(model, data, **asked)
                if state := asked.get("state"):
                    detach_all(state)
                return _unpack(returned)
        inputs, target = split_batch(data)
        with mixed() if mixed else nullcontext():
            output = forward(model, inputs)
        if self.class_axis or self.built_in:
            output = logits_of(output)
        if mixed and not can_widen(output):
            with around_a_loss(mixed):
                return self._compare(output, target)
        return self._compare(
            widened(output) if mixed or isinstance(output, Tensor) else output, target
        )

    def _compare(self, output: Any, target: Any) -> Scored:
        assert self.loss is not None
        given = output
        labels = target
        if isinstance(output, Tensor) and isinstance(target, Tensor):
            given = classes_second(output, self.class_axis) if self.class_axis else output
            fitted = align(self.task, given, target)
            if fitted is None and self.built_in:
                raise InputError(_misfit(self.task, output, target))
            target = target if fitted is None else fitted
            labels = target
            if self.flattens_labels:
                given, labels = one_label_a_row(given, target)
        elif self.built_in:
            raise InputError(
                f"the model returns a {type(output).__name__}, and {self.built_in.name} needs one "
                "tensor, or something with `logits`. Name a train.objective that turns it into a "
                "loss."
            )
        loss = one_number("the loss", self.loss(given, labels))
        return Scored({"loss": loss}, logits_of(output), target)

    def count(self, batch: Batch) -> Tensor | int:
        loss = self.built_in
        return loss.count(split_batch(batch.data)[1]) if loss and batch.rows else batch.rows


def _misfit(task: Task, output: Tensor, target: Tensor) -> str:
    shapes = (
        f"the model's output has shape {tuple(output.shape)} and the target {tuple(target.shape)}"
    )
    if task == "classification":
        wanted = ", ".join(map(str, (len(target), "classes", *target.shape[1:])))
        last = ", or have the classes last" if target.ndim > 1 else ""
        other = " A train.objective can reshape it." if output.ndim > target.ndim + 1 else ""
        return f"{shapes}. For these labels it should be ({wanted}){last}.{other}"
    return f"{shapes}. They must match, or the loss would broadcast one against the other."


def _unpack(returned: Any) -> Scored:
    named = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    output, target = named.pop("output", None), named.pop("target", None)
    if "loss" not in named:
        raise InputError("train.objective must return the loss, or a dict with the key 'loss'")
    loss = one_number("train.objective's loss", named.pop("loss"))
    others = {
        name: one_number(f"train.objective's {name!r}", _tensor(value, loss))
        for name, value in named.items()
    }
    return Scored({"loss": loss, **others}, logits_of(output), target)


def _tensor(value: Any, like: Tensor) -> Any:
    return like.new_full((), value) if isinstance(value, (int, float)) else value


def one_number(what: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise InputError(f"{what} must be a tensor with one number, such as a mean, not {got}")
    return value.reshape(()) if value.ndim else value
