"""Learns what the user's loss takes an output for, by trying it on made-up outputs.

A made-up output has one value, `yes`, for each right answer and another, `no`, for the others. A
loss that fails on one counts as NaN, so that every comparison with it is false.
"""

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
    """Answers questions about a loss.

    It works on the CPU: on a GPU, a value outside the loss's range would end the process.
    """

    model: nn.Module
    objective: Objective
    batch: Any
    """A few rows, on the CPU."""
    returned: Any
    """What the model returns for them."""
    answer: Tensor
    """The tensor in `returned` that the made-up outputs stand in for."""

    @property
    def target(self) -> Any:
        return split_batch(self.batch)[1]

    def is_blind(self) -> bool:
        """Whether right and wrong answers of one number each cost the same."""
        right = self._loss_of_answers(yes=0.9, no=0.1)
        if right != self._loss_of_answers(yes=0.1, no=0.9):
            return False
        return right == self._loss_of_answers(yes=3, no=-3)

    def ignores_labels(self) -> bool:
        """Whether the labels make no difference, as to an autoencoder whose data has some."""
        output = torch.linspace(0.1, 0.9, self.answer.numel()).view(self.answer.shape)
        mixed = self._random_labels(2)
        all_zero = torch.zeros_like(mixed)
        all_one = torch.ones_like(mixed)
        losses = {self._loss(output, labels) for labels in (mixed, all_zero, all_one)}
        return len(losses) == 1 and math.isfinite(losses.pop())

    def sees_only_differences(self) -> bool:
        """Whether adding a constant to the outputs leaves the loss as it is.

        That is so with a softmax or a ranking loss, and no level then means yes.
        """
        low = self._loss_of_answers(yes=0.5, no=0)
        high = self._loss_of_answers(yes=2.5, no=2)
        return math.isclose(low, high, rel_tol=1e-4)

    def wants_probabilities(self, class_axis: int | None) -> bool | None:
        """Tells a loss on probabilities from one on logits, or returns None if it is neither.

        Under logits, a wrong answer is better off below 0.
        """
        right = self._loss_of_answers(yes=0.9, no=0.1, class_axis=class_axis)
        wrong = self._loss_of_answers(yes=0.1, no=0.9, class_axis=class_axis)
        if not right < wrong:
            return None
        at_zero = self._loss_of_answers(yes=0.5, no=0, class_axis=class_axis)
        below_zero = self._loss_of_answers(yes=0.5, no=-1, class_axis=class_axis)
        # A score meant for 0 to 1, such as Dice's, can turn negative on outputs outside that range.
        wants_logits = 0 <= below_zero < at_zero * (1 - 1e-5)
        return not wants_logits

    def class_axis(self, candidates: list[int]) -> int | None:
        """Returns the axis along which a right answer costs the least, or None in a tie."""
        gains = {axis: self.gain(yes=0.9, no=0.1, class_axis=axis) for axis in candidates}
        best = max(gains, key=gains.__getitem__)
        others = [gain for axis, gain in gains.items() if axis != best]
        if all(gains[best] > gain for gain in others):
            return best
        return None

    def gain(self, *, yes: float, no: float, class_axis: int) -> float:
        """Measures how much less these answers cost than even ones.

        All labels are alike, since the loss may shift them.
        """
        classes = self.answer.shape[class_axis]
        labels = torch.full_like(self._random_labels(classes), classes // 2)
        even = self._loss_if_even(labels, class_axis)
        return even - self._loss_among_classes(labels, class_axis, yes=yes, no=no)

    def loss_of_scaled(self, factor: float) -> float:
        """Returns the loss on the real targets, for outputs that are so many times those."""
        target = self.target
        return self._loss(target.reshape(self.answer.shape) * factor, target)

    def skips(self, label: int, class_axis: int) -> bool:
        """Whether places that matter under another label make no difference under this one."""
        classes = self.answer.shape[class_axis]
        labels = self._random_labels(classes)
        places = torch.arange(len(labels)) % 3 == 0

        def cost_of_errors(label_there: int) -> float:
            relabelled = torch.where(places, label_there, labels)
            even = self._loss_if_even(relabelled, class_axis)
            if math.isnan(even):
                return even
            return self._loss_if_wrong_at(places, relabelled, class_axis) - even

        other_label = (label + 1) % classes
        return cost_of_errors(label) == 0 and abs(cost_of_errors(other_label)) > 0

    def skips_an_end(self, class_axis: int, padding: int | None) -> bool:
        """Whether the first or last real label of some sequence makes no difference."""
        target = self.target.long()
        classes = self.answer.shape[class_axis]
        is_real = (target >= 0) & (target < classes) & (target != padding)
        labels = target.flatten()
        places = torch.arange(target.numel())
        ends = []
        for row_places, row_is_real in zip(places.view(target.shape), is_real, strict=True):
            real_places = row_places[row_is_real]
            if len(real_places):
                ends += [real_places[-1], real_places[0]]

        even = self._loss_if_even(labels, class_axis)

        def matters(where: Tensor) -> bool:
            return self._loss_if_wrong_at(where, labels, class_axis) != even

        if all(matters(places == end) for end in ends):
            return False
        # If no place matters, the made-up output does not reach the loss at all.
        return matters(places >= 0)

    def _loss_of_answers(self, *, yes: float, no: float, class_axis: int | None = None) -> float:
        """Returns the loss on random labels.

        Without a `class_axis`, each number answers a yes-or-no question of its own.
        """
        if class_axis:
            labels = self._random_labels(self.answer.shape[class_axis])
            return self._loss_among_classes(labels, class_axis, yes=yes, no=no)
        labels = self._random_labels(2)
        if len(labels) != self.answer.numel():
            return math.nan
        is_yes = labels.view(self.answer.shape).bool()
        return self._loss(torch.where(is_yes, yes, no), labels)

    def _loss_if_even(self, labels: Tensor, class_axis: int) -> float:
        return self._loss_among_classes(labels, class_axis, yes=0.5, no=0.5)

    def _loss_if_wrong_at(self, places: Tensor, labels: Tensor, class_axis: int) -> float:
        """Returns the loss on answers that are wrong at these places, and even elsewhere.

        They are wrong rather than right, since a loss may look only at the hardest places.
        """
        yes = torch.where(places, 0.1, 0.5)[:, None]
        return self._loss_among_classes(labels, class_axis, yes=yes, no=0.5)

    def _loss_among_classes(
        self, labels: Tensor, class_axis: int, *, yes: Tensor | float, no: float
    ) -> float:
        """Returns the loss on an output with `yes` at each label's class, and `no` elsewhere."""
        classes_last = self.answer.movedim(class_axis, -1).shape
        classes = classes_last[-1]
        if self.answer.numel() != len(labels) * classes:
            return math.nan
        output = torch.full((len(labels), classes), float(no))
        output.scatter_(1, labels[:, None] % classes, torch.zeros(len(labels), 1) + yes)
        return self._loss(output.view(classes_last).movedim(-1, class_axis), labels)

    def _random_labels(self, classes: int) -> Tensor:
        """Draws as many labels as the batch has, flat, and the same each time."""
        generator = torch.Generator().manual_seed(0)
        return torch.randperm(self.target.numel(), generator=generator) % classes

    def _loss(self, output: Tensor, labels: Tensor) -> float:
        """Runs the objective as if the model gave this output. Returns NaN where it fails."""
        inputs, target = split_batch(self.batch)
        batch = join_batch(self.batch, inputs, labels.view(target.shape).to(target.dtype))
        output = output.to(self.answer.dtype).contiguous()
        try:
            with self._answering(output), evaluating(self.model), Generators().preserved():
                objective = self._objective_on_cpu()
                scalars = objective(self.model, mapped(torch.clone, batch)).scalars
            if not scalars.get(COUNTED, 1):
                return math.nan
            return float(scalars["loss"].detach())
        except Exception:
            return math.nan

    def _objective_on_cpu(self) -> Objective:
        """Returns a copy of the objective, since a loss may count its calls."""
        objective = self.objective
        copied: Any
        if objective.module:
            copied = copy.deepcopy(objective.module).cpu().eval()
        else:
            copied = copy.copy(objective.function or objective.loss)
        if objective.function:
            return replace(objective, function=copied)
        return replace(objective, loss=copied)

    @contextmanager
    def _answering(self, output: Tensor) -> Iterator[None]:
        """Makes the model's `forward` return this output for a while.

        The model keeps its layers and attributes, which an objective may look at.
        """
        with ExitStack() as undo:
            if isinstance(self.returned, Tensor):
                returned = output
            else:
                # The container stays, and its answer takes the made-up values.
                returned = self.returned
                undo.callback(setattr, self.answer, "data", self.answer.data)
                self.answer.data = output
            attributes = vars(self.model)
            undo.callback(attributes.update, dict(attributes))
            undo.callback(attributes.clear)
            attributes["forward"] = lambda *arguments, **keywords: returned
            yield
