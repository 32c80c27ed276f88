"""The callback that keeps each member of a table-net at its best, and calibrates them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

import gpurun
from gpurun_builtin.tables.table_net import losses
from gpurun_builtin.tables.table_net.network import TableNet

_DECAY = 0.98
# A small table may be learned by heart within the first hundred steps.
_EARLY_STEPS = (15, 30, 75)
_MOST_EVALUATED_ROWS = 25_000
_EVALUATION_BATCH_SIZE = 256
# The factors of the logits that calibration chooses from: a quarter to four.
_SHARPNESSES = [2 ** (step / 16) for step in range(-32, 33)]
_FEWEST_ROWS_TO_CALIBRATE = 30

Weights = dict[str, Tensor]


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
        self._parts: Tensor | None = None
        self._sharpness = 1.0
        self._last_names: list[str] = []

    def on_start(self, run: gpurun.Run) -> None:
        if not isinstance(run.model, TableNet):
            run.warn("The callback best-members does nothing: it is only for the model table-net.")
            return
        self._model = run.model
        self._live = {name: weight.detach() for name, weight in run.model.named_parameters()}
        self._batches: list[tuple[Tensor, ...]] = []
        last = f"later.{len(run.model.later) - 1}"
        self._last_names = [f"{last}.weight", f"{last}.bias"]
        rows = run.row_numbers("train")
        self._steps_apart = _steps_between_evaluations(len(rows))
        if self._parts is None and run.model.version > 1:
            self._parts = rows.new_full((int(rows.max()) + 1,), -1, dtype=torch.int8)
            _, parts = run.folds(losses.PARTS).unique(return_inverse=True)
            self._parts[rows] = parts.to(torch.int8)
        regime = losses.regime_of(run.model)
        regime.parts = self._parts
        # Of a handful of rows, most members keep all.
        if self._parts is not None and len(rows) >= losses.PARTS:
            regime.part_count = int(self._parts.max()) + 1

    @torch.no_grad()
    def on_step(self, run: gpurun.Run) -> None:
        if not isinstance(run.model, TableNet):
            return
        if run.step == 1 and self._model.task == "regression":
            # Weights from start_from have brought the range of their own targets.
            for _, target in run.batches("train"):
                self._model.widen_range(target)
        # Under another objective the members train as one, and each is no good alone.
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

    def _outputs(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields each batch's outputs by member, its targets, and which member holds which out."""
        model = self._model
        was_training = model.training
        model.eval()
        for inputs, target, rows in self._batches:
            yield model.each_member(inputs), target, losses.held_out(model, rows)
        model.train(was_training)

    def _held_out_errors(self) -> Tensor:
        """Returns each member's total error on the rows that it holds out."""
        sums = [losses.held_out_errors(self._model, *batch) for batch in self._outputs()]
        return torch.stack(sums).sum(0)

    @torch.no_grad()
    def _calibrate(self) -> None:
        """Finds the factor for the best members' logits that best fits their held-out rows.

        The probabilities under the experiment's own loss are left as that made them.
        """
        model = self._model
        is_wanted = model.version > 1 and model.task != "regression"
        if not (is_wanted and self._best) or losses.regime_of(model).loss:
            return
        all_logits = []
        all_wanted = []
        with self._swapped_in(self._best):
            for outputs, target, is_held in self._outputs():
                _, rows = is_held.nonzero(as_tuple=True)
                all_logits.append(outputs[is_held])
                all_wanted.append(losses.wanted_outputs(model, target, outputs)[rows])
        logits = torch.cat(all_logits)
        wanted = torch.cat(all_wanted)
        if len(logits) >= _FEWEST_ROWS_TO_CALIBRATE:
            fits = [losses.log_losses(model, each * logits, wanted).sum() for each in _SHARPNESSES]
            self._sharpness = _SHARPNESSES[int(torch.stack(fits).argmin())]

    def _calibrated(self) -> Weights:
        """Returns the best weights, with the last layer's multiplied by the sharpness."""
        return self._best | {name: self._sharpness * each for name, each in self._last().items()}

    def _last(self) -> Weights:
        """Returns the best weights of the last layer."""
        return {name: self._best[name] for name in self._last_names if name in self._best}

    @contextmanager
    def scoring(self, run: gpurun.Run) -> Iterator[None]:
        if not isinstance(run.model, TableNet):
            yield
            return
        self._keep_better_members(run)
        self._calibrate()
        with self._swapped_in(self._calibrated()):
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
        state = {
            "average": self._average,
            "least_errors": self._least_errors,
            "scored_weights": self._calibrated() or self._average,
        }
        if self._parts is None:
            # Version 1 has nothing more.
            return state
        calibration = {"uncalibrated": self._last(), "sharpness": self._sharpness}
        return {**state, **calibration, "parts": self._parts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._average = dict(state["average"])
        self._least_errors = state["least_errors"]
        self._best = {}
        if self._least_errors is not None:
            self._best = {**state["scored_weights"], **state.get("uncalibrated", {})}
        self._sharpness = state.get("sharpness", 1.0)
        self._parts = state.get("parts")
