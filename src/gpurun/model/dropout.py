"""Keeps dropout's masks the same in any memory layout.

Dropout draws its mask in the order of memory, so another layout would drop other units.
"""

import inspect
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_SIGNATURE = inspect.signature(F.dropout)


class RowMajorMasks(TorchFunctionMode):
    """Draws the masks that the usual layout gets."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.dropout or args[0].is_contiguous():
            return func(*args, **kwargs or {})
        options = _SIGNATURE.bind(*args, **kwargs or {}).arguments
        values = options.pop("input")
        is_in_place = options.pop("inplace", False)
        mask = F.dropout(values.new_ones(values.shape), **options)
        if is_in_place:
            return values.mul_(mask)
        return values * mask


class DropoutInputs(TorchFunctionMode):
    """Notes the layout of each dropout's input: None for the usual one, or else its strides."""

    def __init__(self) -> None:
        super().__init__()
        self.layouts: list[tuple[int, ...] | None] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.dropout, torch.dropout):
            values = args[0]
            if values.is_contiguous():
                self.layouts.append(None)
            else:
                self.layouts.append(values.stride())
        return func(*args, **kwargs or {})
