"""Plain autograd: what every other engine must agree with."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.contract.errors import InputError
from gpurun.training.batch_source import BatchSource
from gpurun.training.batches import Batch
from gpurun.training.learner import Learner

Scalars = dict[str, Tensor]
Phase = Callable[[str], AbstractContextManager[object]]
"""Entered round each part of a step, by its name."""


class _Scorer(nn.Module):
    """The objective as one module, since a wrapper sees only what goes through `forward`."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.model, self.score = learner.model, learner.score

    def forward(self, data: Any) -> Scalars:
        return self.score(data).scalars


class Eager:
    name = "eager"

    def __init__(
        self, learner: Learner, batch_source: BatchSource, phase: Phase = nullcontext
    ) -> None:
        self.learner, self.batch_source, self.phase = learner, batch_source, phase
        self.notes: list[str] = []
        self._score: Any = _Scorer(learner)
        self._shared = set(learner.parameters)
        if batch_source.ranks.size > 1 and learner.parameters:
            self._score = nn.parallel.DistributedDataParallel(
                self._score, find_unused_parameters=True
            )

    def step(self, step: int) -> Scalars:
        with self.phase("data"):
            batches = self.batch_source.batches(step)
        return self.train_on(batches)

    def train_on(self, batches: list[Batch]) -> Scalars:
        learner, ranks = self.learner, self.batch_source.ranks.size
        learner.forget_gradients()
        totals: Scalars = {}
        for batch, share in zip(batches, self._shares(batches), strict=True):
            waits = ranks > 1 and batch is not batches[-1]
            with self._score.no_sync() if waits else nullcontext():
                with self.phase("forward"):
                    scalars = self._score(batch.data)
                if share is not None:
                    # A rank's stand-in batch must add nothing, not even a NaN.
                    scalars = {n: torch.where(share > 0, v * share, 0) for n, v in scalars.items()}
                with self.phase("backward"):
                    # DistributedDataParallel averages the ranks' gradients; the shares need a sum.
                    self._backward(scalars["loss"] * ranks if ranks > 1 else scalars["loss"])
            for name, value in scalars.items():
                totals[name] = totals[name] + value.detach() if name in totals else value.detach()
        with self.phase("update"):
            gradients = learner.gradients()
            if ranks > 1 and (late := gradients.keys() - self._shared):
                raise InputError(
                    f"{min(late)} has been unfrozen, and the ranks would not share its gradient. "
                    "Leave it trainable in the model, and freeze it in a callback's on_start."
                )
            learner.update(gradients)
        return totals

    def _backward(self, loss: Tensor) -> None:
        if not loss.requires_grad:
            raise InputError(
                "the loss does not depend on any trainable parameter. Look for .detach(), "
                ".item() or torch.no_grad() in the model and the loss."
            )
        self.learner.backward(loss)

    def _shares(self, batches: list[Batch]) -> list[Tensor] | list[None]:
        """Each batch's part in the step's mean, over all batches and ranks."""
        if len(batches) == 1 and self.batch_source.ranks.size == 1:
            return [None]
        zero = torch.zeros(
            (), dtype=self.batch_source.preprocessor.dtype, device=self.batch_source.device
        )
        counts = torch.stack([zero + self.learner.objective.count(batch) for batch in batches])
        return list((counts / self.batch_source.ranks.sum(counts.sum())).nan_to_num())


class Compiled(Eager):
    """The same step, with the forward and backward passes under torch.compile."""

    name = "compile"

    def __init__(self, learner: Learner, batch_source: BatchSource) -> None:
        super().__init__(learner, batch_source)
        self._score = torch.compile(self._score)
