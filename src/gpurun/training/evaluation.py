"""Scores a whole split."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gpurun.contract.errors import InputError
from gpurun.training import metrics, randomness
from gpurun.training.batches import Batch, parts
from gpurun.training.feed import Feed
from gpurun.training.learner import Learner
from gpurun.training.objective import Decoder, Scored, align
from gpurun.training.randomness import Generators
from gpurun.training.splits import Split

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
    feed: Feed
    decoder: Decoder
    metrics: Sequence[metrics.Metric]
    generators: Generators
    seed: int
    batch_size: int
    target_shift: float = 0.0
    is_plain: bool = False
    """Nothing draws at random or has a training mode, which spares small models the switching."""

    def __call__(self, split: Split) -> Evaluation:
        if self.is_plain:
            with torch.inference_mode():
                return self._score(split)
        model = self.learner.model
        self.feed.ranks.share_buffers(model)
        model.eval()
        try:
            # Its own stream, so that how often a run is evaluated never changes its training.
            with self.generators.preserved():
                self.generators.seed(randomness.derive(self.seed, "evaluation"))
                return self._score(split)
        finally:
            model.train()

    @torch.no_grad()
    def _score(self, split: Split) -> Evaluation:
        learner, own = self.learner, _Tally(kept=defaultdict(list))
        for positions, data in self.feed.in_order(split, self.batch_size):
            with learner.autocast():
                scored = learner.objective(learner.model, data)
            if count := float(learner.objective.count(Batch(data, len(positions)))):
                values = {f"={n}": v.cpu().double() * count for n, v in scored.scalars.items()}
                own.add({"weight": torch.tensor(count, dtype=torch.float64), **values})
            if isinstance(scored.output, Tensor):
                self._add_outputs(own, scored, data, positions, len(split) <= MAX_LISTED_ROWS)
        total = _Tally()
        for sums, kept in self.feed.ranks.gather((own.sums, dict(own.kept))):
            total.add(sums)
            for key, pieces in kept.items():
                total.kept[key] += pieces
        return self._conclude(total)

    def _add_outputs(
        self, tally: _Tally, scored: Scored, data: Any, positions: Tensor, listed: bool
    ) -> None:
        task, output = self.decoder.task, scored.output.cpu()
        given = parts(data)[1] if scored.target is None else scored.target
        if not isinstance(given, Tensor):
            return
        output = (output if output.ndim else output[None]).to(self.feed.preprocessor.dtype)
        target = align(task, output, given.cpu())
        keep = {"position": positions}
        if target is not None and task in ("classification", "binary"):
            predicted, labels = self.decoder.predictions(output), target.round().long()
            classes = output.shape[1] if task == "classification" else 2
            counted = (
                (labels >= 0) & (labels < classes) & (labels != self.learner.objective.ignored)
            )
            tally.add(metrics.label_sums(predicted[counted], labels[counted], classes))
            if labels.numel() == len(positions):
                sure = self.decoder.probabilities(output)
                sure = sure.amax(1) if task == "classification" else torch.maximum(sure, 1 - sure)
                found = {"prediction": predicted, "target": labels, "confidence": sure}
                keep |= {key: value.flatten() for key, value in found.items()}
        elif target is not None:
            columns = output.shape[1] if output.ndim == 2 else 1
            in_units = self.feed.preprocessor.in_target_units
            output, target = in_units(output.double()), in_units(target.double())
            flat = output.reshape(-1, columns), target.reshape(-1, columns)
            tally.add(metrics.number_sums(*flat, torch.tensor(self.target_shift)))
            if listed and output.ndim <= 2:
                keep |= {"prediction": output, "target": target}
        if any(metric.function for metric in self.metrics):
            keep |= {"outputs": output, "targets": given.cpu() if target is None else target}
        for key, value in keep.items():
            tally.kept[key].append(value)

    def _conclude(self, tally: _Tally) -> Evaluation:
        sums = tally.sums
        found = {key[1:]: float(v / sums["weight"]) for key, v in sums.items() if key[0] == "="}
        rows = {key: _joined(pieces) for key, pieces in tally.kept.items()}
        if (positions := rows.pop("position", None)) is not None:
            order = positions.argsort()
            rows = {key: v[order] if len(v) == len(order) else v for key, v in rows.items()}
        computed = metrics.from_sums(sums)
        outputs, targets = rows.pop("outputs", None), rows.pop("targets", None)
        for metric in self.metrics:
            if metric.function and outputs is not None and targets is not None:
                found[metric.name] = _number(metric.name, metric.function(outputs, targets))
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
        raise InputError(f"train.metrics: {name} must return one number: {value!r:.60}") from None
