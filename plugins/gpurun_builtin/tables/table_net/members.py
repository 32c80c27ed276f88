"""table-net's loss, and the callback that keeps each member at its best.

Each member trains on its own nine tenths of the rows, and is evaluated on the other tenth.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import gpurun
from gpurun_builtin.tables.table_net.network import TableNet

_LABEL_SMOOTHING = 0.1
_DECAY = 0.98
# A small table may be learned by heart within the first hundred steps.
_EARLY_STEPS = (15, 30, 75)
_MOST_EVALUATED_ROWS = 25_000
_EVALUATION_BATCH_SIZE = 256
_CIRCLE = 2**32
_GOLDEN_STEP = 2654435769
"""The circle divided by the golden ratio."""

Weights = dict[str, Tensor]


def held_out(rows: Tensor, members: int) -> Tensor:
    """Says whether each member holds out each row, with the shape (members, rows).

    The golden ratio spreads each tenth evenly, however the file is sorted.
    """
    starts = torch.arange(members, device=rows.device).unsqueeze(1) * _CIRCLE // members
    return (rows * _GOLDEN_STEP - starts) % _CIRCLE < _CIRCLE // 10


def objective(model: TableNet, batch: Any, rows: Tensor) -> dict[str, Tensor]:
    """In training, the members' loss on their own rows. In evaluation, the ensemble's loss."""
    inputs, target = batch
    if not model.training:
        output = model(inputs)
        return {"loss": _ensemble_loss(model, output, target), "output": output}
    model.held_rows_out = True
    outputs = model.each_member(inputs)
    wanted = _wanted_outputs(model, target, outputs)
    if model.task == "regression":
        losses = (outputs - wanted).square().mean(2)
    elif model.task == "binary":
        smooth = wanted.lerp(torch.full_like(wanted, 0.5), _LABEL_SMOOTHING).expand_as(outputs)
        losses = F.binary_cross_entropy_with_logits(outputs, smooth, reduction="none").mean(2)
    else:
        smooth = wanted * (1 - _LABEL_SMOOTHING) + _LABEL_SMOOTHING / wanted.shape[1]
        losses = -(outputs.log_softmax(2) * smooth).sum(2)
    trains = ~held_out(rows, model.members)
    return {"loss": (losses * trains).sum() / trains.sum().clamp(min=1)}


def _ensemble_loss(model: TableNet, output: Tensor, target: Tensor) -> Tensor:
    if model.task == "classification":
        return F.nll_loss(output, target.flatten().long())
    target = target.reshape(output.shape).to(output)
    if model.task == "regression":
        return F.mse_loss(output, target)
    return F.binary_cross_entropy_with_logits(output, target)


def _wanted_outputs(model: TableNet, target: Tensor, outputs: Tensor) -> Tensor:
    """Returns the targets as probabilities or standardized numbers, shaped (rows, outputs)."""
    target = target.reshape(len(target), -1)
    if model.task == "classification":
        classes = torch.arange(outputs.shape[2], device=target.device)
        return (target == classes).to(outputs)
    mean, spread = model.target_statistics[:2]
    standardized: Tensor = (target.to(outputs) - mean) / spread
    return standardized


def _errors(model: TableNet, inputs: Tensor, target: Tensor) -> Tensor:
    """Returns each member's error on each row, with the shape (members, rows).

    For classes it counts wrong answers and adds the probabilities' squared error. Cross-entropy
    would stop a classifier while it still gains right answers.
    """
    outputs = model.each_member(inputs)
    wanted = _wanted_outputs(model, target, outputs)
    if model.task == "regression":
        return (outputs - wanted).square().mean(2)
    if model.task == "binary":
        gaps = (outputs.sigmoid() - wanted).abs()
        return gaps.square().add(gaps > 0.5).mean(2)
    is_wrong = outputs.argmax(2) != wanted.argmax(1)
    return is_wrong + (outputs.softmax(2) - wanted).square().sum(2) / 2


def _steps_between_evaluations(rows: int) -> int:
    """Returns how often the members are evaluated.

    More for many rows, so that evaluating takes a small share of the time.
    """
    if rows <= 2_500:
        return 50
    if rows <= 10_000:
        return 100
    return 200


def _evaluation_batches(run: gpurun.Run) -> list[tuple[Tensor, ...]]:
    """Samples the training rows evenly, as batches of inputs, targets and row numbers."""
    rows = run.row_numbers("train")
    stride = math.ceil(len(rows) / _MOST_EVALUATED_ROWS)
    all_inputs = []
    all_targets = []
    seen = 0
    for inputs, target in run.batches("train"):
        sampled = slice(-seen % stride, None, stride)
        all_inputs.append(inputs[sampled].clone())
        all_targets.append(target[sampled].clone())
        seen += len(inputs)
    columns = (torch.cat(all_inputs), torch.cat(all_targets), rows[::stride])
    batched_columns = [column.split(_EVALUATION_BATCH_SIZE) for column in columns]
    return list(zip(*batched_columns, strict=True))


class BestMembers(gpurun.Callback):
    """Follows a moving average of the weights, and keeps each member's best."""

    def __init__(self, options: gpurun.Options) -> None:
        self._average: Weights = {}
        self._best: Weights = {}
        self._least_errors: Tensor | None = None
        self._evaluated_step = 0

    def on_start(self, run: gpurun.Run) -> None:
        if not isinstance(run.model, TableNet):
            run.warn("The callback best-members does nothing: it is only for the model table-net.")
            return
        self._model = run.model
        self._live = {name: weight.detach() for name, weight in run.model.named_parameters()}
        self._batches: list[tuple[Tensor, ...]] = []
        self._steps_apart = _steps_between_evaluations(len(run.row_numbers("train")))

    @torch.no_grad()
    def on_step(self, run: gpurun.Run) -> None:
        if not isinstance(run.model, TableNet):
            return
        if run.step == 1 and self._model.task == "regression":
            # Weights from start_from have brought the range of their own targets.
            for _, target in run.batches("train"):
                self._model.widen_range(target)
        # Under another loss the members train as one, and each is no good alone.
        if not self._model.held_rows_out:
            return
        if not self._average:
            self._average = {name: weight.clone() for name, weight in self._live.items()}
        share = max(1 - _DECAY, 9 / (9 + run.step))
        averages = [self._average[name] for name in self._live]
        torch._foreach_lerp_(averages, list(self._live.values()), share)
        if run.step % self._steps_apart == 0 or run.step in _EARLY_STEPS:
            self._keep_better_members(run)

    @torch.no_grad()
    def _keep_better_members(self, run: gpurun.Run) -> None:
        """Evaluates the average, at most once a step, and keeps the members that have improved."""
        if not self._average or self._evaluated_step == run.step:
            return
        if not self._batches:
            self._batches = _evaluation_batches(run)
        self._evaluated_step = run.step
        with self._swapped_in(self._average):
            errors = self._held_out_errors()
        least = errors if self._least_errors is None else self._least_errors
        self._least_errors = torch.fmin(errors, least)
        is_better = errors <= least
        for name, average in self._average.items():
            other_axes = [1] * (average.ndim - 1)
            best = self._best.get(name, average)
            self._best[name] = torch.where(is_better.view(-1, *other_axes), average, best)

    def _held_out_errors(self) -> Tensor:
        """Returns each member's total error on the rows that it holds out."""
        model = self._model
        was_training = model.training
        model.eval()
        sums = []
        for inputs, target, rows in self._batches:
            errors = _errors(model, inputs, target) * held_out(rows, model.members)
            sums.append(errors.sum(1))
        model.train(was_training)
        return torch.stack(sums).sum(0)

    @contextmanager
    def scoring(self, run: gpurun.Run) -> Iterator[None]:
        self._keep_better_members(run)
        with self._swapped_in(self._best):
            yield

    @contextmanager
    def _swapped_in(self, weights: Weights) -> Iterator[None]:
        originals = {name: self._live[name].clone() for name in weights}
        for name, weight in weights.items():
            self._live[name].copy_(weight)
        yield
        for name, weight in originals.items():
            self._live[name].copy_(weight)

    def state_dict(self) -> dict[str, Any]:
        return {
            "average": self._average,
            "least_errors": self._least_errors,
            "scored_weights": self._best or self._average,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._average = dict(state["average"])
        self._least_errors = state["least_errors"]
        self._best = {}
        if self._least_errors is not None:
            self._best = dict(state["scored_weights"])
