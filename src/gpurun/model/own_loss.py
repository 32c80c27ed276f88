"""train.loss = "model": the model gets the whole batch, and returns its own loss."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.contract.data import Task
from gpurun.contract.errors import InputError
from gpurun.data.batches import forward, join_batch, leaves, mapped, split_batch
from gpurun.model.decoding import logits_of
from gpurun.model.losses import USUAL_IGNORED_LABEL
from gpurun.model.objective import Objective

NAME = "model"


def objective(task: Task, shift: int = 0) -> Objective:
    """Builds the objective. With a `shift` of 1, each output is for the next position's label."""
    return Objective(
        task=task,
        function=partial(_score, shift=shift),
        is_models_loss=True,
        ignored=USUAL_IGNORED_LABEL,
        counter=partial(_count, shift=shift),
    )


def _score(model: nn.Module, batch: Any, shift: int) -> dict[str, Any]:
    returned = forward(model, batch)
    loss = _loss_in(returned)
    if loss is None:
        raise InputError(
            f"given the whole batch, the model returns a {type(returned).__name__} with no loss. "
            "It must have `.loss`, or be a dict with `loss`, or a dict of losses to add up.",
            key="train.loss",
        )
    _, target = split_batch(batch)
    outputs = [tensor for tensor in leaves(logits_of(returned)) if tensor.ndim]
    if not outputs or not isinstance(target, Tensor):
        return {"loss": loss}
    output = outputs[0]
    if shift:
        output = output[:, :-shift]
        target = target[:, shift:]
    return {"loss": loss, "output": output, "target": target}


def _loss_in(returned: Any) -> Tensor | None:
    """Returns what is called `loss`, or else the sum of the single numbers that were returned."""
    if isinstance(returned, Mapping):
        loss = returned.get("loss")
    else:
        loss = getattr(returned, "loss", None)
    if isinstance(loss, Tensor):
        return loss
    numbers = [tensor for tensor in leaves(returned) if not tensor.ndim]
    return torch.stack(numbers).sum() if numbers else None


def _count(target: Tensor, shift: int) -> Tensor | int:
    """Returns how many labels the loss is the mean of."""
    if target.is_floating_point():
        return len(target)
    if shift:
        target = target[:, shift:]
    return (target != USUAL_IGNORED_LABEL).sum()


def is_offered(model: nn.Module, batch: Any) -> bool:
    """Whether `forward` takes the batch's `labels`, and then returns a loss."""
    if not (isinstance(batch, Mapping) and "labels" in batch):
        return False
    parameters = inspect.signature(model.forward).parameters
    if "labels" in parameters:
        return _try(model, _with_first_class(batch)) is not None
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return False
    try:
        return _try(model, _with_first_class(batch)) is not None
    except TypeError:
        # A wrapper has passed them on to a model that takes none.
        return False


def find_shift(model: nn.Module, batch: Any) -> int:
    """Returns 1 if the loss takes no notice of a sequence's first label, and otherwise 0."""
    _, target = split_batch(batch)
    is_sequence = isinstance(target, Tensor) and target.ndim == 2 and target.shape[1] > 1
    if not is_sequence or target.is_floating_point():
        return 0
    usual = _try(model, _with_first_class(batch))

    def is_noticed(position: int) -> bool:
        changed = _with_first_class(batch)
        split_batch(changed)[1][:, position] = 1
        return _try(model, changed) != usual

    return int(not is_noticed(0) and is_noticed(1))


def _with_first_class(batch: Any) -> Any:
    """Returns a copy whose labels are all 0. On a GPU, a wrong one would end the process."""
    inputs, target = split_batch(mapped(torch.clone, batch))
    if isinstance(target, Tensor):
        target = torch.zeros_like(target)
    return join_batch(batch, inputs, target)


def _try(model: nn.Module, batch: Any) -> float | None:
    """Returns the model's loss in eval mode, under the same random draws each time."""
    model.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            loss = _loss_in(forward(model, batch))
    finally:
        model.train()
    return None if loss is None else float(loss.mean())
