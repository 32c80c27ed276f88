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
from gpurun.training.decoding import main_tensor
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

    def loss(self, yes: float, no: float, class_axis: int | None) -> float:
        """With `yes` for each right answer and `no` for the others. NaN where the loss fails.

        Without a `class_axis`, each number is the answer to a question of its own.
        """
        real, (inputs, target) = main_tensor(self.returned), split_batch(self.batch)
        assert real is not None
        classes = real.shape[class_axis] if class_axis else 2
        draws = torch.Generator().manual_seed(0)
        try:
            labels = torch.randperm(target.numel(), generator=draws) % classes
            is_right = labels.view(real.shape) if not class_axis else F.one_hot(labels, classes)
            if class_axis:
                is_right = is_right.view(real.movedim(class_axis, -1).shape).movedim(-1, class_axis)
            output = torch.where(is_right.bool(), yes, no).to(real.dtype).contiguous()
            batch = join_batch(self.batch, inputs, labels.view(target.shape).to(target.dtype))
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
        losses = {axis: self.loss(0.9, 0.1, axis) for axis in candidates}
        best = min(losses, key=losses.__getitem__)
        return best if all(losses[best] < v for a, v in losses.items() if a != best) else None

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
                returned, real = self.returned, main_tensor(self.returned)
                assert real is not None
                undo.callback(setattr, real, "data", real.data)
                real.data = output
            attributes = vars(self.model)
            if "forward" in attributes:
                undo.callback(attributes.update, forward=attributes["forward"])
            attributes["forward"] = lambda *arguments, **keywords: returned
            undo.callback(attributes.pop, "forward")
            yield
