"""The step for stacks of simple layers, without autograd."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from gpurun.data.batch_source import BatchSource
from gpurun.data.batches import split_batch
from gpurun.engines import Declined
from gpurun.engines.backprop import Backprop, stage_for
from gpurun.engines.dense_layers import Activation, Affine, recognise
from gpurun.engines.engine import Engine
from gpurun.optim.learner import Learner
from gpurun.optim.optimizers import Functional, Sgd


def _is_plain_sgd(learner: Learner) -> bool:
    optimizer = learner.optimizer
    if not isinstance(optimizer, Sgd):
        return False
    return not (optimizer.slots or optimizer.options.weight_decay or learner.clip_norm)


class Dense(Engine):
    name = "dense"

    def __init__(self, learner: Learner, batch_source: BatchSource) -> None:
        self.learner, self.batch_source = learner, batch_source
        self.layers = recognise(learner, batch_source)
        if not isinstance(learner.optimizer, Functional):
            raise Declined("the optimizer is not a built-in one")
        assert learner.objective.built_in
        self.loss = learner.objective.built_in
        self.has_modes = not all(isinstance(layer, Affine | Activation) for layer in self.layers)
        self._constant = self.matrices(0) if batch_source.is_constant else None

    @cached_property
    def _backprop(self) -> Backprop:
        """At the first step, since it is planned for the threads that the run ends up with."""
        return self.plan(self.learner.parameters)

    def plan(self, parameters: Mapping[str, Tensor]) -> Backprop:
        """`parameters` are the learner's, or those of a stack of such learners."""
        rows, gradients = self.batch_source.rows(0), None
        if not _is_plain_sgd(self.learner):
            gradients = {name: torch.empty_like(each) for name, each in parameters.items()}
        return Backprop([stage_for(layer, parameters, rows) for layer in self.layers], gradients)

    def matrices(self, step: int) -> tuple[Tensor, Tensor]:
        """The step's inputs and target, each with its rows flat."""
        (batch,) = self.batch_source.batches(step)
        inputs, target = split_batch(batch.data)
        labels = self.learner.objective.task == "classification"
        target = target.to(torch.int64 if labels else inputs.dtype)
        # Not `batch.rows`, since a collate function may leave some out.
        rows = inputs.shape[0]
        return inputs if inputs.ndim == 2 else inputs.reshape(rows, -1), target.reshape(rows, -1)

    def step(self, step: int) -> dict[str, Tensor]:
        inputs, target = self._constant or self.matrices(step)
        backprop = self._backprop
        # Each operation then skips autograd's bookkeeping.
        with torch.inference_mode():
            loss = backprop(self.loss, inputs, target, self.learner.optimizer.lr)
        if gradients := backprop.gradients:
            self.learner.update(gradients)
        return {"loss": loss}
