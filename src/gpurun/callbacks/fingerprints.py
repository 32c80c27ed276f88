"""Tells whether a callback has changed something that a resume would get wrong."""

from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpurun.contract.callback import Run
from gpurun.store.tensors import sha256

Structure = set[tuple[str, Hashable]]


def structure(run: Run) -> Structure:
    """Lists, by name, what a checkpoint must fit: layers, parameters and the optimizers' groups.

    Of a buffer only the shape counts, since a layer may rebind it.
    """
    found: Structure = {*run.model.named_modules(), *run.model.named_parameters()}
    for name, saved in run.model.state_dict(keep_vars=True).items():
        shape = None
        if isinstance(saved, Tensor) and not nn.parameter.is_lazy(saved):
            shape = saved.shape
        found.add((name, shape))
    for optimizer in run.optimizers.values():
        for number, group in enumerate(optimizer.param_groups):
            found.add((f"the optimizer's group {number}", frozenset(group["params"])))
    return found


def fingerprint(value: Any, skipped: Set[int]) -> str:
    """Returns text that is the same for equal values, in any process.

    `skipped` has the ids of objects to leave out. Checkpoints store these fingerprints.
    """
    if id(value) in skipped:
        return ""
    # What cannot be read counts by its type alone: a mere check must not fail the run.
    with suppress(Exception):
        if isinstance(value, str | bytes | Number | Enum | PurePath | np.generic):
            return repr(value)
        if isinstance(value, Tensor):
            return sha256({"": value})
        if isinstance(value, np.ndarray):
            return sha256({"": torch.tensor(value.copy())})
        # A container may hold itself.
        skipped_inside = skipped | {id(value)}
        parts = [fingerprint(part, skipped_inside) for part in _parts(value)]
        if isinstance(value, Set):
            parts.sort()
        return sha256({}, repr(parts))
    return type(value).__name__


def _parts(value: Any) -> Iterable[Any]:
    """Returns what a container holds, or for any other object the name of its type."""
    if isinstance(value, nn.Module):
        value = value.state_dict(keep_vars=True)
    elif is_dataclass(value) or isinstance(value, SimpleNamespace):
        value = vars(value)
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | deque | Set):
        return value
    return [type(value).__name__]
