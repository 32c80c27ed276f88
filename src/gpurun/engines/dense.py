"""Takes the step for a stack of simple layers, without autograd."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from gpurun.data.batch_source import BatchSource
from gpurun.data.batches import split_batch
from gpurun.engines import Declined
from gpurun.engines.backprop import Backprop, stage_for
from gpurun.engines.dense_layers import ActivationLayer, LinearLayer, recognise
from gpurun.engines.engine import Engine
from gpurun.optim.learner import Learner
from gpurun.optim.optimizers import Functional, Sgd


class Dense(Engine):
    """Computes the forward and backward pass by hand, for the layers that it recognises."""

    name = "dense"

    def __init__(self, learner: Learner, batch_source: BatchSource) -> None:
        """Recognises the model's layers, or raises Declined."""
        self.learner = learner
        self.batch_source = batch_source
        self.layers = recognise(learner, batch_source)
        if not isinstance(learner.optimizer, Functional):
            raise Declined("the optimizer is not a built-in one")
        assert learner.objective.built_in
        self.loss = learner.objective.built_in
        self.has_modes = not all(
            isinstance(layer, LinearLayer | ActivationLayer) for layer in self.layers
        )
        """Some layer acts otherwise in training than in evaluation."""
        self._constant_batch = None
        if batch_source.is_constant:
            self._constant_batch = self.matrices(0)

    @cached_property
    def _backprop(self) -> Backprop:
        """Plans the pass at the first step, so for the threads that the run ends up with."""
        return self.plan(self.learner.parameters)

    def plan(self, parameters: Mapping[str, Tensor]) -> Backprop:
        """Plans the pass over the learner's parameters, or over those of a stack of learners."""
        rows = self.batch_source.rows(0)
        gradients = None
        if not _is_plain_sgd(self.learner):
            gradients = {name: torch.empty_like(tensor) for name, tensor in parameters.items()}
        stages = [stage_for(layer, parameters, rows) for layer in self.layers]
        return Backprop(stages, gradients)

    def matrices(self, step: int) -> tuple[Tensor, Tensor]:
        """Returns the step's inputs and target, each with its rows flat."""
        (batch,) = self.batch_source.batches(step)
        inputs, target = split_batch(batch.data)
        if self.learner.objective.task == "classification":
            target = target.to(torch.int64)
        else:
            target = target.to(inputs.dtype)
        # Not `batch.rows`, since a collate function may leave some out.
        rows = inputs.shape[0]
        if inputs.ndim != 2:
            inputs = inputs.reshape(rows, -1)
        return inputs, target.reshape(rows, -1)

    def step(self, step: int) -> dict[str, Tensor]:
        inputs, target = self._constant_batch or self.matrices(step)
        backprop = self._backprop
        # Each operation then skips autograd's bookkeeping.
        with torch.inference_mode():
            loss = backprop(self.loss, inputs, target, self.learner.optimizer.lr)
        if backprop.gradients:
            self.learner.update(backprop.gradients)
        return {"loss": loss}


def _is_plain_sgd(learner: Learner) -> bool:
    """Whether an update only subtracts the gradient times the learning rate."""
    optimizer = learner.optimizer
    if not isinstance(optimizer, Sgd):
        return False
    return not (optimizer.slots or optimizer.options.weight_decay or learner.clip_norm)
