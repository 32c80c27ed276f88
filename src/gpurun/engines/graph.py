"""Replays the whole step as one captured graph, once that has agreed with eager steps."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gpurun.engines import Declined
from gpurun.engines.eager import Eager, Scalars
from gpurun.training.batches import Batch, leaves, mapped
from gpurun.training.feed import Feed
from gpurun.training.learner import Learner
from gpurun.training.optimizers import Functional
from gpurun.training.placement import Placement
from gpurun.training.randomness import Generators

WARM_UP_STEPS = 3
CHECKED_REPLAYS = 2
# Of the step's own size: kernels that add in any order differ by more than one rounding.
_TOLERANCE = 0.02


class Graph:
    def __init__(self, learner: Learner, feed: Feed, placement: Placement) -> None:
        optimizer = learner.optimizer
        if not isinstance(optimizer, Functional) or not optimizer.fused:
            raise Declined("the optimizer is not a fused built-in one")
        if learner.schedule.cycles_momentum:
            raise Declined(
                "a graph would freeze the momentum: set scheduler.cycle_momentum = false"
            )
        if "begun" in optimizer.slots:
            raise Declined("SGD with dampening decides on the host")
        if feed.ranks.size > 1:
            raise Declined("the run has several ranks")
        if learner.schedule.options and learner.precision == "fp64":
            raise Declined("a graph reads a scheduled rate as fp32")
        free = placement.memory().free_bytes
        if free is not None and free < 4 * sum(t.nbytes for t in learner.state()[0].values()):
            raise Declined("checking its replays would take more memory than is free")
        self.name = "graph"
        self.notes: list[str] = []
        self._learner, self._feed, self._placement = learner, feed, placement
        self._eager, self._optimizer = Eager(learner, feed), optimizer
        self._lr = optimizer.lr
        self._rate = torch.full((), self._lr, dtype=torch.float32, device=learner.device)
        optimizer.lr_on_device = self._rate if learner.schedule.options else None
        self._fixed = [Batch(mapped(torch.clone, b.data), b.rows) for b in feed.batches(0)]
        self._inputs = leaves(self._fixed)
        self._full_steps = 0
        self._outputs: Scalars = {}
        self._replay: Callable[[], None] | None = None

    def step(self, step: int) -> Scalars:
        if self._optimizer.lr != self._lr:
            self._lr = self._optimizer.lr
            self._rate.fill_(self._lr)
        if self.name == "graph" and self._replay and self._feed.is_constant and self._is_trusted:
            batches = self._fixed
        else:
            batches = self._feed.batches(step)
        if self.name == "eager" or not self._load(batches):
            return self._eager.train_on(batches)
        if not self._is_trusted:
            self._full_steps += 1
            return self._on_trial(batches)
        assert self._replay
        self._replay()
        return {name: value.clone() for name, value in self._outputs.items()}

    @property
    def _is_trusted(self) -> bool:
        return self._full_steps >= WARM_UP_STEPS + CHECKED_REPLAYS

    def _load(self, batches: list[Batch]) -> bool:
        """Copies the batches into the graph's inputs. False if they do not fit, as a short one."""
        tensors = leaves(batches)
        if [t.shape for t in tensors] != [t.shape for t in self._inputs]:
            return False
        if batches is not self._fixed:
            torch._foreach_copy_(self._inputs, tensors)
        return True

    def _run_fixed(self) -> None:
        # On copies: a model that writes to its input must not spoil a constant batch.
        batches = [Batch(mapped(torch.clone, b.data), b.rows) for b in self._fixed]
        self._outputs = self._eager.train_on(batches)

    def _on_trial(self, batches: list[Batch]) -> Scalars:
        """A warm-up step or a checked replay. Whatever happens, exactly one step is taken."""
        backend, generators = self._placement.backend, Generators(self._placement)
        live = self._learner.state()[0]
        before, random = _copies(live), generators.state()

        def rewind() -> None:
            torch._foreach_copy_(list(live.values()), list(before.values()))
            generators.restore(random)

        failure = None
        try:
            if self._full_steps <= WARM_UP_STEPS:
                backend.rehearse(self._run_fixed)
                return _copies(self._outputs)
            if self._replay is None:
                self._learner.forget_gradients()
                self._replay = backend.capture(self._run_fixed)
                rewind()
            self._replay()
            replayed, replayed_loss = _copies(live), self._outputs["loss"].clone()
        except Exception as error:
            failure = (str(error) or repr(error)).splitlines()[0]
        # Outside the handler, whose traceback holds on to the failed step's memory.
        rewind()
        if failure:
            stage = "warm-up" if self._full_steps <= WARM_UP_STEPS else "capture"
            self._give_up(f"its {stage} failed: {failure}")
            before.clear()
            return self._eager.train_on(batches)
        scalars = self._eager.train_on(batches)
        groups = [
            [k for k in live if k.partition("/")[0] == part] for part in ("model", "optimizer")
        ]
        weights = [f"model/{name}" for name in self._learner.parameters]
        same_loss = torch.allclose(replayed_loss, scalars["loss"], rtol=1e-2, equal_nan=True)
        if not same_loss or any(
            _strays(keys, before, replayed, live) for keys in (weights, *groups)
        ):
            self._give_up("a replay did not match the eager step")
        elif self._learner.loss_scale and live["scaler/scale"] < before["scaler/scale"]:
            # Both skipped the update for an overflow, which proves nothing.
            self._full_steps -= 1
        return scalars

    def _give_up(self, reason: str) -> None:
        self.name, self._replay, self._optimizer.lr_on_device = "eager", None, None
        self._outputs = {}
        self.notes.append(f"The engine is now eager, not graph: {reason}.")


def _copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _strays(keys: Iterable[str], before: Any, replayed: Any, eager: Any) -> bool:
    gap = moved = 0.0
    for key in keys:
        if eager[key].ndim and eager[key].is_floating_point():
            gap += float((replayed[key] - eager[key]).double().square().sum())
            moved += float((before[key] - eager[key]).double().square().sum())
    return not gap <= _TOLERANCE**2 * moved
