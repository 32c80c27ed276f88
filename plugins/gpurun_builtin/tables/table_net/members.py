"""Each member trains on its own nine tenths of the rows, and is judged on the other tenth."""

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
_MOST_JUDGED_ROWS = 25_000
_GOLDEN, _CIRCLE = 2654435769, 2**32

Weights = dict[str, Tensor]


def held_out(rows: Tensor, members: int) -> Tensor:
    """(members, rows). The golden ratio spreads each tenth evenly, however the file is sorted."""
    starts = torch.arange(members, device=rows.device).unsqueeze(1) * _CIRCLE // members
    return (rows * _GOLDEN - starts) % _CIRCLE < _CIRCLE // 10


def objective(model: TableNet, batch: Any, rows: Tensor) -> dict[str, Tensor]:
    inputs, target = batch
    if not model.training:
        output = model(inputs)
        if model.task == "classification":
            return {"loss": F.nll_loss(output, target.flatten().long()), "output": output}
        compare = F.mse_loss if model.task == "regression" else F.binary_cross_entropy_with_logits
        return {"loss": compare(output, target.reshape(output.shape).to(output)), "output": output}
    model.held_rows_out = True
    outputs = model.each_member(inputs)
    wanted = _wanted(model, target, outputs)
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


def _wanted(model: TableNet, target: Tensor, outputs: Tensor) -> Tensor:
    """(rows, outputs): probabilities, or standardized numbers."""
    target = target.reshape(len(target), -1)
    if model.task == "classification":
        return (target == torch.arange(outputs.shape[2], device=target.device)).to(outputs)
    mean, spread = model.target_statistics[:2]
    standardized: Tensor = (target.to(outputs) - mean) / spread
    return standardized


def _errors(model: TableNet, inputs: Tensor, target: Tensor) -> Tensor:
    """(members, rows). Cross-entropy would stop a classifier while it still gains right answers."""
    outputs = model.each_member(inputs)
    wanted = _wanted(model, target, outputs)
    if model.task == "regression":
        return (outputs - wanted).square().mean(2)
    if model.task == "binary":
        gaps = (outputs.sigmoid() - wanted).abs()
        return gaps.square().add(gaps > 0.5).mean(2)
    is_wrong = outputs.argmax(2) != wanted.argmax(1)
    return is_wrong + (outputs.softmax(2) - wanted).square().sum(2) / 2


class BestMembers(gpurun.Callback):
    """Follows a moving average of the weights, and keeps each member's best."""

    def __init__(self, options: gpurun.Options) -> None:
        self._average: Weights = {}
        self._best: Weights = {}
        self._least_errors: Tensor | None = None
        self._judged_step = 0

    def on_start(self, run: gpurun.Run) -> None:
        if not isinstance(run.model, TableNet):
            run.warn("The callback best-members does nothing: it is only for the model table-net.")
            return
        self._model = run.model
        self._live = {name: weight.detach() for name, weight in run.model.named_parameters()}
        self._judged: list[tuple[Tensor, ...]] = []
        # Further apart for many rows, so that judging takes a small share of the time.
        rows = len(run.row_numbers("train"))
        self._steps_apart = 50 if rows <= 2_500 else 100 if rows <= 10_000 else 200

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
        self._average = self._average or {name: w.clone() for name, w in self._live.items()}
        share = max(1 - _DECAY, 9 / (9 + run.step))
        torch._foreach_lerp_([self._average[n] for n in self._live], [*self._live.values()], share)
        if run.step % self._steps_apart == 0 or run.step in _EARLY_STEPS:
            self._judge(run)

    def _gather(self, run: gpurun.Run) -> list[tuple[Tensor, ...]]:
        rows = run.row_numbers("train")
        stride = -(-len(rows) // _MOST_JUDGED_ROWS)
        kept, seen = [], 0
        for inputs, target in run.batches("train"):
            own = slice(-seen % stride, None, stride)
            kept.append((inputs[own].clone(), target[own].clone()))
            seen += len(inputs)
        columns = (*map(torch.cat, zip(*kept, strict=True)), rows[::stride])
        return list(zip(*(column.split(256) for column in columns), strict=True))

    @torch.no_grad()
    def _judge(self, run: gpurun.Run) -> None:
        if not self._average or self._judged_step == run.step:
            return
        self._judged, self._judged_step = self._judged or self._gather(run), run.step
        model, was_training = self._model, self._model.training
        with self._swapped_in(self._average):
            model.eval()
            errors = torch.stack(
                [
                    (_errors(model, inputs, target) * held_out(rows, model.members)).sum(1)
                    for inputs, target, rows in self._judged
                ]
            ).sum(0)
            model.train(was_training)
        least = errors if self._least_errors is None else self._least_errors
        self._least_errors = torch.fmin(errors, least)
        for name, average in self._average.items():
            is_better = (errors <= least).view(-1, *[1] * (average.ndim - 1))
            self._best[name] = torch.where(is_better, average, self._best.get(name, average))

    @contextmanager
    def scoring(self, run: gpurun.Run) -> Iterator[None]:
        self._judge(run)
        with self._swapped_in(self._best):
            yield

    @contextmanager
    def _swapped_in(self, weights: Weights) -> Iterator[None]:
        kept = {name: self._live[name].clone() for name in weights}
        for name, weight in weights.items():
            self._live[name].copy_(weight)
        yield
        for name, weight in kept.items():
            self._live[name].copy_(weight)

    def state_dict(self) -> dict[str, Any]:
        scored = {"scored_weights": self._best or self._average}
        return {"average": self._average, "least_errors": self._least_errors, **scored}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._average, self._least_errors = dict(state["average"]), state["least_errors"]
        self._best = {} if self._least_errors is None else dict(state["scored_weights"])
