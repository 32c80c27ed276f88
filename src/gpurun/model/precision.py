"""Mixed precision: the model runs under autocast, and its loss in fp32."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

Autocast = Callable[..., AbstractContextManager[object]]

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_LOSSES = {
    *(function for name, function in vars(F).items() if name.endswith("_loss")),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.cross_entropy, F.kl_div),
}


def autocast(device: torch.device, precision: str) -> Autocast | None:
    """Returns what enters this precision's autocast, or None where the precision is not mixed."""
    if precision not in HALF_TYPES:
        return None
    # A graph cannot replay the cache of cast weights.
    return partial(torch.autocast, device.type, HALF_TYPES[precision], cache_enabled=False)


def widened(value: Any) -> Any:
    """Returns the same tensor or container, with fp32 for any half precision."""
    if isinstance(value, Tensor):
        if value.dtype in HALF_TYPES.values():
            return value.float()
        return value
    return pytree.tree_map_only(Tensor, widened, value)


def can_widen(value: Any) -> bool:
    """Whether `widened` reaches all its tensors. It cannot inside an object such as a dataclass."""
    leaves = pytree.tree_leaves(value)
    return all(leaf is None or isinstance(leaf, (Tensor, int, float)) for leaf in leaves)


@contextmanager
def around_a_loss(mixed: Autocast) -> Iterator[None]:
    """Enters an autocast that torch's losses leave, for code that runs both model and loss."""
    with mixed(), _WideLosses(mixed):
        yield


class _WideLosses(TorchFunctionMode):
    """Runs torch's losses in fp32.

    CUDA's autocast refuses binary cross-entropy, and leaves some others in half precision.
    """

    def __init__(self, mixed: Autocast) -> None:
        super().__init__()
        self._mixed = mixed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _LOSSES:
            return func(*args, **kwargs or {})
        with self._mixed(enabled=False):
            return func(*widened(args), **widened(kwargs or {}))
