"""Weights that are views of one another, such as a decoder's that is an encoder's transposed.

They are separate Parameters, so a copy, a cast or a move to a device would part them.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _end(tensor: Tensor) -> int:
    """Returns the offset in its storage just past its last element."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    extent = sum((size - 1) * stride for size, stride in axes)
    return int(tensor.storage_offset()) + extent + 1


def _has_plain_storage(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_sparse or tensor.is_sparse_csr:
        return False
    return tensor.numel() > 0 and not tensor.is_meta


def tied_views(model: nn.Module) -> list[dict[str, Tensor]]:
    """Finds the groups of parameters and buffers that overlap in memory."""
    by_storage: dict[Any, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in _tensors(model).items():
        if _has_plain_storage(tensor):
            storage = (tensor.untyped_storage().data_ptr(), tensor.dtype)
            by_storage[storage][name] = tensor
    groups: list[dict[str, Tensor]] = []
    for sharing in by_storage.values():
        group_end = 0
        for name, tensor in sorted(sharing.items(), key=lambda item: item[1].storage_offset()):
            if tensor.storage_offset() >= group_end:
                groups.append({})
            groups[-1][name] = tensor
            group_end = max(group_end, _end(tensor))
    return [group for group in groups if len(group) > 1]


def tie_like(model: nn.Module, groups: list[dict[str, Tensor]]) -> None:
    """Ties the model's weights again, as `groups`, the tied views of its original, were tied."""
    if not groups:
        return
    tensors = _tensors(model)
    for group in groups:
        first_name = next(iter(group))
        size = max(_end(original) for original in group.values())
        shared = tensors[first_name].detach().new_empty(size)
        for name, original in group.items():
            view = shared.as_strided(original.shape, original.stride(), original.storage_offset())
            tensors[name].data = view.copy_(tensors[name].detach())


@contextmanager
def keeping_ties(model: nn.Module) -> Iterator[None]:
    """Ties the model's views again after the block, which may cast or move it."""
    groups = []
    for group in tied_views(model):
        groups.append({name: tensor.detach() for name, tensor in group.items()})
    yield
    tie_like(model, groups)


def first_names(model: nn.Module) -> dict[str, str]:
    """Maps each further name of a parameter or a buffer that layers share to its first."""
    first_by_id: dict[int, str] = {}
    further = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first = first_by_id.setdefault(id(tensor), name)
        if first != name:
            further[name] = first
    return further
