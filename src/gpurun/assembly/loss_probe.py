"""Learns what the user's loss takes an output for, by trying it on made-up outputs."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpurun.training.batches import join_batch, mapped, split_batch
from gpurun.training.model_state import evaluating
from gpurun.training.objective import COUNTED, Objective
from gpurun.training.randomness import Generators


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
        real = self.real
        classes = real.shape[class_axis] if class_axis else 2
        labels = self._labels(classes)
        try:
            if class_axis:
                is_right = self._spread(F.one_hot(labels, classes), class_axis)
            else:
                is_right = labels.view(real.shape)
        except RuntimeError:
            return math.nan
        return self._loss(torch.where(is_right.bool(), yes, no), labels)

    def loss_of_scaled(self, factor: float) -> float:
        """With the real targets, and outputs that are so many times those."""
        target = split_batch(self.batch)[1]
        return self._loss(target.reshape(self.real.shape) * factor, target)

    def skips(self, label: int, class_axis: int) -> bool:
        """Whether the outputs make no difference where this is the label."""
        labels = self._labels(self.real.shape[class_axis])
        labels[::3] = label
        return self._ignores(labels == label, labels, class_axis)

    def skips_an_end(self, class_axis: int, padding: int | None) -> bool:
        """Whether they make none at the first or last real label of some sequence."""
        labels = split_batch(self.batch)[1].long()
        is_real = (labels >= 0) & (labels < self.real.shape[class_axis]) & (labels != padding)
        places = torch.arange(labels.numel())
        rows = [row[real] for row, real in zip(places.view(labels.shape), is_real, strict=True)]
        ends = [end for row in rows for end in (*row[-1:], *row[:1])]
        return any(self._ignores(places == end, labels.flatten(), class_axis) for end in ends)

    def _ignores(self, where: Tensor, labels: Tensor, class_axis: int) -> bool:
        def loss(changed: Tensor) -> float:
            each = torch.where(changed[:, None], 0.1 + 0.8 * is_right, 0.5)
            return self._loss(self._spread(each, class_axis), labels)

        classes = self.real.shape[class_axis]
        if self.real.numel() != len(labels) * classes:
            return False
        is_right = F.one_hot(labels % classes, classes)
        level = loss(torch.zeros_like(where))
        # The second shows that the made-up output reaches the loss at all.
        return loss(where) == level and loss(torch.ones_like(where)) != level

    def _labels(self, classes: int) -> Tensor:
        """Flat, and as many as the batch has."""
        draws = torch.Generator().manual_seed(0)
        return torch.randperm(split_batch(self.batch)[1].numel(), generator=draws) % classes

    def _spread(self, by_label: Tensor, class_axis: int) -> Tensor:
        """From a row for each label to the output's own shape."""
        return by_label.view(self.real.movedim(class_axis, -1).shape).movedim(-1, class_axis)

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
        if self.real.numel() != len(labels) * classes:
            return math.nan
        is_right = self._spread(F.one_hot(labels, classes), class_axis).bool()
        even = self._loss(torch.full(is_right.shape, 0.5), labels)
        return even - self._loss(torch.where(is_right, yes, no), labels)

    def _on_cpu(self) -> Objective:
        if not (module := self.objective.module):
            return self.objective
        own = copy.deepcopy(module).cpu().eval()
        if self.objective.function:
            return replace(self.objective, function=own)
        return replace(self.objective, loss=own)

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
            if "forward" in attributes:
                undo.callback(attributes.update, forward=attributes["forward"])
            attributes["forward"] = lambda *arguments, **keywords: returned
            undo.callback(attributes.pop, "forward")
            yield
