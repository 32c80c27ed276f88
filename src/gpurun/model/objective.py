"""Turns a model and a batch into a loss."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpurun.contract.data import Task
from gpurun.contract.errors import InputError
from gpurun.data.batches import Batch, count_rows, forward, identifying_tensors, split_batch
from gpurun.model.carried import detach_all
from gpurun.model.decoding import align, classes_second, logits_of
from gpurun.model.losses import Loss, one_label_a_row
from gpurun.model.precision import Autocast, around_a_loss, can_widen, widened
from gpurun.model.side_effects import has_own_attributes

COUNTED = "#counted"
"""Among the scalars where labels may be ignored: 0 for a batch that has no others, else 1."""


class Scored(NamedTuple):
    """What an objective makes of one batch."""

    scalars: dict[str, Tensor]
    """The loss, and whatever else an objective logs."""
    output: Any
    """In the model's own layout."""
    target: Any


@dataclass(frozen=True, kw_only=True)
class Objective:
    """Computes a batch's loss, by `loss(output, target)` or by `function(model, batch)`."""

    task: Task
    loss: Callable[[Any, Any], Any] | None = None
    function: Callable[..., Any] | None = None
    """The user's or the model's own `objective(model, batch)`, in place of a loss."""
    is_models_loss: bool = False
    """The function only hands on the loss that the model computes."""
    counter: Callable[[Tensor], Tensor | int] | None = None
    """Returns what the loss's mean over these targets divides by. Default: the rows."""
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
        """The loss, if it is one of the core's."""
        if isinstance(self.loss, Loss):
            return self.loss
        return None

    @property
    def module(self) -> nn.Module | None:
        """The loss or the function, if it is a module and so may have a mode and buffers."""
        scorer = self.function or self.loss
        if isinstance(scorer, nn.Module):
            return scorer
        return None

    @property
    def instance(self) -> object | None:
        """The loss or the function, if it is an object of the user's and so may have a state."""
        scorer = self.function or self.loss
        scorer = getattr(scorer, "func", scorer)
        scorer = getattr(scorer, "__self__", scorer)
        return scorer if has_own_attributes(scorer) else None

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
        """Scores a batch. Without `rows`, as in a probe, its rows are numbered from 0."""
        if self.function:
            scored = self._score_by_function(model, data, mixed, state, rows)
        else:
            scored = self._score_by_loss(model, data, mixed)
        if self.task != "classification" or self.ignored is None:
            return scored
        return self._zeroed_if_all_ignored(scored, data)

    def count(self, batch: Batch) -> Tensor | int:
        """Returns the weight of this batch's loss in a mean over several batches."""
        if self.counter and batch.rows:
            _, target = split_batch(batch.data)
            if isinstance(target, Tensor):
                return self.counter(target)
        return batch.rows

    def _score_by_function(
        self,
        model: nn.Module,
        data: Any,
        mixed: Autocast | None,
        state: dict[str, Any] | None,
        rows: Tensor | None,
    ) -> Scored:
        assert self.function is not None
        keywords: dict[str, Any] = {}
        if self.takes_state:
            if state is None:
                state = {}
            keywords["state"] = state
        if self.takes_rows:
            first = identifying_tensors(data)[0]
            if rows is None:
                rows = torch.arange(count_rows(data))
            keywords["rows"] = rows.to(first.device)
        precision = around_a_loss(mixed) if mixed else nullcontext()
        with precision:
            returned = self.function(model, data, **keywords)
            if self.takes_state and state:
                detach_all(state)
            return _read_returned(returned)

    def _score_by_loss(self, model: nn.Module, data: Any, mixed: Autocast | None) -> Scored:
        inputs, target = split_batch(data)
        if mixed:
            with mixed():
                output = forward(model, inputs)
        else:
            output = forward(model, inputs)
        if self.class_axis or self.built_in:
            output = logits_of(output)
        if mixed and not can_widen(output):
            with around_a_loss(mixed):
                return self._compare(output, target)
        if mixed or isinstance(output, Tensor):
            output = widened(output)
        return self._compare(output, target)

    def _compare(self, output: Any, target: Any) -> Scored:
        """Calls the loss, with the output and the target in the forms that it takes."""
        assert self.loss is not None
        loss_input = output
        loss_target = target
        if isinstance(output, Tensor) and isinstance(target, Tensor):
            if self.class_axis:
                loss_input = classes_second(output, self.class_axis)
            aligned = align(self.task, loss_input, target)
            if aligned is not None:
                target = aligned
                loss_target = aligned
            elif self.built_in:
                raise InputError(_describe_misfit(self.task, output, target))
            if self.flattens_labels:
                loss_input, loss_target = one_label_a_row(loss_input, target)
        elif self.built_in:
            raise InputError(
                f"the model returns a {type(output).__name__}, and {self.built_in.name} needs one "
                "tensor, or something with `logits`. Name a train.objective that turns it into a "
                "loss."
            )
        loss = one_number("the loss", self.loss(loss_input, loss_target))
        return Scored({"loss": loss}, logits_of(output), target)

    def _zeroed_if_all_ignored(self, scored: Scored, data: Any) -> Scored:
        """Gives zeros for a batch whose labels are all ignored, and adds COUNTED to the scalars.

        torch's mean over no labels is NaN, with a gradient of zero.
        """
        labels = scored.target
        if labels is None:
            _, labels = split_batch(data)
        if not isinstance(labels, Tensor) or not labels.numel():
            return scored
        padding: Any = self.ignored
        if labels.ndim > 1 and not self.built_in:
            # The user's code may pad its sequences with a label that gpurun is not told of.
            padding = labels.flatten()[0]
        loss = scored.scalars["loss"]
        is_empty = loss.isnan() & (labels == padding).all()
        scalars = {name: torch.where(is_empty, 0, value) for name, value in scored.scalars.items()}
        scalars[COUNTED] = (~is_empty).to(loss.dtype)
        return Scored(scalars, scored.output, scored.target)


def _describe_misfit(task: Task, output: Tensor, target: Tensor) -> str:
    shapes = (
        f"the model's output has shape {tuple(output.shape)} and the target {tuple(target.shape)}"
    )
    if task != "classification":
        return f"{shapes}. They must match, or the loss would broadcast one against the other."
    wanted = ", ".join(str(size) for size in (len(target), "classes", *target.shape[1:]))
    message = f"{shapes}. For these labels it should be ({wanted})"
    if target.ndim > 1:
        message += ", or have the classes last"
    message += "."
    if output.ndim > target.ndim + 1:
        message += " A train.objective can reshape it."
    return message


def _read_returned(returned: Any) -> Scored:
    """Reads what an objective function returns: the loss, or a dict that holds it."""
    if isinstance(returned, Mapping):
        named = dict(returned)
    else:
        named = {"loss": returned}
    output = named.pop("output", None)
    target = named.pop("target", None)
    if "loss" not in named:
        raise InputError("train.objective must return the loss, or a dict with the key 'loss'")
    loss = one_number("train.objective's loss", named.pop("loss"))
    scalars = {"loss": loss}
    for name, value in named.items():
        if isinstance(value, (int, float)):
            value = loss.new_full((), value)
        scalars[name] = one_number(f"train.objective's {name!r}", value)
    return Scored(scalars, logits_of(output), target)


def one_number(what: str, value: Any) -> Tensor:
    """Returns a tensor of one number without its axes, and refuses anything else."""
    if not isinstance(value, Tensor):
        got = type(value).__name__
    elif value.numel() != 1:
        got = f"shape {tuple(value.shape)}"
    elif value.ndim:
        return value.reshape(())
    else:
        return value
    raise InputError(f"{what} must be a tensor with one number, such as a mean, not {got}")
