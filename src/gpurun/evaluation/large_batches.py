"""How many rows a static model can score at once, without changing any row's answer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# Of the widest layer's output: enough to fill a GPU, at 64 MiB in fp32.
_VALUES_AT_ONCE = 2**24
# Some kernels take no more than 65,535.
_MOST_ROWS = 2**15


class _Widest(TorchFunctionMode):
    """Notes how many values the largest result of any operation has."""

    values = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self.values = max(self.values, result.numel())
        return result


def largest_batch(model: nn.Module, row: Any) -> int:
    """Returns how many rows fit in one batch, given `row`, a batch of one.

    It is 0 where a row's answer depends on the rest of its batch.
    """
    if not isinstance(row, Tensor) or not row.is_floating_point():
        return 0
    try:
        with _Widest() as widest:
            pair = model(torch.cat([row, row]))
        # NaN reaches whatever depends on it, even through a weight of zero.
        beside_nan = model(torch.cat([row, row, row * torch.nan]))[:2]
        gap = (beside_nan - pair).abs().max()
        size = pair.abs().max()
    except RuntimeError:
        return 0
    if gap <= 0.01 * size:
        # The widest output was measured on two rows.
        return min(_MOST_ROWS, 2 * _VALUES_AT_ONCE // widest.values)
    return 0
