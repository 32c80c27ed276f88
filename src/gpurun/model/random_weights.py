"""Finds the frozen weights that a model's constructor drew at random, and nothing loaded."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_DRAWING = frozenset(("uniform_", "normal_", "kaiming_uniform_"))
_COMPARED_VALUES = 4


class RandomDraws(TorchFunctionMode):
    """Notes the first values of each tensor that is filled at random inside."""

    def __init__(self) -> None:
        super().__init__()
        self._drawn: set[tuple[float, ...]] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _DRAWING and _is_readable(result):
            self._drawn.add(_first_values(result))
        return result

    def frozen_in(self, model: nn.Module) -> dict[str, Tensor]:
        """Returns the model's frozen parameters that still hold such a draw."""
        return {
            name: parameter
            for name, parameter in model.named_parameters()
            if not parameter.requires_grad
            and _is_readable(parameter)
            and _first_values(parameter) in self._drawn
        }


def _is_readable(value: object) -> bool:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    return value.layout == torch.strided and not value.is_meta and value.numel() > 0


def _first_values(tensor: Tensor) -> tuple[float, ...]:
    return tuple(tensor.detach().flatten()[:_COMPARED_VALUES].tolist())
