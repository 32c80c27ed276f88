"""Replays the whole step as one captured graph, once that has agreed with eager steps."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.devices.active import ActiveDevice
from gpurun.engines import Declined, Mendable
from gpurun.engines.eager import Eager, Scalars
from gpurun.training.batch_source import BatchSource
from gpurun.training.batches import Batch, leaves, mapped
from gpurun.training.learner import Learner
from gpurun.training.optimizers import Functional
from gpurun.training.randomness import Generators

WARM_UP_STEPS = 3
CHECKED_REPLAYS = 2
# Of the step's own size: kernels that add in any order differ by more than one rounding.
_TOLERANCE = 0.02


class _Saved:
    """The state before a step that may have to be taken again."""

    def __init__(self, learner: Learner, generators: Generators) -> None:
        # An expanded buffer cannot be written to, by a step or by a rewind.
        tensors = learner.tensors().items()
        self.live = {key: t for key, t in tensors if t.is_contiguous() or 0 not in t.stride()}
        self.copies = _copies(self.live)
        self._generators, self._random = generators, generators.state()

    @torch.no_grad()
    def rewind(self) -> None:
        torch._foreach_copy_(list(self.live.values()), list(self.copies.values()))
        self._generators.restore(self._random)


class Graph:
    def __init__(self, learner: Learner, batch_source: BatchSource, device: ActiveDevice) -> None:
        optimizer = learner.optimizer
        if not isinstance(optimizer, Functional) or not optimizer.fused:
            raise Declined("the optimizer is not a fused built-in one")
        if optimizer.schedule and optimizer.schedule.cycles_momentum:
            raise Mendable(
                "a graph would freeze the momentum: set scheduler.cycle_momentum = false"
            )
        if "begun" in optimizer.slots:
            raise Declined("SGD with dampening decides on the host")
        if batch_source.ranks.size > 1:
            raise Declined("the run has several ranks")
        if optimizer.schedule and learner.precision == "fp64":
            raise Declined("a graph reads a scheduled rate as fp32")
        free = device.memory().free_bytes
        if free is not None and free < 4 * sum(t.nbytes for t in learner.tensors().values()):
            raise Declined("checking its replays would take more memory than is free")
        self.name = "graph"
        self.notes: list[str] = []
        self._learner, self._batch_source, self._device = learner, batch_source, device
        self._eager, self._optimizer = Eager(learner, batch_source), optimizer
        self._lr = optimizer.lr
        self._rate = torch.full((), self._lr, dtype=torch.float32, device=learner.device)
        optimizer.lr_on_device = self._rate if optimizer.schedule else None
        self._fixed = [Batch(mapped(torch.clone, b.data), b.rows) for b in batch_source.batches(0)]
        self._inputs = leaves(self._fixed)
        self._full_steps = 0
        self._outputs: Scalars = {}
        self._replay: Callable[[], None] | None = None

    def step(self, step: int) -> Scalars:
        if self._optimizer.lr != self._lr:
            self._lr = self._optimizer.lr
            self._rate.fill_(self._lr)
        replays = self._replay is not None and self._is_trusted
        batches = (
            self._fixed
            if replays and self._batch_source.is_constant
            else self._batch_source.batches(step)
        )
        if self.name == "eager":
            return self._eager.train_on(batches)
        if not self._load(batches):
            return self._or_else_eager("a short batch beside it", batches, self._short_step)
        if self._replay and replays:
            self._replay()
            return _copies(self._outputs)
        self._full_steps += 1
        if self._full_steps <= WARM_UP_STEPS:
            return self._or_else_eager("its warm-up", batches, self._warm_up)
        return self._or_else_eager("its capture or its check", batches, self._checked_replay)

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

    def _or_else_eager(
        self,
        what: str,
        batches: list[Batch],
        attempt: Callable[[list[Batch], _Saved], Scalars],
    ) -> Scalars:
        """Whatever happens, exactly one step is taken.

        A graph keeps its activations' memory, so an eager step beside it needs as much again.
        """
        saved = None
        try:
            saved = _Saved(self._learner, Generators(self._device))
            return attempt(batches, saved)
        except Exception as error:
            failure = (str(error) or repr(error)).splitlines()[0]
        # Outside the handler, whose traceback holds on to the failed step's memory.
        self._give_up(f"{what} failed: {failure}")
        if saved:
            saved.rewind()
        del saved
        return self._eager.train_on(batches)

    def _run_fixed(self) -> None:
        self._outputs = self._train_on_copies(self._fixed)
        # Or the next eager step would free them, and the graph's pool would seem to have grown.
        self._learner.forget_gradients()

    def _train_on_copies(self, batches: list[Batch]) -> Scalars:
        """A model that writes to its input must not spoil a batch that is needed again."""
        return self._eager.train_on([Batch(mapped(torch.clone, b.data), b.rows) for b in batches])

    def _short_step(self, batches: list[Batch], saved: _Saved) -> Scalars:
        return self._train_on_copies(batches)

    def _warm_up(self, batches: list[Batch], saved: _Saved) -> Scalars:
        self._device.backend.rehearse(self._run_fixed)
        return _copies(self._outputs)

    def _checked_replay(self, batches: list[Batch], saved: _Saved) -> Scalars:
        if self._replay is None:
            self._replay = self._device.backend.capture(self._run_fixed)
            saved.rewind()
        self._replay()
        live, before = saved.live, saved.copies
        replayed, replayed_loss = _copies(live), self._outputs["loss"].clone()
        saved.rewind()
        scalars = self._train_on_copies(batches)
        groups = [[k for k in live if k.startswith(part)] for part in ("model/", "optimizer")]
        weights = [f"model/{name}" for name in self._learner.parameters]
        losses = float(replayed_loss), float(scalars["loss"])
        same_loss = math.isclose(*losses, rel_tol=1e-2, abs_tol=1e-8) or all(
            map(math.isnan, losses)
        )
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
        self.notes.append(f"The engine is now eager, not graph: {reason.rstrip('.')}.")


def _copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _strays(keys: Iterable[str], before: Any, replayed: Any, eager: Any) -> bool:
    keys = [key for key in keys if eager[key].ndim and eager[key].is_floating_point()]

    def distance(other: Any) -> float:
        return float(nn.utils.get_total_norm([other[key] - eager[key] for key in keys]))

    return not distance(replayed) <= _TOLERANCE * distance(before)
