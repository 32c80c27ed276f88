"""Cuts a small model's tensors into pieces, so that a fused update fills more of a GPU.

torch's fused kernels give each 65,536 values of a tensor to one multiprocessor. An update works
on each value alone, so pieces change no result.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_VALUES_A_BLOCK = 65_536
_SMALLEST_PIECE = 2_048
_TENSORS_A_LAUNCH = 36


def in_pieces(parameters: list[Tensor], *states: list[Tensor]) -> list[list[Tensor]]:
    """Returns the lists that a fused kernel takes, with views in place of the larger tensors.

    Each of `states` is empty, or has a tensor for each parameter: of its shape, or a step count.
    """
    size = _piece_size([parameter.numel() for parameter in parameters])
    lists = (parameters, *states)
    pieces: list[list[Tensor]] = [[] for _ in lists]
    for index, parameter in enumerate(parameters):
        is_flat = all(tensors[index].is_contiguous() for tensors in lists if tensors)
        count = 1
        if is_flat and size < _VALUES_A_BLOCK:
            count = math.ceil(parameter.numel() / size)
        for tensors, own_pieces in zip(lists, pieces, strict=True):
            if tensors:
                own_pieces += _cut(tensors[index], size, count)
    return pieces


def _piece_size(sizes: Sequence[int]) -> int:
    """Returns the smallest size at which all the pieces still go in one launch."""
    size = _SMALLEST_PIECE
    while size < _VALUES_A_BLOCK:
        if sum(math.ceil(values / size) for values in sizes) <= _TENSORS_A_LAUNCH:
            break
        size *= 2
    return size


def _cut(tensor: Tensor, size: int, count: int) -> Sequence[Tensor]:
    if count <= 1:
        return [tensor]
    if tensor.ndim:
        return torch.split(tensor.view(-1), size)
    # A step count goes up once for each piece that has it, so the other pieces get copies.
    return [tensor, *tensor.expand(count - 1).clone()]
