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
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return int(tensor.storage_offset()) + sum((size - 1) * step for size, step in steps) + 1


def tied_views(model: nn.Module) -> list[dict[str, Tensor]]:
    """Each group overlaps in memory."""
    by_storage: dict[Any, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in _tensors(model).items():
        is_plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_sparse
        if is_plain and not tensor.is_sparse_csr and tensor.numel() and not tensor.is_meta:
            by_storage[tensor.untyped_storage().data_ptr(), tensor.dtype][name] = tensor
    groups: list[dict[str, Tensor]] = []
    for sharing in by_storage.values():
        reached = 0
        for name, tensor in sorted(sharing.items(), key=lambda item: item[1].storage_offset()):
            if tensor.storage_offset() >= reached:
                groups.append({})
            groups[-1][name], reached = tensor, max(reached, _end(tensor))
    return [group for group in groups if len(group) > 1]


def tie_like(model: nn.Module, groups: list[dict[str, Tensor]]) -> None:
    """`groups` are the tied views of the model's original."""
    own = _tensors(model) if groups else {}
    for group in groups:
        shared = own[next(iter(group))].detach().new_empty(max(map(_end, group.values())))
        for name, then in group.items():
            view = shared.as_strided(then.shape, then.stride(), then.storage_offset())
            own[name].data = view.copy_(own[name].detach())


@contextmanager
def keeping_ties(model: nn.Module) -> Iterator[None]:
    groups = [{name: t.detach() for name, t in group.items()} for group in tied_views(model)]
    yield
    tie_like(model, groups)
