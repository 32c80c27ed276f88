"""What a tensor's values, and the operations that made it, show of its meaning."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

_KEEPS_MEANING = re.compile("View|Squeeze|Unsqueeze|Reshape|Clone|ToCopy|Alias|Select|Clamp")
_HAS_CHANNELS = re.compile("Convolution|Upsample|BatchNorm")


def evident_axis(output: Tensor) -> int | None:
    """Where the shape leaves it open, the model's last layer may still show it."""
    if len(normalized := normalized_axes(output, [1, -1])) == 1:
        return normalized[0]
    was_moved_there = output.stride(1) == 1 and not output.is_contiguous()
    return 1 if was_moved_there or _HAS_CHANNELS.search(last_operation(output)) else None


def normalized_axes(output: Tensor, axes: list[int]) -> list[int]:
    return [a for a in axes if are_probabilities(output, a) or are_probabilities(output.exp(), a)]


def are_probabilities(output: Tensor, axis: int) -> bool:
    values = output.detach().float()
    return bool((values >= 0).all() and ((values.sum(axis) - 1).abs() < 1e-3).all())


def is_part_of(part: Tensor, whole: Tensor) -> bool:
    values, allowed = (tensor.detach().cpu().float().flatten() for tensor in (part, whole))
    return bool(torch.isclose(values[:64, None], allowed).any(1).all())


def last_operation(output: Tensor) -> str:
    node = output.grad_fn
    while node is not None and _KEEPS_MEANING.search(node.name()):
        node = node.next_functions[0][0]
    return node.name() if node is not None else ""


def uses(loss: Tensor, operation: str) -> bool:
    return any(name.startswith(operation) for name in _operations(loss))


def _operations(loss: Tensor) -> Iterator[str]:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node.name()
            waiting += [earlier for earlier, _ in node.next_functions]
