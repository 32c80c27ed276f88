"""train.loss = "model": the model gets the whole batch, and returns its own loss."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpurun.contract.data import Task
from gpurun.contract.errors import InputError
from gpurun.data.batches import forward, forward_parameters, join_batch, leaves, mapped, split_batch
from gpurun.model.decoding import logits_of, named_tensor
from gpurun.model.losses import USUAL_IGNORED_LABEL
from gpurun.model.objective import Objective
from gpurun.model.state import untouched

NAME = "model"


class Alignment(NamedTuple):
    """How the model's loss compares its outputs with a sequence of labels."""

    shift: int = 0
    """1 if each output is for the next position's label."""
    padding: int | None = None
    """A label that it skips, other than the usual one."""


def objective(task: Task, alignment: Alignment) -> Objective:
    """Builds the objective, which hands the metrics what the model's loss compares."""
    ignored = USUAL_IGNORED_LABEL if alignment.padding is None else alignment.padding
    return Objective(
        task=task,
        function=partial(_score, shift=alignment.shift),
        is_models_loss=True,
        ignored=ignored,
        counter=partial(_count, shift=alignment.shift, ignored=ignored),
    )


def _score(model: nn.Module, batch: Any, shift: int) -> dict[str, Any]:
    returned = _call(model, batch)
    loss = _loss_in(returned)
    if loss is None and not model.training and isinstance(returned, list):
        loss = _loss_as_in_training(model, batch)
    if loss is None:
        raise InputError(
            f"given the whole batch, the model returns a {type(returned).__name__} with no loss. "
            "It must have `.loss`, or be a dict with `loss`, or a dict of losses to add up, "
            "also in eval mode.",
            key="train.loss",
        )
    _, target = split_batch(batch)
    if isinstance(returned, list) and isinstance(target, list | tuple):
        return {"loss": loss, "output": returned, "target": target}
    outputs = [tensor for tensor in leaves(logits_of(returned)) if tensor.ndim]
    if not outputs or not isinstance(target, Tensor):
        return {"loss": loss}
    output = outputs[0]
    if shift:
        output = output[:, :-shift]
        target = target[:, shift:]
    return {"loss": loss, "output": output, "target": target}


def _loss_as_in_training(model: nn.Module, batch: Any) -> Tensor | None:
    """Returns the loss of a detector, which gives only its list of detections in eval mode.

    The innermost layers stay in eval mode, so that BatchNorm and dropout act as in any evaluation.
    """
    with untouched(model):
        for module in model.modules():
            module.training = module is model or any(True for _ in module.children())
        return _loss_in(_call(model, batch))


def _call(model: nn.Module, batch: Any) -> Any:
    """Calls the model on the whole batch. A tuple's target goes to `labels`, if there is that."""
    if isinstance(batch, tuple | list) and "labels" in forward_parameters(model):
        return model(*batch[:-1], labels=batch[-1])
    return forward(model, batch)


def _loss_in(returned: Any) -> Tensor | None:
    """Returns what is called `loss`, a dict's single numbers added up, or else the first one."""
    loss = named_tensor(returned, "loss")
    if loss is not None:
        return loss
    numbers = [tensor for tensor in leaves(returned) if not tensor.ndim]
    if not numbers:
        return None
    return torch.stack(numbers).sum() if isinstance(returned, Mapping) else numbers[0]


def _count(target: Tensor, shift: int, ignored: int) -> Tensor | int:
    """Returns how many labels the loss is the mean of."""
    if target.is_floating_point():
        return len(target)
    if shift:
        target = target[:, shift:]
    return (target != ignored).sum()


def as_the_default(model: nn.Module, batch: Any) -> Alignment | None:
    """Returns the alignment of the model's loss if that should replace the usual one, or None.

    It should where the model takes `labels` and makes a loss of them. Outside a dict's `labels`,
    that counts only if the usual loss would lack the model's shift.
    """
    _, target = split_batch(batch)
    parameters = forward_parameters(model)
    if isinstance(batch, Mapping):
        has_keywords = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        is_taken = "labels" in batch and ("labels" in parameters or has_keywords)
    else:
        is_taken = "labels" in parameters and _is_sequence(target)
    if not (is_taken and isinstance(target, Tensor) and _follows_labels(model, batch)):
        return None
    alignment = find_alignment(model, batch)
    if alignment.shift:
        return None if _is_shifted_already(batch) else alignment
    return alignment if isinstance(batch, Mapping) else None


def _follows_labels(model: nn.Module, batch: Any) -> bool:
    """Whether the model returns a loss that changes with the labels."""
    try:
        losses = {repr(_loss_for(model, batch, label)) for label in (0, 1)}
    except TypeError:
        if "labels" in forward_parameters(model):
            raise
        # A wrapper has passed them on to a model that takes none.
        return False
    return len(losses) > 1


def _is_shifted_already(batch: Any) -> bool:
    """Whether each label is the next input, and so needs no shift."""
    inputs, target = split_batch(batch)
    is_skipped = target[:, :-1] < 0
    alike = [tensor for tensor in leaves(inputs) if tensor.shape == target.shape]
    others = [tensor for tensor in alike if not torch.equal(tensor, target)]
    return any(((tensor[:, 1:] == target[:, :-1]) | is_skipped).all() for tensor in others)


def find_alignment(model: nn.Module, batch: Any) -> Alignment:
    """Finds the shift and the padding by trying the loss on made-up labels.

    A mean over nothing but padding is NaN, and a shifted loss takes no notice of the first label.
    """
    _, target = split_batch(batch)
    if not _is_sequence(target):
        return Alignment()
    labels = target.flatten().cpu()
    likely = dict.fromkeys([0, 1, int(labels.mode().values), int(labels.max()), int(labels.min())])
    losses = {label: _loss_for(model, batch, label) for label in likely}
    skipped = [label for label, loss in losses.items() if loss is None or math.isnan(loss)]
    padding = next((label for label in skipped if label != USUAL_IGNORED_LABEL), None)
    usual = 1 if 0 in skipped else 0

    def is_noticed(position: int) -> bool:
        return _loss_for(model, batch, usual, odd_position=position) != losses[usual]

    return Alignment(shift=int(not is_noticed(0) and is_noticed(1)), padding=padding)


def _is_sequence(target: object) -> bool:
    if not isinstance(target, Tensor) or target.is_floating_point():
        return False
    return target.ndim == 2 and target.shape[1] > 1


def _loss_for(
    model: nn.Module, batch: Any, label: int, odd_position: int | None = None
) -> float | None:
    """Returns the loss in eval mode if every label is this one, but for one position's."""
    inputs, target = split_batch(mapped(torch.clone, batch))
    target.fill_(label)
    if odd_position is not None:
        target[:, odd_position] = 1 - label
    model.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            loss = _loss_in(_call(model, join_batch(batch, inputs, target)))
    finally:
        model.train()
    return None if loss is None else float(loss.mean())
