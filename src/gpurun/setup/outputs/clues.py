"""What a tensor's values, and the operations that made it, show of its meaning."""

import re

import torch
from torch import Tensor

from gpurun.usercode.autograd_graph import nodes_behind

_KEEPS_MEANING = re.compile("View|Squeeze|Unsqueeze|Reshape|Clone|ToCopy|Alias|Select|Clamp")
_HAS_CHANNELS = re.compile("Convolution|Upsample|BatchNorm")
_SQUASHES = ("Sigmoid", "Softmax", "Hardsigmoid")


def evident_axis(output: Tensor) -> int | None:
    """Returns the class axis, if the model's last layer shows it where the shape does not."""
    normalized = normalized_axes(output, [1, -1])
    if len(normalized) == 1:
        return normalized[0]
    was_moved_there = output.stride(1) == 1 and not output.is_contiguous()
    if was_moved_there or _HAS_CHANNELS.search(last_operation(output)):
        return 1
    return None


def normalized_axes(output: Tensor, axes: list[int]) -> list[int]:
    """Returns the axes along which it holds probabilities or log-probabilities."""
    return [
        axis
        for axis in axes
        if are_probabilities(output, axis) or are_probabilities(output.exp(), axis)
    ]


def are_probabilities(output: Tensor, axis: int) -> bool:
    """Whether no value is negative, and they add up to 1 along the axis."""
    values = output.detach().float()
    if not (values >= 0).all():
        return False
    gaps = (values.sum(axis) - 1).abs()
    return bool((gaps < 1e-3).all())


def is_squashed(output: Tensor) -> bool:
    """Whether its last operation puts it between 0 and 1."""
    return last_operation(output).startswith(_SQUASHES)


def is_part_of(part: Tensor, whole: Tensor) -> bool:
    """Whether each of the first 64 values of `part` occurs in `whole`."""
    values = part.detach().cpu().float().flatten()
    allowed = whole.detach().cpu().float().flatten()
    matches = torch.isclose(values[:64, None], allowed)
    return bool(matches.any(1).all())


def last_operation(output: Tensor) -> str:
    """Names the last operation that gave it its meaning, or returns "" if it has no graph."""
    node = output.grad_fn
    while node is not None and _KEEPS_MEANING.search(node.name()):
        node = node.next_functions[0][0]
    if node is None:
        return ""
    return node.name()


def uses(loss: Tensor, operation: str) -> bool:
    """Whether the name of some operation in the loss's graph begins so."""
    return any(node.name().startswith(operation) for node in nodes_behind([loss]))
