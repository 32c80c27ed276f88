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
    """What a checkpoint must fit, by name. Of a buffer only the shape, as a layer may rebind it."""
    found: Structure = {*run.model.named_modules(), *run.model.named_parameters()}
    for name, saved in run.model.state_dict(keep_vars=True).items():
        has_shape = isinstance(saved, Tensor) and not nn.parameter.is_lazy(saved)
        found.add((name, saved.shape if has_shape else None))
    for optimizer in run.optimizers.values():
        for number, group in enumerate(optimizer.param_groups):
            found.add((f"the optimizer's group {number}", frozenset(group["params"])))
    return found


def fingerprint(value: Any, skipped: Set[int]) -> str:
    """The same for equal values, in any process. `skipped` has the ids of objects to leave out."""
    if id(value) in skipped:
        return ""
    # What cannot be read counts by its type alone: a mere check must not fail the run.
    with suppress(Exception):
        if isinstance(value, str | bytes | Number | Enum | PurePath | np.generic):
            return repr(value)
        if isinstance(value, Tensor | np.ndarray):
            return sha256({"": value if isinstance(value, Tensor) else torch.tensor(value.copy())})
        within = skipped | {id(value)}
        parts = [fingerprint(part, within) for part in _parts(value)]
        return sha256({}, repr(sorted(parts) if isinstance(value, Set) else parts))
    return type(value).__name__


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, nn.Module):
        value = value.state_dict(keep_vars=True)
    elif is_dataclass(value) or isinstance(value, SimpleNamespace):
        value = vars(value)
    if isinstance(value, Mapping):
        return value.items()
    return value if isinstance(value, list | tuple | deque | Set) else [type(value).__name__]
