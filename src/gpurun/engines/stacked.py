"""Trains many seeds of one small dense model as a single batched computation.

Each seed keeps its own learner and its own `fit`. Their tensors become slices of shared ones, and
whichever asks for a step first computes it for all. So the loops must take turns, step by step,
except over the steps that `Stack.run_ahead` takes for them.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from gpurun.contract.errors import RunError
from gpurun.data.batch_source import BatchSource
from gpurun.engines import Declined
from gpurun.engines.dense import Dense
from gpurun.engines.engine import Engine
from gpurun.optim.learner import Learner
from gpurun.optim.optimizers import Functional


class Stacked(Engine):
    """One seed's engine. Until `join` is called with others, it is a stack of one."""

    name = "stacked"

    def __init__(self, learner: Learner, batch_source: BatchSource) -> None:
        self.dense = Dense(learner, batch_source)
        if self.dense.has_modes:
            raise Declined("dropout and BatchNorm act on each seed apart")
        schedule = learner.optimizer.schedule
        if schedule and not schedule.is_same_for_all_seeds:
            raise Declined("the scheduler may act on each seed apart")
        if not batch_source.split.is_in_memory:
            raise Declined("the data is streamed")
        self.stack: Stack | None = None
        self.index = 0
        """This seed's place in the stack."""

    def step(self, step: int) -> dict[str, Tensor | float]:
        stack = self.stack or join([self])
        return {"loss": stack.losses(step)[self.index]}


def join(members: Sequence[Stacked]) -> "Stack":
    """Makes one stack of these engines, which must be at the same step and alike in `shapes`."""
    stack = Stack([member.dense for member in members])
    for index, member in enumerate(members):
        member.stack = stack
        member.index = index
    return stack


def shapes(member: Stacked) -> object:
    """Returns a key that is equal for engines that can share a stack."""
    dense = member.dense
    sizes = [parameter.shape for parameter in dense.learner.parameters.values()]
    return len(dense.batch_source.split), repr(sizes), repr(dense.layers)


class Stack:
    """The weights and the optimizer's state of several seeds, and the step that moves them all."""

    def __init__(self, members: Sequence[Dense]) -> None:
        first = members[0]
        learners = [member.learner for member in members]
        weights = {
            name: _share([learner.parameters[name] for learner in learners])
            for name in first.learner.parameters
        }
        self._members = members
        self._optimizer = _shared_optimizer(learners, weights)
        self._backprop = first.plan(weights)
        self._constant_batch = None
        if first.batch_source.is_constant:
            self._constant_batch = self._batch(0)
        self._latest_step: int | None = -1
        """None during a step, and so for good after one that failed."""
        self._latest_losses: Sequence[Tensor | float] = ()
        self._unreported_error: Exception | None = None

    def losses(self, step: int) -> Sequence[Tensor | float]:
        """Returns each seed's loss at this step, which the first seed to ask takes for all."""
        if step == self._latest_step:
            return self._latest_losses
        if self._latest_step is None:
            error = self._unreported_error
            self._unreported_error = None
            raise error or RunError("the shared step failed in another seed's turn")
        losses = self._take_step(step)
        # On the CPU a read waits for nothing, and costs less than a tensor for each seed.
        self._latest_losses = losses.tolist() if losses.is_cpu else losses.unbind()
        return self._latest_losses

    def run_ahead(self, steps: Iterable[int], must_pause: Callable[[], bool]) -> list[list[float]]:
        """Takes these steps without giving the seeds their turns, and returns each seed's losses.

        It ends early when it must pause, or before a step that fails. That error is kept until a
        seed asks for the step, by when every seed has counted the steps before it.
        """
        taken = []
        for step in steps:
            if must_pause() or self._latest_step is None:
                break
            try:
                taken.append(self._take_step(step))
            except Exception as error:
                self._unreported_error = error
        if not taken:
            return [[] for _ in self._members]
        return torch.stack(taken, dim=1).tolist()

    def _take_step(self, step: int) -> Tensor:
        optimizer = self._optimizer
        self._latest_step = None
        optimizer.follow(step)
        inputs, target = self._constant_batch or self._batch(step)
        # Each operation then skips autograd's bookkeeping.
        with torch.inference_mode():
            losses = self._backprop(self._members[0].loss, inputs, target, optimizer.lr)
        if self._backprop.gradients:
            optimizer.step(self._backprop.gradients)
        self._latest_step = step
        return losses

    def _batch(self, step: int) -> tuple[Tensor, Tensor]:
        inputs, targets = zip(*(member.matrices(step) for member in self._members), strict=True)
        return torch.stack(inputs), torch.stack(targets)


def _shared_optimizer(learners: Sequence[Learner], weights: Mapping[str, Tensor]) -> Functional:
    """Returns an optimizer of the stacked weights, whose state the seeds' optimizers are views of.

    Every built-in update works element by element, so no seed can reach another.
    """
    optimizers = [each.optimizer for each in learners if isinstance(each.optimizer, Functional)]
    shared = copy.copy(optimizers[0])
    shared.parameters = dict(weights)
    shared.slots = {}
    for slot, first_tensors in optimizers[0].slots.items():
        shared.slots[slot] = {}
        for name, first in first_tensors.items():
            tensors = [optimizer.slots[slot][name] for optimizer in optimizers]
            if first.ndim:
                shared.slots[slot][name] = _share(tensors)
            else:
                shared.slots[slot][name] = _share_counter(tensors)
    return shared


def _share(tensors: Sequence[Tensor]) -> Tensor:
    """Stacks the tensors, and makes each a view of its slice."""
    shared = torch.stack([tensor.detach() for tensor in tensors])
    for index, tensor in enumerate(tensors):
        tensor.data = shared[index]
    return shared


def _share_counter(counters: Sequence[Tensor]) -> Tensor:
    """Makes the seeds' step counters views of a single one."""
    shared = counters[0].clone()
    for counter in counters:
        counter.data = shared
    return shared
