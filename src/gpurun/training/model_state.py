"""Saves and restores a model: its weights, and what its state_dict leaves out."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.contract.errors import InputError


@dataclass(frozen=True)
class Weights:
    model: nn.Module

    def state_dict(self) -> dict[str, Any]:
        return self.model.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_weights(self.model, state, "the checkpoint")


@dataclass(frozen=True)
class ModuleExtras:
    """Non-persistent buffers, and the layers that a callback has frozen or put in eval mode."""

    model: nn.Module
    trained: Mapping[str, Tensor]

    def state_dict(self) -> dict[str, Any]:
        kept = self.model.state_dict().keys()
        return {
            "buffers": {name: b for name, b in self.model.named_buffers() if name not in kept},
            "in_eval_mode": [name for name, m in self.model.named_modules() if not m.training],
            "frozen": [name for name, p in self.trained.items() if not p.requires_grad],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, buffer in self.model.named_buffers():
            if (saved := state["buffers"].get(name)) is not None:
                _refill(buffer, saved.to(buffer, copy=True))
        modules = dict(self.model.named_modules())
        train_except(self.model, [modules[n] for n in state["in_eval_mode"] if n in modules])
        for name, parameter in self.trained.items():
            parameter.requires_grad_(name not in state["frozen"])


def copy_of_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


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


def _refill(buffer: Tensor, saved: Tensor) -> None:
    """In place where that can be done: a buffer may have grown, or be an expanded view."""
    if buffer.shape == saved.shape and 0 not in buffer.stride():
        buffer.data.copy_(saved)
    elif not torch.equal(buffer, saved):
        buffer.data = saved


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], origin: str) -> None:
    own = model.state_dict(keep_vars=True)
    problems = [f"it has no {name}" for name in own if name not in weights]
    for name, tensor in weights.items():
        if name not in own:
            problems.append(f"the model has no {name}")
        elif not nn.parameter.is_lazy(own[name]) and own[name].shape != tensor.shape:
            there, here = tuple(tensor.shape), tuple(own[name].shape)
            problems.append(f"{name} has shape {there} there and {here} in the model")
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise InputError(f"the model does not fit {origin}: {'; '.join(problems[:3])}{more}")
    model.load_state_dict(weights)
