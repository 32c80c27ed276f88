"""Watches a script's first updates: what it builds, reads and calls, and the new weights."""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import optimizer as torch_optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gpurun.data.batches import leaves, mapped
from gpurun.drafting.loops import Loops
from gpurun.runtime.randomness import Generators
from gpurun.usercode.autograd_graph import nodes_behind, reaches
from gpurun.usercode.patching import wrapping
from gpurun.usercode.rules import Stop, TrainingStarts, users_frames

UPDATES = 3
_MOST_PASSES = 1000
# Each holds on to its graph, and a script may evaluate its model before it trains.
_CALLS_KEPT = 16
_CLIPPING = inspect.unwrap(nn.utils.clip_grad_norm_).__code__

Weights = dict[str, Tensor]
RandomState = dict[str, Tensor]


class Construction(NamedTuple):
    """The call that made a module or a scheduler."""

    made: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    random_state: RandomState


class Fetch(NamedTuple):
    """A batch that a DataLoader has given."""

    loader: DataLoader[Any]
    batch: Any
    random_state: RandomState


@dataclass(kw_only=True)
class Call:
    """A call of a module, or of a function that may be a loss."""

    callee: Any
    args: list[Any]
    """Copies, since the call may change them."""
    options: dict[str, Any]
    """A function's other arguments, by name."""
    random_state: RandomState
    buffers: Weights
    is_mixed: bool
    """It ran under autocast on the CPU."""
    result: Any = None

    @property
    def has_weights(self) -> bool:
        return isinstance(self.callee, nn.Module) and bool(list(self.callee.parameters()))


class Pass(NamedTuple):
    """A backward pass, and what led to its loss."""

    loss: Tensor
    calls: list[Call]
    fetch: Fetch | None
    tensors_at_hand: list[Tensor]
    """Those in the variables of the function that called it. The target may be among them."""


@dataclass(kw_only=True)
class Update:
    """An optimizer's step, and the passes before it."""

    passes: list[Pass] = field(default_factory=list)
    optimizer: Optimizer | None = None
    rate: float = 0.0
    scheduler_steps: list[int] = field(default_factory=list)
    """How often each scheduler had been stepped."""
    clipping: dict[str, Any] | None = None
    """The arguments of clip_grad_norm_."""
    has_closure: bool = False
    weights_before: dict[Tensor, Tensor] = field(default_factory=dict)
    gradients: dict[Tensor, Tensor] = field(default_factory=dict)
    weights_after: dict[Tensor, Tensor] = field(default_factory=dict)


class Watcher:
    """Records what the script does inside `watching`, and stops it after its third update."""

    def __init__(self) -> None:
        self.updates: list[Update] = []
        self.constructions: dict[int, Construction] = {}
        self.first_groups: dict[Optimizer, dict[str, Any]] = {}
        """Each optimizer's settings, before any scheduler has changed them."""
        self.stop: Stop | None = None
        """Where an import would stop."""
        self.loops = Loops([])
        """Those round that line."""
        self._generators = Generators()
        self._update = Update()
        self._calls: deque[Call] = deque(maxlen=_CALLS_KEPT)
        self._open_call: tuple[FrameType, Call] | None = None
        self._loaders: dict[Any, DataLoader[Any]] = {}
        """By their iterators."""
        self._fetch: Fetch | None = None
        self._is_watching = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Hooks into torch's constructors, DataLoaders and optimizers.

        Python cannot take a `__new__` back, so this is for a process that ends afterwards.
        """
        for kind in (nn.Module, LRScheduler):
            kind.__new__ = self._construct  # type: ignore[method-assign,assignment]
        with ExitStack() as undo:
            self._is_watching = True
            undo.callback(setattr, self, "_is_watching", False)
            undo.callback(sys.setprofile, None)
            undo.enter_context(wrapping(Optimizer, "add_param_group", self._add_group))
            undo.enter_context(wrapping(DataLoader, "__iter__", self._iterate))
            undo.enter_context(wrapping(_BaseDataLoaderIter, "__next__", self._read))
            undo.enter_context(torch_optimizer.register_optimizer_step_pre_hook(self._before_step))
            undo.enter_context(torch_optimizer.register_optimizer_step_post_hook(self._after_step))
            yield

    @property
    def passes(self) -> list[Pass]:
        return [each for update in self.updates for each in update.passes]

    @property
    def schedulers(self) -> list[Any]:
        made = (construction.made for construction in self.constructions.values())
        return [each for each in made if isinstance(each, LRScheduler)]

    # What the script builds and reads

    def _construct(self, kind: type, /, *args: Any, **kwargs: Any) -> Any:
        made: Any = object.__new__(kind)
        if self._is_watching:
            state = self._generators.state()
            self.constructions[id(made)] = Construction(made, args, kwargs, state)
        return made

    def _add_group(
        self, add: Callable[..., None], optimizer: Optimizer, *group: Any, **named: Any
    ) -> None:
        add(optimizer, *group, **named)
        self.first_groups[optimizer] = dict(optimizer.param_groups[0])
        # Only from here on, since it slows all Python down.
        sys.setprofile(self._on_event)

    def _iterate(self, iterate: Callable[..., Any], loader: DataLoader[Any]) -> Any:
        iterator = iterate(loader)
        self._loaders[iterator] = loader
        return iterator

    def _read(self, read: Callable[..., Any], iterator: Any) -> Any:
        with _unwatched():
            batch = read(iterator)
            state = self._generators.state()
            self._fetch = Fetch(self._loaders[iterator], _copied(batch), state)
        return batch

    # What it calls

    def _on_event(self, frame: FrameType, event: str, value: Any) -> None:
        """Picks backward passes, clipping and models' calls out of all calls and returns."""
        if event == "call" and frame.f_code is torch.autograd.backward.__code__:
            self._before_backward(frame)
        elif self._open_call:
            if event == "return" and frame is self._open_call[0]:
                self._open_call[1].result = value
                self._open_call = None
        elif event == "return" and frame.f_code is _CLIPPING:
            # By now it has made a list of the parameters.
            self._update.clipping = dict(frame.f_locals)
        elif event == "call" and torch.is_grad_enabled():
            self._note_call(frame)

    def _note_call(self, frame: FrameType) -> None:
        """Records a call of a module or of a loss. The calls inside it are passed over."""
        found = _callee_and_arguments(frame)
        if not found:
            return
        callee, args, options = found
        buffers = {}
        if isinstance(callee, nn.Module):
            buffers = {
                name: buffer.clone()
                for name, buffer in callee.named_buffers()
                if not nn.parameter.is_lazy(buffer)
            }
        call = Call(
            callee=callee,
            args=_copied(args),
            options=options,
            random_state=self._generators.state(),
            buffers=buffers,
            is_mixed=torch.is_autocast_enabled("cpu"),
        )
        self._calls.append(call)
        self._open_call = (frame, call)

    def _before_backward(self, frame: FrameType) -> None:
        """Records a pass, with the calls that led to its loss."""
        losses = leaves(frame.f_locals["tensors"])
        nodes = nodes_behind(losses)
        optimized = (weight for group in self.first_groups.values() for weight in group["params"])
        if not self.stop and reaches(nodes, optimized):
            self._update.passes.clear()
            self.stop = Stop.at(frame)
            self.loops = Loops(users_frames(frame))
        calls = [
            call
            for call in self._calls
            if any(tensor.grad_fn in nodes for tensor in leaves(call.result))
        ]
        variables = users_frames(frame)[-1].f_locals.values()
        at_hand = [value for value in variables if isinstance(value, Tensor)]
        self._update.passes.append(Pass(losses[0], calls, self._fetch, at_hand))
        if len(self._update.passes) == 1:
            self._update.weights_before = self._copy_weights(self._update)
        self._calls.clear()
        self._fetch = None
        if len(self._update.passes) > _MOST_PASSES:
            raise TrainingStarts

    # Its updates

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if len(self.updates) >= UPDATES:
            raise TrainingStarts
        update = self._update
        update.optimizer = optimizer
        update.rate = float(optimizer.param_groups[0].get("lr", 0))
        update.scheduler_steps = [scheduler.last_epoch for scheduler in self.schedulers]
        update.has_closure = any(map(callable, [*args, *kwargs.values()]))

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        update = self._update
        if update.has_closure:
            del update.passes[1:]
        update.weights_after = self._copy_weights(update)
        update.gradients = {
            weight: weight.grad.clone()
            for weight in update.weights_after
            if weight.grad is not None
        }
        self.updates.append(update)
        self._update = Update()
        if len(self.updates) >= UPDATES or not self.stop:
            raise TrainingStarts

    @staticmethod
    def _copy_weights(update: Update) -> dict[Tensor, Tensor]:
        """Copies the weights of the modules that the update's first pass went through."""
        calls = [call for each in update.passes[:1] for call in each.calls if call.has_weights]
        weights = (weight for call in calls for weight in call.callee.parameters())
        return {weight: weight.detach().clone() for weight in weights}


def _callee_and_arguments(frame: FrameType) -> tuple[Any, list[Any], dict[str, Any]] | None:
    """Recognises a module's call, or a function's that gets an output and a target."""
    code = frame.f_code
    variables = frame.f_locals
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    values = [variables.get(name) for name in names]
    if code is nn.Module._call_impl.__code__:
        return values[0], [*variables["args"], *variables["kwargs"].values()], {}
    if code.co_name == "forward" and values and isinstance(values[0], nn.Module):
        return values[0], values[1:], {}
    tensors = [value for value in values[:2] if isinstance(value, Tensor)]
    if len(tensors) < 2 or not any(tensor.requires_grad for tensor in tensors):
        return None
    assert frame.f_back
    at_hand = (*frame.f_globals.values(), *frame.f_back.f_locals.values())
    for function in filter(inspect.isfunction, at_hand):
        if function.__code__ is code:
            return function, values[:2], dict(zip(names[2:], values[2:], strict=True))
    return None


def _copied(value: Any) -> Any:
    return mapped(lambda tensor: tensor.detach().clone(), value)


@contextmanager
def _unwatched() -> Iterator[None]:
    listener = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(listener)
