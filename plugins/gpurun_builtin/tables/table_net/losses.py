"""table-net's loss, and how a member is judged on the rows that it holds out.

Each member trains on its own nine tenths of the rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional as F

from gpurun_builtin.tables.table_net.network import YES_OR_NO, TableNet

PARTS = 10
_LABEL_SMOOTHING = 0.1
_CIRCLE = 2**32
_GOLDEN_STEP = 2654435769
"""The circle divided by the golden ratio."""

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass
class Regime:
    """What the objective and the callback tell each other. It is no part of the trained model."""

    parts: Tensor | None = None
    """By row number, the tenth that the row is in. Without the callback, no row is held out."""
    part_count: int = PARTS
    """Fewer where the rows have fewer groups or times."""
    loss: Loss | None = None
    """The experiment's, if it names one."""


_regimes: WeakKeyDictionary[TableNet, Regime] = WeakKeyDictionary()


def regime_of(model: TableNet) -> Regime:
    return _regimes.setdefault(model, Regime())


def held_out(model: TableNet, rows: Tensor) -> Tensor:
    """Says whether each member holds out each row, with the shape (members, rows)."""
    members = torch.arange(model.members, device=rows.device).unsqueeze(1)
    if model.version == 1:
        starts = members * _CIRCLE // model.members
        return (rows * _GOLDEN_STEP - starts) % _CIRCLE < _CIRCLE // PARTS
    parts = regime_of(model).parts
    count = regime_of(model).part_count
    if parts is None or count < 2:
        return rows.new_zeros((model.members, len(rows)), dtype=torch.bool)
    return parts[rows] == members % count


def objective(
    model: TableNet, batch: Any, rows: Tensor, loss: Loss | None = None
) -> dict[str, Tensor]:
    """Returns the members' loss on their own rows, or in an evaluation the ensemble's loss."""
    inputs, target = batch
    regime_of(model).loss = loss
    if not model.training or (loss and model.version == 1):
        output = model(inputs)
        compare = loss or _plain_loss(model)
        return {"loss": compare(output, _like(model, target, output)), "output": output}
    model.held_rows_out = True
    outputs = model.each_member(inputs)
    trains = ~held_out(model, rows)
    if loss:
        return {"loss": _named_loss(model, loss, outputs, target, trains)}
    losses = _smoothed_losses(model, outputs, wanted_outputs(model, target, outputs))
    return {"loss": (losses * trains).sum() / trains.sum().clamp(min=1)}


def _plain_loss(model: TableNet) -> Loss:
    if model.task == "classification":
        return F.nll_loss
    if model.task == "regression":
        return F.mse_loss
    return F.binary_cross_entropy_with_logits


def _like(model: TableNet, target: Tensor, output: Tensor) -> Tensor:
    """Returns the target in the form that a loss takes beside an output of (rows, outputs)."""
    if model.task == "classification":
        return target.flatten().long()
    return target.reshape(output.shape).to(output)


def _named_loss(
    model: TableNet, loss: Loss, outputs: Tensor, target: Tensor, is_counted: Tensor
) -> Tensor:
    """Computes the experiment's loss, with each member's output for a row as a row of its own."""
    if not is_counted.any():
        return outputs.sum() * 0
    if model.task == "classification":
        outputs = outputs.log_softmax(2)
    elif model.task == "regression":
        mean, spread = model.target_statistics[:2]
        outputs = outputs * spread + mean
    _, rows = is_counted.nonzero(as_tuple=True)
    return loss(outputs[is_counted], _like(model, target, outputs[0])[rows])


def _smoothed_losses(model: TableNet, outputs: Tensor, wanted: Tensor) -> Tensor:
    """Returns each member's loss on each row, with the shape (members, rows)."""
    if model.task == "regression":
        return (outputs - wanted).square().mean(2)
    # Toward the classes' own rates, since an even share would make a rare class common.
    rates: Tensor | float = wanted.mean(0)
    if model.version == 1:
        rates = 0.5 if model.task in YES_OR_NO else 1 / wanted.shape[1]
    smooth = wanted * (1 - _LABEL_SMOOTHING) + _LABEL_SMOOTHING * rates
    return log_losses(model, outputs, smooth)


def log_losses(model: TableNet, outputs: Tensor, wanted: Tensor) -> Tensor:
    """Returns the cross-entropy of each output. Both have the classes or the labels last."""
    if model.task in YES_OR_NO:
        wanted = wanted.expand_as(outputs)
        return F.binary_cross_entropy_with_logits(outputs, wanted, reduction="none").mean(-1)
    return -(outputs.log_softmax(-1) * wanted).sum(-1)


def wanted_outputs(model: TableNet, target: Tensor, outputs: Tensor) -> Tensor:
    """Returns the targets as probabilities or standardized numbers, shaped (rows, outputs)."""
    target = target.reshape(len(target), -1)
    if model.task == "classification":
        classes = torch.arange(outputs.shape[-1], device=target.device)
        return (target == classes).to(outputs)
    mean, spread = model.target_statistics[:2]
    standardized: Tensor = (target.to(outputs) - mean) / spread
    return standardized


def held_out_errors(model: TableNet, outputs: Tensor, target: Tensor, is_held: Tensor) -> Tensor:
    """Returns each member's total error on the rows of a batch that it holds out.

    For classes it counts wrong answers and adds the probabilities' squared error. Cross-entropy
    would stop a classifier while it still gains right answers.
    """
    loss = regime_of(model).loss
    if loss:
        means = [
            _named_loss(model, loss, of_member[None], target, holds[None])
            for of_member, holds in zip(outputs, is_held, strict=True)
        ]
        return torch.stack(means).nan_to_num() * is_held.sum(1)
    wanted = wanted_outputs(model, target, outputs)
    if model.task == "regression":
        errors = (outputs - wanted).square().mean(2)
    elif model.task in YES_OR_NO:
        gaps = (outputs.sigmoid() - wanted).abs()
        errors = gaps.square().add(gaps > 0.5).mean(2)
    else:
        is_wrong = outputs.argmax(2) != wanted.argmax(1)
        errors = is_wrong + (outputs.softmax(2) - wanted).square().sum(2) / 2
    return (errors * is_held).sum(1)
