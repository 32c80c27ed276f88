"""Takes the step with plain autograd, which every other engine must agree with."""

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
        self.model = learner.model
        self.score = learner.score
        self.carried = learner.carried

    def forward(self, data: Any, rows: Tensor | None) -> Scalars:
        state = self.carried.values if self.carried else None
        return self.score(data, state, rows).scalars


class Eager(Engine):
    """Runs the forward pass, the backward pass and the update as a plain loop would."""

    name = "eager"

    def __init__(
        self, learner: Learner, batch_source: BatchSource, phase: Phase = nullcontext
    ) -> None:
        self.learner = learner
        self.batch_source = batch_source
        self.phase = phase
        self._ranks = batch_source.ranks.size
        self._score: Any = _Scorer(learner)
        self._synchronized = set(learner.parameters)
        """The parameters whose gradients the ranks share."""
        if self._ranks > 1 and learner.parameters:
            self._score = nn.parallel.DistributedDataParallel(
                self._score, find_unused_parameters=True
            )

    def step(self, step: int) -> Scalars:
        with self.phase("data"):
            batches = self.batch_source.batches(step)
        return self.train_on(batches)

    def train_on(self, batches: list[Batch]) -> Scalars:
        """Takes one step on these batches."""
        learner = self.learner
        optimizer = learner.optimizer
        if isinstance(optimizer, Adapted) and optimizer.needs_closure:
            return self._step_with_closure(optimizer, batches)
        totals = self._compute_gradients(batches)
        with self.phase("update"):
            gradients = learner.gradients()
            if self._ranks > 1:
                self._check_synchronized(gradients)
            learner.update(gradients)
        return totals

    def _check_synchronized(self, gradients: dict[str, Tensor]) -> None:
        unfrozen = gradients.keys() - self._synchronized
        if unfrozen:
            raise InputError(
                f"{min(unfrozen)} has been unfrozen, and the ranks would not share its gradient. "
                "Leave it trainable in the model, and freeze it in a callback's on_start."
            )

    def _step_with_closure(self, optimizer: Adapted, batches: list[Batch]) -> Scalars:
        """Takes a step of an optimizer that computes the loss several times, as LBFGS does.

        The step's loss is the first that the optimizer asks for: that of its starting point.
        """
        evaluations: list[Scalars] = []

        def closure() -> Tensor:
            with torch.enable_grad():
                copies = [batch._replace(data=mapped(torch.clone, batch.data)) for batch in batches]
                evaluations.append(self._compute_gradients(copies))
            return evaluations[-1]["loss"]

        self.learner.adopt_unfrozen()
        optimizer.step_with(closure)
        return evaluations[0]

    def _compute_gradients(self, batches: list[Batch]) -> Scalars:
        """Sets the parameters' gradients from these batches, and returns the step's scalars."""
        self.learner.forget_gradients()
        totals: Scalars = {}
        for batch, share in zip(batches, self._shares(batches), strict=True):
            if self._ranks > 1 and batch is not batches[-1]:
                with self._score.no_sync():
                    scalars = self._forward_and_backward(batch, share)
            else:
                scalars = self._forward_and_backward(batch, share)
            for name, value in scalars.items():
                if name in totals:
                    totals[name] = totals[name] + value.detach()
                else:
                    totals[name] = value.detach()
        return totals

    def _forward_and_backward(self, batch: Batch, share: Tensor | None) -> Scalars:
        with self.phase("forward"):
            scalars: Scalars = self._score(batch.data, batch.numbers)
        if share is not None:
            # A rank's stand-in batch must add nothing, not even a NaN.
            scalars = {
                name: torch.where(share > 0, value * share, 0) for name, value in scalars.items()
            }
        with self.phase("backward"):
            loss = scalars["loss"]
            if self._ranks > 1:
                # DistributedDataParallel averages the ranks' gradients; the shares need a sum.
                loss = loss * self._ranks
            self.learner.backward(loss)
        return scalars

    def _shares(self, batches: list[Batch]) -> list[Tensor] | list[None]:
        """Returns each batch's part in the step's mean, over all batches and ranks."""
        if len(batches) == 1 and self._ranks == 1:
            return [None]
        source = self.batch_source
        zero = torch.zeros((), dtype=source.preprocessor.dtype, device=source.device)
        counts = torch.stack([zero + self.learner.objective.count(batch) for batch in batches])
        total = source.ranks.sum(counts.sum())
        return list((counts / total).nan_to_num())


class Compiled(Eager):
    """The same step, with the forward and backward passes under torch.compile."""

    name = "compile"

    def __init__(self, learner: Learner, batch_source: BatchSource) -> None:
        super().__init__(learner, batch_source)
        self._score = torch.compile(self._score)
