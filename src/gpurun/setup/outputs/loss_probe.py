"""Learns what the user's loss takes an output for, by trying it on made-up outputs."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.data.batches import join_batch, mapped, split_batch
from gpurun.model.objective import COUNTED, Objective
from gpurun.model.state import evaluating
from gpurun.runtime.randomness import Generators


@dataclass(frozen=True)
class LossProbe:
    """All on the CPU: on a GPU, a value outside the loss's range would end the process."""

    model: nn.Module
    objective: Objective
    batch: Any
    """A few rows, on the CPU."""
    returned: Any
    """What the model returns for them."""
    real: Tensor
    """Its answer within that."""

    def loss(self, yes: float, no: float, class_axis: int | None) -> float:
        """With `yes` for each right answer and `no` for the others. NaN where the loss fails.

        Without a `class_axis`, each number is the answer to a question of its own.
        """
        labels = self._labels(self.real.shape[class_axis] if class_axis else 2)
        if class_axis:
            return self._among_classes(yes, no, labels, class_axis)
        if len(labels) != self.real.numel():
            return math.nan
        return self._loss(torch.where(labels.view(self.real.shape).bool(), yes, no), labels)

    def loss_of_scaled(self, factor: float) -> float:
        """With the real targets, and outputs that are so many times those."""
        target = split_batch(self.batch)[1]
        return self._loss(target.reshape(self.real.shape) * factor, target)

    def skips(self, label: int, class_axis: int) -> bool:
        """Whether places that matter under another label make no difference under this one."""
        classes = self.real.shape[class_axis]
        labels = self._labels(classes)
        places = torch.arange(len(labels)) % 3 == 0

        def change(put: int) -> float:
            given = torch.where(places, put, labels)
            even = self._among_classes(0.5, 0.5, given, class_axis)
            return even if math.isnan(even) else self._wrong_at(places, given, class_axis) - even

        return change(label) == 0 and abs(change((label + 1) % classes)) > 0

    def skips_an_end(self, class_axis: int, padding: int | None) -> bool:
        """Whether the first or last real label of some sequence makes no difference."""
        target = split_batch(self.batch)[1].long()
        is_real = (target >= 0) & (target < self.real.shape[class_axis]) & (target != padding)
        labels, places = target.flatten(), torch.arange(target.numel())
        rows = [row[real] for row, real in zip(places.view(target.shape), is_real, strict=True)]
        ends = [end for row in rows for end in (*row[-1:], *row[:1])]
        even = self._among_classes(0.5, 0.5, labels, class_axis)
        has_idle = any(self._wrong_at(places == end, labels, class_axis) == even for end in ends)
        # Unless the made-up output does not reach the loss at all.
        return has_idle and self._wrong_at(places >= 0, labels, class_axis) != even

    def _wrong_at(self, places: Tensor, labels: Tensor, class_axis: int) -> float:
        """Wrong rather than right, since a loss may look only at the hardest places."""
        return self._among_classes(torch.where(places, 0.1, 0.5)[:, None], 0.5, labels, class_axis)

    def _among_classes(self, yes: Any, no: float, labels: Tensor, class_axis: int) -> float:
        classes_last = self.real.movedim(class_axis, -1).shape
        if self.real.numel() != len(labels) * (classes := classes_last[-1]):
            return math.nan
        output = torch.full((len(labels), classes), float(no))
        output.scatter_(1, labels[:, None] % classes, torch.zeros(len(labels), 1) + yes)
        return self._loss(output.view(classes_last).movedim(-1, class_axis), labels)

    def _labels(self, classes: int) -> Tensor:
        """Flat, and as many as the batch has."""
        draws = torch.Generator().manual_seed(0)
        return torch.randperm(split_batch(self.batch)[1].numel(), generator=draws) % classes

    def _loss(self, output: Tensor, labels: Tensor) -> float:
        inputs, target = split_batch(self.batch)
        batch = join_batch(self.batch, inputs, labels.view(target.shape).to(target.dtype))
        output = output.to(self.real.dtype).contiguous()
        try:
            with self._answering(output), evaluating(self.model), Generators().preserved():
                scalars = self._on_cpu()(self.model, mapped(torch.clone, batch)).scalars
            return float(scalars["loss"].detach()) if scalars.get(COUNTED, 1) else math.nan
        except Exception:
            return math.nan

    def is_blind(self) -> bool:
        """Whether right and wrong answers of one number each cost the same."""
        return self.loss(0.9, 0.1, None) == self.loss(0.1, 0.9, None) == self.loss(3, -3, None)

    def ignores_labels(self) -> bool:
        """As an autoencoder's objective does, on a data set that happens to have them."""
        output = torch.linspace(0.1, 0.9, self.real.numel()).view(self.real.shape)
        mixed = self._labels(2)
        losses = {self._loss(output, labels) for labels in (mixed, mixed * 0, mixed * 0 + 1)}
        return len(losses) == 1 and math.isfinite(*losses)

    def sees_only_differences(self) -> bool:
        """As a softmax does, or a ranking loss: no level then means yes."""
        return math.isclose(self.loss(0.5, 0, None), self.loss(2.5, 2, None), rel_tol=1e-4)

    def wants_probabilities(self, class_axis: int | None) -> bool | None:
        """Under logits, a wrong answer is better off below 0. None where the loss fits neither."""
        if not self.loss(0.9, 0.1, class_axis) < self.loss(0.1, 0.9, class_axis):
            return None
        at_zero, below = self.loss(0.5, 0, class_axis), self.loss(0.5, -1, class_axis)
        # A score meant for 0 to 1, such as Dice's, can be pushed below nothing from outside that.
        return not 0 <= below < at_zero * (1 - 1e-5)

    def class_axis(self, candidates: list[int]) -> int | None:
        """The one along which a right answer costs the least."""
        gains = {a: self.gain(0.9, 0.1, a) for a in candidates}
        best = max(gains, key=gains.__getitem__)
        return best if all(gains[best] > v for a, v in gains.items() if a != best) else None

    def gain(self, yes: float, no: float, class_axis: int) -> float:
        """Of right answers over even ones. All labels are alike, as the loss may shift them."""
        classes = self.real.shape[class_axis]
        labels = torch.full_like(self._labels(classes), classes // 2)
        even = self._among_classes(0.5, 0.5, labels, class_axis)
        return even - self._among_classes(yes, no, labels, class_axis)

    def _on_cpu(self) -> Objective:
        """A copy, since a loss may count its calls."""
        module, function = self.objective.module, self.objective.function
        own: Any = (
            copy.deepcopy(module).cpu().eval()
            if module
            else copy.copy(function or self.objective.loss)
        )
        return replace(self.objective, **{"function" if function else "loss": own})

    @contextmanager
    def _answering(self, output: Tensor) -> Iterator[None]:
        """The model keeps its layers and attributes, which an objective may look at."""
        with ExitStack() as undo:
            returned = output
            if not isinstance(self.returned, Tensor):
                returned, real = self.returned, self.real
                undo.callback(setattr, real, "data", real.data)
                real.data = output
            attributes = vars(self.model)
            undo.callback(attributes.update, dict(attributes))
            undo.callback(attributes.clear)
            attributes["forward"] = lambda *arguments, **keywords: returned
            yield
