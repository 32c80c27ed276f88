"""Finds what a backward pass would reach, without running it."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor


def nodes_behind(losses: Iterable[Tensor]) -> set[Any]:
    """Returns the nodes of autograd's graph that a backward pass from these losses would reach."""
    waiting: list[Any] = [loss.grad_fn for loss in losses if loss.grad_fn]
    found = set(waiting)
    while waiting:
        new = {earlier for earlier, _ in waiting.pop().next_functions if earlier} - found
        found |= new
        waiting += new
    return found


def reaches(nodes: Iterable[Any], weights: Iterable[Tensor]) -> bool:
    """Whether one of these nodes gives one of these weights its gradient."""
    ids = set(map(id, weights))
    return any(id(getattr(node, "variable", None)) in ids for node in nodes)
