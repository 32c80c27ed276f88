"""Evaluates the model on a whole split.

Each batch adds to sums on the device, and to the rows that are kept. They are read once, at the
end, and joined with those of the other ranks.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gpurun.contract.errors import InputError
from gpurun.data.batch_source import BatchSource
from gpurun.data.batches import Batch, mapped, split_batch
from gpurun.data.kinds.split import Split
from gpurun.evaluation import metrics
from gpurun.evaluation.large_batches import largest_batch
from gpurun.model.decoding import Decoder, align
from gpurun.model.objective import COUNTED, Scored
from gpurun.model.state import GradientMode, evaluating, untouched
from gpurun.optim.learner import Learner
from gpurun.runtime import randomness
from gpurun.runtime.runtime import Runtime

MAX_LISTED_ROWS = 16
# Marks the objective's scalars among the sums, since the user chooses their names.
_SCALAR = "="
_BY_CLASS = ("support", "predicted", "hits")


@dataclass(frozen=True)
class Evaluation:
    """A split's loss and metrics. One that is not finite is None."""

    metrics: dict[str, float | None]
    rows: dict[str, Tensor]
    """In the split's order, where kept: "prediction", "target", and a label's "confidence"."""
    reasons: dict[str, str]
    """For each metric that is None, why."""
    by_class: dict[str, Tensor]
    """For labels: each class's counts of "support", "predicted" and "hits"."""


@dataclass
class _Tally:
    """What an evaluation has gathered so far."""

    sums: metrics.Sums = field(default_factory=dict)
    """The metrics' sums, the batches' "weight", and each of the objective's scalars times that."""
    kept: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    """What cannot be added up, with one piece for each batch."""
    listed: list[tuple[int, Any, Any]] = field(default_factory=list)
    """Where an objective's output is a list: each row's position, output and target."""

    def add(self, sums: metrics.Sums) -> None:
        for key, value in sums.items():
            if key in self.sums:
                self.sums[key] = self.sums[key] + value
            else:
                self.sums[key] = value


@dataclass(kw_only=True)
class Evaluator:
    """Computes the loss and the metrics of the split that it is called with."""

    learner: Learner
    batch_source: BatchSource
    decoder: Decoder
    metrics: Sequence[metrics.Metric]
    runtime: Runtime
    seed: int
    batch_size: int
    may_enlarge: bool = False
    """The model is static and the loss built in, so a device can score many batches as one."""
    labels_a_row: int = 0
    """For a multi-label task: how many there are."""
    needed_classes: Mapping[int, str] = field(default_factory=dict)
    """With their names, those without which a mean over the classes is undefined."""
    target_shift: float = 0.0
    is_plain: bool = False
    """Nothing draws at random or has a training mode, which spares small models the switching."""
    by_workers: bool = True
    exponentiates_loss: bool = False
    """The perplexity is e to the loss, since an objective gives no output to compute it from."""
    scalar_names: Sequence[str] = ()
    """What the objective returns beside its loss, as far as a first batch has shown."""
    gradient_mode: GradientMode = field(default_factory=GradientMode)

    def __call__(self, split: Split) -> Evaluation:
        if self.is_plain:
            with torch.inference_mode():
                return self._score(split)
        model = self.learner.model
        generators = self.runtime.generators
        self.runtime.ranks.share_buffers(model)
        # Its own stream, so that how often a run is evaluated never changes its training.
        with evaluating(model), untouched(self.learner.objective.module), generators.preserved():
            generators.seed(randomness.derive(self.seed, "evaluation"))
            return self._score(split)

    @torch.no_grad()
    def _score(self, split: Split) -> Evaluation:
        tally = None
        batch_size = self._rows_at_once(split)
        if batch_size > self.batch_size:
            try:
                tally = self._tally(split, batch_size)
            except RuntimeError:
                # Running out of memory has many forms, and any other fault will come again below.
                self.may_enlarge = False
        if tally is None:
            tally = self._tally(split, self.batch_size)

        # The first wait for the device.
        own_kept = {key: [_joined(pieces).cpu()] for key, pieces in tally.kept.items()}
        own_sums = {key: value.cpu() for key, value in tally.sums.items()}
        total = _Tally()
        for sums, kept, listed in self.runtime.ranks.gather((own_sums, own_kept, tally.listed)):
            total.add(sums)
            total.listed += listed
            for key, pieces in kept.items():
                total.kept[key] += pieces
        return self._conclude(total)

    def _rows_at_once(self, split: Split) -> int:
        # A Dataset's rows may be padded by the batch, and reading them takes the time anyway.
        if self.may_enlarge and split.is_in_memory and len(split) > self.batch_size:
            return self._largest_batch
        return self.batch_size

    @cached_property
    def _largest_batch(self) -> int:
        inputs, _ = split_batch(self.batch_source.sample())
        return largest_batch(self.learner.model, inputs)

    @cached_property
    def _built_in_names(self) -> list[str]:
        return [metric.name for metric in self.metrics if not metric.function]

    @cached_property
    def _has_function_metrics(self) -> bool:
        return any(metric.function for metric in self.metrics)

    def _tally(self, split: Split, batch_size: int) -> _Tally:
        """Goes through this rank's share of the split."""
        objective = self.learner.objective
        is_table = self.batch_source.preprocessor.spec.fill is not None
        is_listed = split.has_row_numbers and (is_table or len(split) <= MAX_LISTED_ROWS)
        is_numbered = objective.takes_rows and split.has_row_numbers
        tally = _Tally()
        state: dict[str, Any] = {}
        for positions, data in self.batch_source.to_score(split, batch_size, self.by_workers):
            numbers = split.rows[positions] if is_numbered else None
            scored = self.gradient_mode(self.learner.score, data, state, numbers)
            count = objective.count(Batch(data, len(positions)))
            # A number stays on the host, as a tensor that any device's can be multiplied by.
            weight = self._for_sums(torch.as_tensor(count)).double()
            totals = {}
            for name, value in scored.scalars.items():
                totals[name] = self._for_sums(value).double() * weight
            tally.add({"weight": totals.pop(COUNTED, weight)})
            tally.add({f"{_SCALAR}{name}": total for name, total in totals.items()})
            if scored.target is None:
                scored = scored._replace(target=split_batch(data)[1])
            if isinstance(scored.output, Tensor):
                self._add_outputs(tally, scored, positions, is_listed)
            elif isinstance(scored.output, list) and objective.function:
                self._add_list(tally, scored, positions)
        return tally

    def _add_list(self, tally: _Tally, scored: Scored, positions: Tensor) -> None:
        """Keeps an output that has an item for each row, as a detector's has, for the metrics."""
        targets = scored.target
        if not self._has_function_metrics or targets is None:
            return
        if len(targets) != len(scored.output):
            raise InputError(
                f"a batch has {len(targets)} targets, and a list of {len(scored.output)} outputs. "
                "A metric needs one output for each target.",
                key="train.metrics",
            )
        outputs, targets = mapped(lambda tensor: tensor.detach().cpu(), (scored.output, targets))
        places = positions.tolist()
        if len(places) != len(outputs):
            places = places[:1] * len(outputs)
        tally.listed += zip(places, outputs, targets, strict=True)

    def _for_sums(self, tensor: Tensor) -> Tensor:
        """Moves the tensor to the host if the device has no float64, which sums need."""
        if self.runtime.device.has_float64:
            return tensor
        return tensor.cpu()

    def _add_outputs(
        self, tally: _Tally, scored: Scored, positions: Tensor, is_listed: bool
    ) -> None:
        """Adds what the metrics need of one batch's outputs.

        A regression's predictions are kept only if `is_listed`.
        """
        decoder = self.decoder
        preprocessor = self.batch_source.preprocessor
        raw_target = scored.target
        if not isinstance(raw_target, Tensor):
            return
        raw_output = torch.atleast_1d(self._for_sums(scored.output.detach()))
        raw_output = raw_output.to(preprocessor.dtype)
        raw_target = raw_target.to(raw_output.device)

        # The built-in metrics take these two, and a metric's function takes the raw ones.
        output = decoder.arranged(raw_output)
        target = align(decoder.task, output, raw_target)
        if target is not None:
            raw_target = target
        elif decoder.task == "classification" and raw_target.shape == raw_output.shape:
            target = decoder.arranged(raw_target).argmax(1)  # One-hot.

        tally.kept["position"].append(positions)
        if target is not None and decoder.gives_labels:
            self._add_labels(tally, output, target, row_count=len(positions))
        elif target is not None and decoder.gives_probabilities is not None:
            raw_output = preprocessor.in_target_units(output.double())
            raw_target = preprocessor.in_target_units(target.double())
            self._add_numbers(tally, raw_output, raw_target, is_listed)
        if self._has_function_metrics:
            # A whole split's outputs may not fit on the device.
            tally.kept["outputs"].append(raw_output.cpu())
            tally.kept["targets"].append(raw_target.cpu())

    def _add_labels(self, tally: _Tally, output: Tensor, target: Tensor, row_count: int) -> None:
        decoder = self.decoder
        has_classes = decoder.task == "classification"
        predicted = decoder.predictions(output)
        labels = target.round().long()
        classes = output.shape[1] if has_classes else 2
        counted = (labels >= 0) & (labels < classes)
        ignored = self.learner.objective.ignored
        if ignored is not None:
            counted &= labels != ignored
        if has_classes or not self.labels_a_row:
            tally.add(metrics.label_sums(predicted, labels, counted, classes))
        elif labels.shape[1:] == (self.labels_a_row,):
            tally.add(metrics.flag_sums(predicted, labels, counted))
        else:
            raise InputError(
                f"the first targets were rows of {self.labels_a_row} labels, and a later batch's "
                f"have the shape {tuple(labels.shape)}. If they are sequences of yes and no, give "
                'a gpurun.Data with task = "binary".',
                key="dataset",
            )

        wanted = self._built_in_names
        if has_classes:
            are_probabilities = bool(decoder.gives_probabilities)
            tally.add(metrics.class_sums(wanted, output, labels, counted, are_probabilities))
        if "auc" in wanted and output.ndim <= 2:
            ranked = metrics.to_rank(decoder, output.cpu(), labels.cpu(), counted.cpu())
            for key, value in ranked.items():
                tally.kept[key].append(value)
        if labels.numel() == row_count:
            probabilities = decoder.probabilities(output)
            if has_classes:
                confidence = probabilities.amax(1)
            else:
                confidence = torch.maximum(probabilities, 1 - probabilities)
            tally.kept["prediction"].append(predicted.flatten())
            tally.kept["target"].append(labels.flatten())
            tally.kept["confidence"].append(confidence.flatten())

    def _add_numbers(self, tally: _Tally, output: Tensor, target: Tensor, is_listed: bool) -> None:
        columns = output.shape[1] if output.ndim == 2 else 1
        flat_output = output.reshape(-1, columns)
        flat_target = target.reshape(-1, columns)
        tally.add(metrics.number_sums(flat_output, flat_target, self.target_shift))
        if is_listed and output.ndim <= 2:
            tally.kept["prediction"].append(output)
            tally.kept["target"].append(target)

    def _conclude(self, tally: _Tally) -> Evaluation:
        """Computes the means and the metrics from what all ranks have gathered."""
        means = _scalar_means(tally.sums)
        found = {}
        # With only ignored labels there is no loss, which is not the same as one of NaN.
        if tally.sums["weight"]:
            found = {name: float(mean) for name, mean in means.items()}
        rows = _in_split_order(tally.kept)
        built_in = metrics.from_sums(tally.sums)
        if "scores" in rows:
            built_in["auc"] = metrics.auc(rows.pop("scores"), rows.pop("truths"))
        if self.exponentiates_loss and "loss" in found:
            built_in["perplexity"] = float(means["loss"].exp())

        outputs: Any = rows.pop("outputs", None)
        targets: Any = rows.pop("targets", None)
        if tally.listed:
            outputs, targets = _as_lists(tally.listed)
        for metric in self.metrics:
            if metric.function and outputs is not None and targets is not None:
                found[metric.name] = _call_metric(metric.name, metric.function, outputs, targets)
            elif not metric.function and metric.name in built_in:
                found[metric.name] = built_in[metric.name]

        undefined = metrics.why_undefined(tally.sums, self.needed_classes)
        finite: dict[str, float | None] = dict.fromkeys(found)
        reasons = {}
        for name, value in found.items():
            if name in undefined and name in self._built_in_names:
                reasons[name] = undefined[name]
            elif math.isfinite(value):
                finite[name] = value
            else:
                reasons[name] = f"it came out as {value}"
        by_class = {key: tally.sums[key] for key in _BY_CLASS if key in tally.sums}
        return Evaluation(finite, rows, reasons, by_class)


def _scalar_means(sums: metrics.Sums) -> dict[str, Tensor]:
    """Returns the mean of the loss, and of whatever else the objective logs."""
    means = {}
    for key, total in sums.items():
        if key.startswith(_SCALAR):
            means[key.removeprefix(_SCALAR)] = total / sums["weight"]
    return means


def _in_split_order(kept: dict[str, list[Tensor]]) -> dict[str, Tensor]:
    """Joins the kept pieces, and sorts those that have one entry for each row."""
    rows = {key: _joined(pieces) for key, pieces in kept.items()}
    positions = rows.pop("position", None)
    if positions is None:
        return rows
    order = positions.argsort()
    for key, values in rows.items():
        if len(values) == len(order):
            rows[key] = values[order]
    return rows


def _as_lists(listed: list[tuple[int, Any, Any]]) -> tuple[list[Any], Any]:
    """Returns the outputs and the targets in order. Targets of one shape are one tensor."""
    in_order = sorted(listed, key=lambda row: row[0])
    outputs = [output for _, output, _ in in_order]
    targets = [target for _, _, target in in_order]
    are_tensors = all(isinstance(target, Tensor) for target in targets)
    if are_tensors and len({target.shape for target in targets}) == 1:
        return outputs, torch.stack(targets)
    return outputs, targets


def _joined(pieces: list[Tensor]) -> Tensor:
    """Concatenates batches.

    Those of sequences differ in length: labels are padded with -100, and the rest with 0.
    """
    if len(pieces) == 1:
        return pieces[0]
    row_shapes = [piece.shape[1:] for piece in pieces]
    widest = tuple(max(sizes) for sizes in zip(*row_shapes, strict=True))
    padded = []
    for piece, shape in zip(pieces, row_shapes, strict=True):
        if shape != widest:
            piece = _padded(piece, widest)
        padded.append(piece)
    return torch.cat(padded)


def _padded(piece: Tensor, row_shape: tuple[int, ...]) -> Tensor:
    # F.pad takes the amounts before and after each axis, from the last axis back.
    amounts = []
    for axis in range(-1, -len(row_shape) - 1, -1):
        amounts += [0, row_shape[axis] - piece.shape[axis]]
    if piece.is_floating_point():
        return F.pad(piece, amounts, value=0)
    return F.pad(piece, amounts, value=-100)


def _call_metric(name: str, function: Callable[..., Any], outputs: Any, targets: Any) -> float:
    """Calls a metric's function on copies in the usual layout: it may write, or take a view."""
    clone = partial(torch.clone, memory_format=torch.contiguous_format)
    value = function(mapped(clone, outputs), mapped(clone, targets))
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        problem = f"{name} must return one number: {value!r:.60}"
        raise InputError(problem, key="train.metrics") from None
