"""Tells whether a callback has changed something that a resume would get wrong."""

from collections import deque
from collections.abc import Hashable, Mapping
from operator import length_hint
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpurun.contract.callback import Run
from gpurun.store.checkpoints import pack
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


def digest(state: Mapping[str, Any]) -> str:
    found, packed = pack(state)
    return sha256(found, repr(packed))


def fingerprint(value: Any) -> str:
    """The same for equal values, in any process."""
    try:
        match value:
            case nn.Module():
                return digest(value.state_dict())
            case np.ndarray():
                return digest({"": torch.tensor(value)})
        return digest({"": list(value) if isinstance(value, deque) else value})
    except Exception:
        # No checkpoint could hold it, and a mere check must not fail the run.
        return f"{type(value).__name__} of {length_hint(value)}"
