"""Plain autograd: what every other engine must agree with."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.contract.errors import InputError
from gpurun.data.batch_source import BatchSource
from gpurun.data.batches import Batch, mapped
from gpurun.engines.engine import Engine
from gpurun.optim.learner import Learner
from gpurun.optim.torch_optimizers import Adapted

Scalars = dict[str, Tensor]
Phase = Callable[[str], AbstractContextManager[object]]
"""Entered round each part of a step, by its name."""


class _Scorer(nn.Module):
    """The objective as one module, since a wrapper sees only what goes through `forward`."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.model, self.score, self.carried = learner.model, learner.score, learner.carried

    def forward(self, data: Any, rows: Tensor | None) -> Scalars:
        return self.score(data, self.carried.values if self.carried else None, rows).scalars


class Eager(Engine):
    name = "eager"

    def __init__(
        self, learner: Learner, batch_source: BatchSource, phase: Phase = nullcontext
    ) -> None:
        self.learner, self.batch_source, self.phase = learner, batch_source, phase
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
        learner = self.learner
        if isinstance(optimizer := learner.optimizer, Adapted) and optimizer.needs_closure:
            return self._search(optimizer, batches)
        totals = self._differentiate(batches)
        with self.phase("update"):
            gradients = learner.gradients()
            if self.batch_source.ranks.size > 1 and (late := gradients.keys() - self._shared):
                raise InputError(
                    f"{min(late)} has been unfrozen, and the ranks would not share its gradient. "
                    "Leave it trainable in the model, and freeze it in a callback's on_start."
                )
            learner.update(gradients)
        return totals

    def _search(self, optimizer: Adapted, batches: list[Batch]) -> Scalars:
        """The step's loss is the first that the optimizer asks for: that of its starting point."""
        tried: list[Scalars] = []

        def closure() -> Tensor:
            with torch.enable_grad():
                copies = [each._replace(data=mapped(torch.clone, each.data)) for each in batches]
                tried.append(self._differentiate(copies))
            return tried[-1]["loss"]

        self.learner.adopt_unfrozen()
        optimizer.step_with(closure)
        return tried[0]

    def _differentiate(self, batches: list[Batch]) -> Scalars:
        learner, ranks = self.learner, self.batch_source.ranks.size
        learner.forget_gradients()
        totals: Scalars = {}
        for batch, share in zip(batches, self._shares(batches), strict=True):
            waits = ranks > 1 and batch is not batches[-1]
            with self._score.no_sync() if waits else nullcontext():
                with self.phase("forward"):
                    scalars = self._score(batch.data, batch.numbers)
                if share is not None:
                    # A rank's stand-in batch must add nothing, not even a NaN.
                    scalars = {n: torch.where(share > 0, v * share, 0) for n, v in scalars.items()}
                with self.phase("backward"):
                    # DistributedDataParallel averages the ranks' gradients; the shares need a sum.
                    learner.backward(scalars["loss"] * ranks if ranks > 1 else scalars["loss"])
            for name, value in scalars.items():
                totals[name] = totals[name] + value.detach() if name in totals else value.detach()
        return totals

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
