"""Saves and restores a module: its weights, and what its state_dict leaves out."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gpurun.contract.errors import InputError
from gpurun.model.ties import tied_views

Result = TypeVar("Result")


@dataclass(frozen=True)
class Weights:
    model: nn.Module

    def state_dict(self) -> dict[str, Any]:
        return self.model.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        restore_weights(self.model, state, "the checkpoint")


@dataclass(frozen=True)
class LossState:
    """The buffers of a loss that is a module, such as a running mean."""

    loss: nn.Module

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self.loss.named_buffers())

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        load_buffers(self.loss, state)


def loose_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The non-persistent ones, which a state_dict leaves out."""
    kept = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name not in kept}


def copy_of_weights(model: nn.Module) -> dict[str, Tensor]:
    """With the non-persistent buffers."""
    every = model.state_dict() | loose_buffers(model)
    return {name: tensor.detach().clone() for name, tensor in every.items()}


def train_except(model: nn.Module, in_eval_mode: list[nn.Module]) -> None:
    model.train()
    for module in in_eval_mode:
        module.training = False


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while. A layer that was in it already stays so."""
    in_eval_mode = [module for module in model.modules() if not module.training]
    model.eval()
    try:
        yield
    finally:
        train_except(model, in_eval_mode)


@contextmanager
def untouched(loss: nn.Module | None) -> Iterator[None]:
    """Eval mode for a loss, whose buffers are put back even if it ignores its mode."""
    if loss is None:
        yield
        return
    before = {name: buffer.clone() for name, buffer in loss.named_buffers()}
    with evaluating(loss):
        try:
            yield
        finally:
            load_buffers(loss, before)


class GradientMode:
    """Calls a function without gradients, unless it turns out to take a derivative itself."""

    is_needed = False

    def __call__(self, function: Callable[..., Result], *arguments: Any) -> Result:
        if not self.is_needed:
            try:
                with torch.no_grad():
                    return function(*arguments)
            except RuntimeError as error:
                if "does not require grad" not in str(error):
                    raise
        self.is_needed = True
        with torch.enable_grad():
            return function(*arguments)


def _buffer_slot(model: nn.Module, name: str) -> tuple[nn.Module, str] | None:
    """Also for a buffer that is None until the first step."""
    path, _, last = name.rpartition(".")
    with suppress(AttributeError):
        if last in (owner := model.get_submodule(path))._buffers:
            return owner, last
    return None


def load_buffers(model: nn.Module, buffers: Mapping[str, Tensor]) -> None:
    """In place where that can be done: a buffer may have grown, or be an expanded view."""
    for name, saved in buffers.items():
        if not (slot := _buffer_slot(model, name)):
            continue
        if (buffer := getattr(*slot)) is None:
            setattr(*slot, saved.to(next(model.parameters(), saved).device, copy=True))
        elif buffer.shape == saved.shape and 0 not in buffer.stride():
            buffer.data.copy_(saved)
        elif not torch.equal(buffer, own := saved.to(buffer, copy=True)):
            buffer.data = own


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], origin: str) -> None:
    """`weights` may also have non-persistent buffers."""
    own = model.state_dict(keep_vars=True)
    loose = {n: t for n, t in weights.items() if n not in own and _buffer_slot(model, n)}
    problems = [f"it has no {name}" for name in own if name not in weights]
    for name, tensor in weights.items():
        if name in loose:
            continue
        if name not in own:
            problems.append(f"the model has no {name}")
        elif not nn.parameter.is_lazy(own[name]) and own[name].shape != tensor.shape:
            there, here = tuple(tensor.shape), tuple(own[name].shape)
            problems.append(f"{name} has shape {there} there and {here} in the model")
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise InputError(f"the model does not fit {origin}: {'; '.join(problems[:3])}{more}")
    load_buffers(model, loose)
    model.load_state_dict({name: weights[name] for name in model.state_dict()})


def parted_ties(model: nn.Module, loaded: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tied views that could not all take the values that were loaded."""

    def differs(name: str, tensor: Tensor) -> bool:
        return name in loaded and not torch.equal(tensor, loaded[name].to(tensor))

    groups = [g for g in tied_views(model) if any(differs(*each) for each in g.items())]
    return {name: tensor for group in groups for name, tensor in group.items()}


def restore_weights(model: nn.Module, weights: Mapping[str, Tensor], origin: str) -> None:
    """A run's own weights. Release 0.1.0 trained tied views apart, and such a run keeps them so."""
    load_weights(model, weights, origin)
    if parted := parted_ties(model, weights):
        for tensor in parted.values():
            tensor.data = tensor.data.clone()
        load_weights(model, weights, origin)
