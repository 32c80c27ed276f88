"""Saves and restores a module: its weights, and what its state_dict leaves out."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gpurun.contract.errors import InputError
from gpurun.model.attributes import attributes_of, is_attribute, load_attributes, reset_attributes
from gpurun.model.ties import tied_views

Result = TypeVar("Result")


@dataclass(frozen=True)
class Weights:
    """A model's weights, as a part of a checkpoint."""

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
    """Returns the non-persistent buffers, which a state_dict leaves out."""
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name not in saved}


def extras_of(model: nn.Module) -> dict[str, Tensor]:
    """Returns all that a run keeps of a model beside its state_dict."""
    return loose_buffers(model) | attributes_of(model)


def copy_of_weights(model: nn.Module) -> dict[str, Tensor]:
    """Copies the model's weights, with its non-persistent buffers and its attributes."""
    weights = model.state_dict() | extras_of(model)
    return {name: tensor.detach().clone() for name, tensor in weights.items()}


def untrained_tensors(model: nn.Module) -> list[Tensor]:
    """Returns what a run keeps of a model, apart from the parameters that train."""
    kept = model.state_dict(keep_vars=True) | extras_of(model)
    return list({id(each): each for each in kept.values() if not each.requires_grad}.values())


def train_except(model: nn.Module, in_eval_mode: list[nn.Module]) -> None:
    """Puts the model in training mode, but for these layers."""
    model.train()
    for module in in_eval_mode:
        module.training = False


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Puts the model in eval mode for a while. A layer that was in it already stays so."""
    in_eval_mode = [module for module in model.modules() if not module.training]
    model.eval()
    try:
        yield
    finally:
        train_except(model, in_eval_mode)


@contextmanager
def untouched(loss: nn.Module | None) -> Iterator[None]:
    """Puts a loss in eval mode for a while, and restores its buffers in case it ignores that."""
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
    """Returns a buffer's layer and attribute, even if the buffer is None until the first step."""
    path, _, attribute = name.rpartition(".")
    try:
        layer = model.get_submodule(path)
    except AttributeError:
        return None
    if attribute not in layer._buffers:
        return None
    return layer, attribute


def load_buffers(model: nn.Module, buffers: Mapping[str, Tensor]) -> None:
    """Sets those of the buffers that the model has.

    They are written in place, unless one has grown or is an expanded view.
    """
    for name, saved in buffers.items():
        slot = _buffer_slot(model, name)
        if slot is None:
            continue
        layer, attribute = slot
        buffer = getattr(layer, attribute)
        if buffer is None:
            device = next(model.parameters(), saved).device
            setattr(layer, attribute, saved.to(device, copy=True))
        elif buffer.shape == saved.shape and 0 not in buffer.stride():
            buffer.data.copy_(saved)
        else:
            replacement = saved.to(buffer, copy=True)
            if not torch.equal(buffer, replacement):
                buffer.data = replacement


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], origin: str) -> None:
    """Loads weights, which may include the model's extras. `origin` names them in an error."""
    expected = model.state_dict(keep_vars=True)
    loose = {}
    problems = [f"it has no {name}" for name in expected if name not in weights]
    for name, tensor in weights.items():
        if name in expected:
            if not nn.parameter.is_lazy(expected[name]) and expected[name].shape != tensor.shape:
                there = tuple(tensor.shape)
                here = tuple(expected[name].shape)
                problems.append(f"{name} has shape {there} there and {here} in the model")
        elif _buffer_slot(model, name):
            loose[name] = tensor
        elif not is_attribute(name):
            problems.append(f"the model has no {name}")
    if problems:
        listed = "; ".join(problems[:3])
        if len(problems) > 3:
            listed += f", and {len(problems) - 3} more"
        raise InputError(f"the model does not fit {origin}: {listed}")
    load_buffers(model, loose)
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    load_attributes(model, weights)


def go_back_to(model: nn.Module, weights: Mapping[str, Tensor], origin: str) -> None:
    """Loads a copy of the model's earlier weights, and undoes later changes to its numbers."""
    reset_attributes(model)
    restore_weights(model, weights, origin)


def parted_ties(model: nn.Module, loaded: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tied views that could not all take the values that were loaded."""

    def differs(name: str, tensor: Tensor) -> bool:
        return name in loaded and not torch.equal(tensor, loaded[name].to(tensor))

    parted: dict[str, Tensor] = {}
    for group in tied_views(model):
        if any(differs(name, tensor) for name, tensor in group.items()):
            parted |= group
    return parted


def restore_weights(model: nn.Module, weights: Mapping[str, Tensor], origin: str) -> None:
    """Loads the weights that a run has stored, whichever release stored them.

    Release 0.1.0 trained tied views as separate weights, so its runs hold different values for
    them. For such a run the views are untied, and each gets its own values. This migration is not
    in store/migrations.py, since it needs torch and the model.
    """
    load_weights(model, weights, origin)
    parted = parted_ties(model, weights)
    if not parted:
        return
    for tensor in parted.values():
        tensor.data = tensor.data.clone()
    load_weights(model, weights, origin)
