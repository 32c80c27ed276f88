"""Many seeds of one small dense model as a single batched computation.

Each seed keeps its own learner and its own `fit`. Their tensors become slices of shared ones, and
whichever asks for a step first computes it for all. So the loops must take turns, step by step.
"""

import copy
from collections.abc import Sequence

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
    """One seed's engine. Until `join` gives it company, it is a stack of one."""

    name = "stacked"

    def __init__(self, learner: Learner, batch_source: BatchSource) -> None:
        self.dense = Dense(learner, batch_source)
        if self.dense.has_modes:
            raise Declined("dropout and BatchNorm act on each seed apart")
        if (schedule := learner.optimizer.schedule) and not schedule.is_same_for_all_seeds:
            raise Declined("the scheduler may act on each seed apart")
        if not batch_source.split.is_in_memory:
            raise Declined("the data is streamed")
        self.stack: _Stack | None = None
        self.index = 0

    def step(self, step: int) -> dict[str, Tensor | float]:
        if self.stack is None:
            join([self])
        assert self.stack
        return {"loss": self.stack.losses(step)[self.index]}


def join(members: Sequence[Stacked]) -> None:
    """The members must be at the same step, and alike in `shapes`."""
    stack = _Stack([member.dense for member in members])
    for index, member in enumerate(members):
        member.stack, member.index = stack, index


def shapes(member: Stacked) -> object:
    dense = member.dense
    sizes = [p.shape for p in dense.learner.parameters.values()]
    return len(dense.batch_source.split), repr(sizes), repr(dense.layers)


class _Stack:
    def __init__(self, members: Sequence[Dense]) -> None:
        self._members, first = members, members[0]
        learners = [member.learner for member in members]
        weights = {
            name: _share([learner.parameters[name] for learner in learners])
            for name in first.learner.parameters
        }
        own = [lrn.optimizer for lrn in learners if isinstance(lrn.optimizer, Functional)]
        # Every built-in update works element by element, so no seed can reach another.
        self._optimizer = copy.copy(own[0])
        self._optimizer.parameters = weights
        self._optimizer.slots = {
            slot: {
                name: _share([o.slots[slot][name] for o in own], counter=not t.ndim)
                for name, t in each.items()
            }
            for slot, each in own[0].slots.items()
        }
        self._backprop = first.plan(weights)
        self._constant = self._matrices(0) if first.batch_source.is_constant else None
        self._step: int | None = -1
        self._losses: Sequence[Tensor | float] = ()

    def _matrices(self, step: int) -> tuple[Tensor, Tensor]:
        inputs, targets = zip(*(member.matrices(step) for member in self._members), strict=True)
        return torch.stack(inputs), torch.stack(targets)

    def losses(self, step: int) -> Sequence[Tensor | float]:
        if step != self._step:
            if self._step is None:
                raise RunError("the shared step failed in another seed's turn")
            self._step, optimizer = None, self._optimizer
            optimizer.follow(step)
            inputs, target = self._constant or self._matrices(step)
            losses = self._backprop(self._members[0].loss, inputs, target, optimizer.lr)
            if gradients := self._backprop.gradients:
                optimizer.step(gradients)
            # On the CPU a read waits for nothing, and costs less than a tensor for each seed.
            self._step, self._losses = step, losses.tolist() if losses.is_cpu else losses.unbind()
        return self._losses


def _share(tensors: Sequence[Tensor], counter: bool = False) -> Tensor:
    """Stacks the tensors, and makes each a view of its slice. A step counter is one for all."""
    shared = tensors[0].clone() if counter else torch.stack([t.detach() for t in tensors])
    for index, tensor in enumerate(tensors):
        tensor.data = shared if counter else shared[index]
    return shared
