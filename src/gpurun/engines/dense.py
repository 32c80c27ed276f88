"""The step for stacks of Linear and activation layers, without autograd."""

from functools import cached_property

import torch
from torch import Tensor

from gpurun.engines import Declined
from gpurun.engines.backprop import Linear, backpropagate, linear_for
from gpurun.engines.layers import recognise
from gpurun.training.batch_source import BatchSource
from gpurun.training.batches import split_batch
from gpurun.training.learner import Learner
from gpurun.training.optimizers import Functional, Sgd


def is_plain_sgd(learner: Learner) -> bool:
    optimizer = learner.optimizer
    if not isinstance(optimizer, Sgd):
        return False
    return not (optimizer.slots or optimizer.options.weight_decay or learner.clip_norm)


class Dense:
    name = "dense"

    def __init__(self, learner: Learner, batch_source: BatchSource) -> None:
        self.learner, self.batch_source = learner, batch_source
        self.notes: list[str] = []
        self.layers = recognise(learner, batch_source)
        if not isinstance(learner.optimizer, Functional):
            raise Declined("the optimizer is not a built-in one")
        assert learner.objective.built_in
        self.loss = learner.objective.built_in
        self._gradients = None
        if not is_plain_sgd(learner):
            self._gradients = {n: torch.empty_like(p) for n, p in learner.parameters.items()}
        self._constant = self.matrices(0) if batch_source.is_constant else None

    @cached_property
    def _linears(self) -> list[Linear]:
        """At the first step, since they are planned for the threads that the run ends up with."""
        rows = self.batch_source.rows(0)
        return [linear_for(layer, self.learner.parameters, rows) for layer in self.layers]

    def matrices(self, step: int) -> tuple[Tensor, Tensor]:
        """The step's inputs and target, each with its rows flat."""
        (batch,) = self.batch_source.batches(step)
        inputs, target = split_batch(batch.data)
        labels = self.learner.objective.task == "classification"
        target = target.to(torch.int64 if labels else inputs.dtype)
        return inputs.reshape(batch.rows, -1), target.reshape(batch.rows, -1)

    def step(self, step: int) -> dict[str, Tensor]:
        inputs, target = self._constant or self.matrices(step)
        lr = self.learner.optimizer.lr
        loss = backpropagate(self._linears, self.loss, inputs, target, self._gradients, lr)
        if self._gradients:
            self.learner.update(self._gradients)
        return {"loss": loss}
