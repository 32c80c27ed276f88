"""Replays the whole step as one captured graph, once that has agreed with eager steps."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gpurun.contract.messages import note
from gpurun.data.batch_source import BatchSource
from gpurun.data.batches import Batch, leaves, mapped
from gpurun.devices.active import ActiveDevice
from gpurun.engines import Declined
from gpurun.engines.eager import Eager, Scalars
from gpurun.engines.engine import Engine
from gpurun.engines.fused_update import FusedUpdate
from gpurun.engines.guards import Guards
from gpurun.engines.host_work import refusing_host_work
from gpurun.optim.learner import Learner
from gpurun.runtime.randomness import Generators

WARM_UP_STEPS = 3
CHECKED_REPLAYS = 2
# Of the step's own size: kernels that add in any order differ by more than one rounding.
_TOLERANCE = 0.02


class _Saved:
    """The state before a step that may have to be taken again."""

    def __init__(self, tensors: dict[str, Tensor], generators: Generators) -> None:
        # An expanded buffer cannot be written to, by a step or by a rewind.
        self.live = {k: t for k, t in tensors.items() if t.is_contiguous() or 0 not in t.stride()}
        self.copies = _copies(self.live)
        self._generators, self._random = generators, generators.state()

    @torch.no_grad()
    def rewind(self) -> None:
        torch._foreach_copy_(list(self.live.values()), list(self.copies.values()))
        self._generators.restore(self._random)


class Graph(Engine):
    """Warms up, captures, checks two replays, and then only replays.

    Whatever fails or changes, the step is taken eagerly, and so are all later ones.
    """

    def __init__(
        self, learner: Learner, batch_source: BatchSource, device: ActiveDevice, keeps_grads: bool
    ) -> None:
        """Prepares the graph's inputs and update, or raises Declined.

        With `keeps_grads`, each step leaves the parameters their `.grad`, as eager does.
        """
        self.name = "graph"
        self._learner = learner
        self._batch_source = batch_source
        self._device = device
        self._keeps_grads = keeps_grads
        self._update = FusedUpdate(learner, device.backend.fused_optimizers)
        _check_memory([*learner.tensors().values(), *self._update.tensors], device)
        fused_learner = copy.copy(learner)
        fused_learner.optimizers = self._update
        self._eager = Eager(fused_learner, batch_source)
        self._fixed = _cloned(batch_source.usual_batches())
        _check_only_tensors(self._fixed)
        self._inputs = leaves(self._fixed)
        self._form = _form(self._fixed)
        self._guards: Guards | None = None
        self._full_steps = 0
        self._outputs: Scalars = {}
        self._gradients: dict[str, Tensor] = {}
        self._replay: Callable[[], None] | None = None

    def add_guards(self) -> None:
        """Has each step check that the model and the optimizer are unchanged. May decline."""
        self._guards = Guards(self._learner, self._fixed[0].data)

    def step(self, step: int) -> Scalars:
        replays = self._replay is not None and self._is_trusted
        if replays and self._batch_source.is_constant:
            batches = self._fixed
        else:
            batches = self._batch_source.batches(step)
        self.notice_changes()
        if self.name == "eager":
            return self._eager.train_on(batches)
        try:
            is_full = self._load(batches)
        except Declined as reason:
            self._give_up(str(reason))
            return self._eager.train_on(batches)
        self._update.prepare()
        if not is_full:
            return self._or_else_eager("a short batch beside it", batches, self._short_step)
        if self._replay and replays:
            self._replay()
            return self._results()
        self._full_steps += 1
        if self._full_steps <= WARM_UP_STEPS:
            return self._or_else_eager("its warm-up", batches, self._warm_up)
        return self._or_else_eager("its capture or its check", batches, self._checked_replay)

    @property
    def _is_trusted(self) -> bool:
        return self._full_steps >= WARM_UP_STEPS + CHECKED_REPLAYS

    def notice_changes(self) -> None:
        try:
            if self._guards:
                self._check_unchanged(self._guards)
        except Declined as reason:
            self._give_up(str(reason))

    def _check_unchanged(self, guards: Guards) -> None:
        self._learner.adopt_unfrozen()
        self._update.check()
        try:
            guards.check()
        except Declined:
            if self._full_steps:
                raise
            # No step has run yet, so a callback has set the model up at the start.
            self.add_guards()

    def _load(self, batches: list[Batch]) -> bool:
        """Copies the batches into the graph's inputs. Returns False for ones with fewer rows."""
        if batches is self._fixed:
            return True
        if _form(batches) == self._form:
            torch._foreach_copy_(self._inputs, leaves(batches))
            return True
        for tensor, usual in zip(leaves(batches), self._inputs, strict=False):
            if tensor.shape[1:] != usual.shape[1:] or tensor.numel() > usual.numel():
                raise Declined("the batches differ in shape")
        return False

    def _or_else_eager(
        self,
        what: str,
        batches: list[Batch],
        attempt: Callable[[list[Batch], _Saved], Scalars],
    ) -> Scalars:
        """Makes the attempt, and takes the step again eagerly if it fails.

        A graph keeps its activations' memory, so an eager step beside it needs as much again.
        """
        saved = None
        try:
            saved = _Saved(self._state(), Generators(self._device))
            return attempt(batches, saved)
        except Declined as reason:
            failure = str(reason)
        except Exception as error:
            failure = f"{what} failed: {(str(error) or repr(error)).splitlines()[0]}"
        # Outside the handler, whose traceback holds on to the failed step's memory.
        if saved:
            saved.rewind()
        del saved
        self._give_up(failure)
        return self._eager.train_on(batches)

    def _state(self) -> dict[str, Tensor]:
        """Every tensor that a step may change, also those that no checkpoint holds."""
        tensors = self._learner.tensors()
        known = {tensor.data_ptr() for tensor in tensors.values()}
        for number, tensor in enumerate(self._guards.inputs if self._guards else ()):
            if tensor.data_ptr() not in known:
                tensors[f"input/{number}"] = tensor.detach()
        return tensors

    def _run_fixed(self) -> None:
        # A model that writes to its input must not spoil a batch that is needed again.
        self._outputs = self._eager.train_on(_cloned(self._fixed))
        if self._keeps_grads:
            self._gradients = self._learner.gradients()
        # Or the next eager step would free them, and the graph's pool would seem to have grown.
        self._learner.forget_gradients()

    def _results(self) -> Scalars:
        """Hands out copies of the scalars and gradients, which the next replay overwrites."""
        if self._gradients:
            copies = torch._foreach_mul(list(self._gradients.values()), 1.0)
            for name, gradient in zip(self._gradients, copies, strict=True):
                self._learner.parameters[name].grad = gradient
        return _copies(self._outputs)

    def _short_step(self, batches: list[Batch], saved: _Saved) -> Scalars:
        return self._eager.train_on(_cloned(batches))

    def _warm_up(self, batches: list[Batch], saved: _Saved) -> Scalars:
        self._device.backend.rehearse(self._run_fixed)
        return self._results()

    def _capture(self, saved: _Saved) -> Callable[[], None]:
        # In a step that is thrown away, since torch takes other kernels while it is watched.
        with refusing_host_work(self._learner.device):
            self._run_fixed()
        saved.rewind()
        self._gradients = {}
        replay = self._device.backend.capture(self._run_fixed)
        saved.rewind()
        return replay

    def _checked_replay(self, batches: list[Batch], saved: _Saved) -> Scalars:
        if self._replay is None:
            self._replay = self._capture(saved)
        self._replay()
        live, before = saved.live, saved.copies
        replayed, replayed_loss = _copies(live), self._outputs["loss"].clone()
        saved.rewind()
        scalars = self._eager.train_on(_cloned(batches))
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
        self.name = "eager"
        note(f"The engine is now eager, not graph: {reason.rstrip('.')}.")
        self._update.release()
        self._eager = Eager(self._learner, self._batch_source)
        self._replay = None
        self._guards = None
        self._outputs = {}
        self._gradients = {}


def _check_memory(state: list[Tensor], device: ActiveDevice) -> None:
    free = device.memory().free_bytes
    sizes = {id(tensor): tensor.nbytes for tensor in state}
    if free is not None and free < 4 * sum(sizes.values()):
        raise Declined("checking its replays would take more memory than is free")


def _check_only_tensors(batches: list[Batch]) -> None:
    """Declines a batch with more than tensors, since only those are copied in for a replay."""
    copied = set(map(id, leaves(batches)))
    for each in tree_leaves([batch.data for batch in batches]):
        if each is not None and id(each) not in copied:
            raise Declined(f"a batch holds a {type(each).__name__} that a replay would not renew")


def _form(batches: list[Batch]) -> list[Any]:
    """The batches, with each tensor's shape and type in its place."""
    return [mapped(lambda tensor: (tensor.shape, tensor.dtype), batch.data) for batch in batches]


def _cloned(batches: list[Batch]) -> list[Batch]:
    return [Batch(mapped(torch.clone, batch.data), batch.rows) for batch in batches]


def _copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _strays(keys: Iterable[str], before: Any, replayed: Any, eager: Any) -> bool:
    keys = [key for key in keys if eager[key].ndim and eager[key].is_floating_point()]

    def distance(other: Any) -> float:
        return float(nn.utils.get_total_norm([other[key] - eager[key] for key in keys]))

    return not distance(replayed) <= _TOLERANCE * distance(before)
