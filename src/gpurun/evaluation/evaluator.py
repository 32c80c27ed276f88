"""Scores a whole split."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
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


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float | None]
    rows: dict[str, Tensor]
    """In the split's order, where kept: "prediction", "target", and a label's "confidence"."""


@dataclass
class _Tally:
    sums: metrics.Sums = field(default_factory=dict)
    kept: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))

    def add(self, sums: metrics.Sums) -> None:
        for key, value in sums.items():
            self.sums[key] = self.sums[key] + value if key in self.sums else value


@dataclass(kw_only=True)
class Evaluator:
    learner: Learner
    batch_source: BatchSource
    decoder: Decoder
    metrics: Sequence[metrics.Metric]
    runtime: Runtime
    seed: int
    batch_size: int
    may_enlarge: bool = False
    """The model is static and the loss built in, so a device can score many batches as one."""
    target_shift: float = 0.0
    is_plain: bool = False
    """Nothing draws at random or has a training mode, which spares small models the switching."""
    by_workers: bool = True
    exponentiates_loss: bool = False
    """The perplexity is e to the loss, since an objective gives no output to compute it from."""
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
        own = None
        if (rows := self._rows_at_once(split)) > self.batch_size:
            try:
                own = self._tally(split, rows)
            except RuntimeError:
                # Exhaustion has many forms, and any other fault will come again below.
                self.may_enlarge = False
        own = own or self._tally(split, self.batch_size)
        # The first wait for the device.
        read = mapped(Tensor.cpu, (own.sums, {k: [_joined(v)] for k, v in own.kept.items()}))
        total = _Tally()
        for sums, kept in self.runtime.ranks.gather(read):
            total.add(sums)
            for key, pieces in kept.items():
                total.kept[key] += pieces
        return self._conclude(total)

    def _rows_at_once(self, split: Split) -> int:
        # A Dataset's rows may be padded by the batch, and reading them takes the time anyway.
        if not self.may_enlarge or not split.is_in_memory:
            return self.batch_size
        return self._largest_batch if len(split) > self.batch_size else self.batch_size

    @cached_property
    def _largest_batch(self) -> int:
        return largest_batch(self.learner.model, split_batch(self.batch_source.sample())[0])

    def _tally(self, split: Split, rows: int) -> _Tally:
        tally, state = _Tally(), dict[str, Any]()
        is_table = self.batch_source.preprocessor.spec.fill is not None
        is_listed = split.has_row_numbers and (is_table or len(split) <= MAX_LISTED_ROWS)
        for positions, data in self.batch_source.to_score(split, rows, self.by_workers):
            is_numbered = self.learner.objective.takes_rows and split.has_row_numbers
            numbers = split.rows[positions] if is_numbered else None
            scored = self.gradient_mode(self.learner.score, data, state, numbers)
            count = self.learner.objective.count(Batch(data, len(positions)))
            # A number stays on the host, as a tensor that any device's can be multiplied by.
            weight = self._for_sums(torch.as_tensor(count)).double()
            totals = {n: self._for_sums(v).double() * weight for n, v in scored.scalars.items()}
            tally.add({"weight": totals.pop(COUNTED, weight)})
            tally.add({f"={name}": total for name, total in totals.items()})
            if isinstance(scored.output, Tensor):
                self._add_outputs(tally, scored, data, positions, is_listed)
        return tally

    def _for_sums(self, tensor: Tensor) -> Tensor:
        """Sums need float64, so a device without it hands each batch to the host."""
        return tensor if self.runtime.device.has_float64 else tensor.cpu()

    def _add_outputs(
        self, tally: _Tally, scored: Scored, data: Any, positions: Tensor, listed: bool
    ) -> None:
        task, given = self.decoder.task, scored.target
        given = split_batch(data)[1] if given is None else given
        if not isinstance(given, Tensor):
            return
        own = torch.atleast_1d(self._for_sums(scored.output.detach()))
        own, given = own.to(self.batch_source.preprocessor.dtype), given.to(own.device)
        output = self.decoder.arranged(own)
        target = align(task, output, given)
        shown = given if target is None else target
        if task == "classification" and target is None and given.shape == own.shape:
            target = self.decoder.arranged(given).argmax(1)  # One-hot.
        keep = {"position": positions}
        if target is not None and self.decoder.gives_labels:
            predicted, labels = self.decoder.predictions(output), target.round().long()
            classes = output.shape[1] if task == "classification" else 2
            counted = (labels >= 0) & (labels < classes)
            if (ignored := self.learner.objective.ignored) is not None:
                counted &= labels != ignored
            tally.add(metrics.label_sums(predicted, labels, counted, classes))
            wanted = [metric.name for metric in self.metrics if not metric.function]
            are_probabilities = bool(self.decoder.gives_probabilities)
            if task == "classification":
                tally.add(metrics.class_sums(wanted, output, labels, counted, are_probabilities))
            if "auc" in wanted and output.ndim <= 2:
                keep |= metrics.to_rank(self.decoder, output.cpu(), labels.cpu(), counted.cpu())
            if labels.numel() == len(positions):
                sure = self.decoder.probabilities(output)
                sure = sure.amax(1) if task == "classification" else torch.maximum(sure, 1 - sure)
                found = {"prediction": predicted, "target": labels, "confidence": sure}
                keep |= {key: value.flatten() for key, value in found.items()}
        elif target is not None and self.decoder.gives_probabilities is not None:
            columns = output.shape[1] if output.ndim == 2 else 1
            in_units = self.batch_source.preprocessor.in_target_units
            own = output = in_units(output.double())
            shown = target = in_units(target.double())
            flat = output.reshape(-1, columns), target.reshape(-1, columns)
            tally.add(metrics.number_sums(*flat, self.target_shift))
            if listed and output.ndim <= 2:
                keep |= {"prediction": output, "target": target}
        if any(metric.function for metric in self.metrics):
            # A whole split's outputs may not fit on the device.
            keep |= {"outputs": own.cpu(), "targets": shown.cpu()}
        for key, value in keep.items():
            tally.kept[key].append(value)

    def _conclude(self, tally: _Tally) -> Evaluation:
        sums = tally.sums
        means = {key[1:]: v / sums["weight"] for key, v in sums.items() if key[0] == "="}
        # With only ignored labels there is no loss, which is not the same as one of NaN.
        found = {name: float(mean) for name, mean in means.items()} if sums["weight"] else {}
        rows = {key: _joined(pieces) for key, pieces in tally.kept.items()}
        if (positions := rows.pop("position", None)) is not None:
            order = positions.argsort()
            rows = {key: v[order] if len(v) == len(order) else v for key, v in rows.items()}
        computed = metrics.from_sums(sums)
        if "scores" in rows:
            computed["auc"] = metrics.auc(rows.pop("scores"), rows.pop("truths"))
        if self.exponentiates_loss and "loss" in found:
            computed["perplexity"] = float(means["loss"].exp())
        outputs, targets = rows.pop("outputs", None), rows.pop("targets", None)
        for metric in self.metrics:
            if metric.function and outputs is not None and targets is not None:
                # Its own copies, in the usual layout: it may write to them, or take a view.
                given = (t.clone(memory_format=torch.contiguous_format) for t in (outputs, targets))
                found[metric.name] = _number(metric.name, metric.function(*given))
            elif not metric.function and metric.name in computed:
                found[metric.name] = computed[metric.name]
        return Evaluation({k: v if math.isfinite(v) else None for k, v in found.items()}, rows)


def _joined(pieces: list[Tensor]) -> Tensor:
    """Batches of sequences differ in length: labels are padded with -100, the rest with 0."""
    if len(pieces) == 1:
        return pieces[0]
    widest = [max(sizes) for sizes in zip(*(piece.shape[1:] for piece in pieces), strict=True)]
    padded = []
    for piece in pieces:
        missing = [size - own for size, own in zip(widest, piece.shape[1:], strict=True)]
        sides = [side for count in reversed(missing) for side in (0, count)]
        filler = 0 if piece.is_floating_point() else -100
        padded.append(F.pad(piece, sides, value=filler) if any(missing) else piece)
    return torch.cat(padded)


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"{name} must return one number: {value!r:.60}", key="train.metrics"
        ) from None
