"""Replays the whole step as one captured graph, once that has agreed with eager steps."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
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
# A share of the step's own size: kernels that add in any order differ by more than one rounding.
_TOLERANCE = 0.02


class _Snapshot:
    """The state before a step that may have to be taken again."""

    def __init__(self, tensors: dict[str, Tensor], generators: Generators) -> None:
        self.live = {name: tensor for name, tensor in tensors.items() if _is_writable(tensor)}
        self.copies = _copies(self.live)
        self._generators = generators
        self._random_state = generators.state()

    @torch.no_grad()
    def rewind(self) -> None:
        torch._foreach_copy_(list(self.live.values()), list(self.copies.values()))
        self._generators.restore(self._random_state)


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
        self._fixed_batches = _cloned(batch_source.usual_batches())
        """The graph's inputs, into which each step's batches are copied."""
        _check_only_tensors(self._fixed_batches)
        self._fixed_tensors = _tensors_of(self._fixed_batches)
        self._shapes = _shapes_of(self._fixed_batches)
        self._guards: Guards | None = None
        self._full_steps = 0
        """How many steps on full batches have been warm-ups or checked replays."""
        self._outputs: Scalars = {}
        self._gradients: dict[str, Tensor] = {}
        self._replay: Callable[[], None] | None = None

    def add_guards(self) -> None:
        """Has each step check that the model and the optimizer are unchanged. May decline."""
        self._guards = Guards(self._learner, self._fixed_batches[0].data)

    def step(self, step: int) -> Scalars:
        only_replays = self._replay is not None and self._is_trusted
        if only_replays and self._batch_source.is_constant:
            batches = self._fixed_batches
        else:
            batches = self._batch_source.batches(step)
        self.notice_changes()
        if self.name == "eager":
            return self._eager.train_on(batches)
        try:
            is_full = self._load(batches)
        except Declined as reason:
            self._go_eager(str(reason))
            return self._eager.train_on(batches)
        self._update.prepare()
        if not is_full:
            return self._try_or_go_eager("a short batch beside it", batches, self._short_step)
        if self._replay and only_replays:
            self._replay()
            return self._results()
        self._full_steps += 1
        if self._full_steps <= WARM_UP_STEPS:
            return self._try_or_go_eager("its warm-up", batches, self._warm_up)
        return self._try_or_go_eager("its capture or its check", batches, self._checked_replay)

    @property
    def _is_trusted(self) -> bool:
        return self._full_steps >= WARM_UP_STEPS + CHECKED_REPLAYS

    def notice_changes(self) -> None:
        if not self._guards:
            return
        try:
            self._check_unchanged(self._guards)
        except Declined as reason:
            self._go_eager(str(reason))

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
        if batches is self._fixed_batches or not self._fixed_tensors:
            return True
        if _shapes_of(batches) == self._shapes:
            torch._foreach_copy_(self._fixed_tensors, _tensors_of(batches))
            return True
        for tensor, usual in zip(_tensors_of(batches), self._fixed_tensors, strict=False):
            if tensor.shape[1:] != usual.shape[1:] or tensor.numel() > usual.numel():
                raise Declined("the batches differ in shape")
        return False

    def _try_or_go_eager(
        self,
        description: str,
        batches: list[Batch],
        attempt: Callable[[list[Batch], _Snapshot], Scalars],
    ) -> Scalars:
        """Makes the attempt, and takes the step again eagerly if it fails.

        A graph keeps its activations' memory, so an eager step beside it needs as much again.
        """
        snapshot = None
        try:
            snapshot = _Snapshot(self._state(), Generators(self._device))
            return attempt(batches, snapshot)
        except Declined as reason:
            failure = str(reason)
        except Exception as error:
            message = str(error) or repr(error)
            failure = f"{description} failed: {message.splitlines()[0]}"
        # Outside the handler, whose traceback holds on to the failed step's memory.
        if snapshot:
            snapshot.rewind()
        del snapshot
        self._go_eager(failure)
        return self._eager.train_on(batches)

    def _state(self) -> dict[str, Tensor]:
        """Returns every tensor that a step may change, also those that no checkpoint holds."""
        tensors = self._learner.tensors()
        if not self._guards:
            return tensors
        known = {tensor.data_ptr() for tensor in tensors.values()}
        for number, tensor in enumerate(self._guards.inputs):
            if tensor.data_ptr() not in known:
                tensors[f"input/{number}"] = tensor.detach()
        return tensors

    def _step_on_fixed_batches(self) -> None:
        """Takes the step that the graph captures."""
        # A model that writes to its input must not spoil a batch that is needed again.
        self._outputs = self._eager.train_on(_cloned(self._fixed_batches))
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

    def _short_step(self, batches: list[Batch], snapshot: _Snapshot) -> Scalars:
        return self._eager.train_on(_cloned(batches))

    def _warm_up(self, batches: list[Batch], snapshot: _Snapshot) -> Scalars:
        self._device.backend.rehearse(self._step_on_fixed_batches)
        return self._results()

    def _capture(self, snapshot: _Snapshot) -> Callable[[], None]:
        """Checks that the step does no work on the CPU, captures it, and returns the replay."""
        # In a step that is thrown away, since torch takes other kernels while it is watched.
        with refusing_host_work(self._learner.device):
            self._step_on_fixed_batches()
        snapshot.rewind()
        self._gradients = {}
        replay = self._device.backend.capture(self._step_on_fixed_batches)
        snapshot.rewind()
        return replay

    def _checked_replay(self, batches: list[Batch], snapshot: _Snapshot) -> Scalars:
        """Replays the step, takes it again eagerly, and goes eager if the two differ."""
        if self._replay is None:
            self._replay = self._capture(snapshot)
        self._replay()
        replayed = _copies(snapshot.live)
        replayed_loss = self._outputs["loss"].clone()
        snapshot.rewind()
        scalars = self._eager.train_on(_cloned(batches))
        is_same_loss = _is_same_loss(float(replayed_loss), float(scalars["loss"]))
        if not is_same_loss or not self._is_same_state(snapshot, replayed):
            self._go_eager("a replay did not match the eager step")
        elif self._has_overflowed(snapshot):
            # Both skipped the update, which proves nothing.
            self._full_steps -= 1
        return scalars

    def _is_same_state(self, snapshot: _Snapshot, replayed: dict[str, Tensor]) -> bool:
        """Compares the parameters, the whole model and the optimizers' state, each by itself."""
        parameters = [f"model/{name}" for name in self._learner.parameters]
        model = [key for key in snapshot.live if key.startswith("model/")]
        optimizers = [key for key in snapshot.live if key.startswith("optimizer")]
        return all(
            _is_close(keys, before=snapshot.copies, replayed=replayed, eager=snapshot.live)
            for keys in (parameters, model, optimizers)
        )

    def _has_overflowed(self, snapshot: _Snapshot) -> bool:
        if not self._learner.loss_scale:
            return False
        return bool(snapshot.live["scaler/scale"] < snapshot.copies["scaler/scale"])

    def _go_eager(self, reason: str) -> None:
        self.name = "eager"
        note(f"The engine is now eager, not graph: {reason.rstrip('.')}.")
        self._update.release()
        self._eager = Eager(self._learner, self._batch_source)
        self._replay = None
        self._guards = None
        self._outputs = {}
        self._gradients = {}


def _check_memory(state: list[Tensor], device: ActiveDevice) -> None:
    """Declines unless the copies of the state that a checked replay needs would fit."""
    free = device.memory().free_bytes
    sizes = {id(tensor): tensor.nbytes for tensor in state}
    if free is not None and free < 4 * sum(sizes.values()):
        raise Declined("checking its replays would take more memory than is free")


def _check_only_tensors(batches: list[Batch]) -> None:
    """Declines a batch with more than tensors, since only those are copied in for a replay."""
    copied = set(map(id, _tensors_of(batches)))
    for leaf in tree_leaves([batch.data for batch in batches]):
        if leaf is not None and id(leaf) not in copied:
            raise Declined(f"a batch holds a {type(leaf).__name__} that a replay would not renew")


def _tensors_of(batches: list[Batch]) -> list[Tensor]:
    return [tensor for batch in batches for tensor in leaves(batch.data)]


def _shapes_of(batches: list[Batch]) -> list[Any]:
    """Returns the batches, with each tensor's shape and type in its place."""
    return [mapped(lambda tensor: (tensor.shape, tensor.dtype), batch.data) for batch in batches]


def _cloned(batches: list[Batch]) -> list[Batch]:
    return [Batch(mapped(torch.clone, batch.data), batch.rows) for batch in batches]


def _copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _is_writable(tensor: Tensor) -> bool:
    """False for an expanded buffer, which neither a step nor a rewind can write to."""
    return tensor.is_contiguous() or 0 not in tensor.stride()


def _is_same_loss(replayed: float, eager: float) -> bool:
    if math.isnan(replayed) and math.isnan(eager):
        return True
    return math.isclose(replayed, eager, rel_tol=1e-2, abs_tol=1e-8)


def _is_close(
    keys: Iterable[str],
    *,
    before: dict[str, Tensor],
    replayed: dict[str, Tensor],
    eager: dict[str, Tensor],
) -> bool:
    """Whether the replay ended near the eager step, relative to how far that step went."""
    compared = [key for key in keys if eager[key].ndim and eager[key].is_floating_point()]
    if not compared:
        return True

    def distance_to_eager(state: dict[str, Tensor]) -> float:
        # Not get_total_norm, whose last kernel takes as long to load as 250 small steps do.
        norms = torch._foreach_norm([state[key] - eager[key] for key in compared])
        return math.hypot(*torch.stack(norms).tolist())

    return distance_to_eager(replayed) <= _TOLERANCE * distance_to_eager(before)
