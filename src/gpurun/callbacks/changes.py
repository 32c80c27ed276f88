"""Notices what a callback has changed that a resume, a scheduler or a fast engine would miss."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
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
from gpurun.contract.errors import InputError
from gpurun.optim.optimizers import Optimizer
from gpurun.store.tensors import sha256

Structure = set[tuple[str, Hashable]]
Facts = dict[tuple[str, str], Any]
"""By the owner's name and the fact's."""

_PLAIN = (bool, int, float, str, type(None))


@contextmanager
def keeping_rates(scheduled: Sequence[Optimizer]) -> Iterator[None]:
    """Refuses a learning rate that is set inside, since the scheduler would overwrite it."""
    before = _rates(scheduled)
    yield
    if _rates(scheduled) != before:
        raise InputError(
            "it has set a learning rate, which the scheduler overwrites before the next step. "
            "Leave the rate to one of them: scheduler = false turns that off."
        )


def _rates(optimizers: Sequence[Optimizer]) -> list[Any]:
    return [group.get("lr") for optimizer in optimizers for group in optimizer.groups]


@contextmanager
def only_reading(run: Run, compares_values: bool) -> Iterator[None]:
    """Refuses a change to the model or an optimizer, which a fast engine would not notice.

    A write through `.data` shows only in the values, and comparing those waits for the device.
    """
    fixed_before, changeable_before = _facts(run, compares_values)
    calls: list[None] = []
    with nn.modules.module.register_module_forward_pre_hook(lambda *_: calls.append(None)):
        yield
    fixed, changeable = _facts(run, compares_values)
    changed = _differences(fixed_before, fixed)
    if not calls:
        changed += _differences(changeable_before, changeable)
    if changed:
        raise InputError(
            f"it has changed {changed[0]}, though its reads_only promises to change nothing. "
            "Set reads_only = False."
        )


def _differences(before: Facts, after: Facts) -> list[str]:
    if before == after:
        return []
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    return [".".join(filter(None, key)) for key in keys]


def _facts(run: Run, with_values: bool) -> tuple[Facts, Facts]:
    """Returns the facts that must stay, and those that the model's own `forward` may change."""
    fixed: Facts = {}
    changeable: Facts = {}
    for name, module in run.model.named_modules(prefix="model"):
        is_torchs = type(module).__module__.startswith("torch.nn.")
        attributes = fixed if is_torchs else changeable
        fixed[name, ""] = id(module)
        for key, value in vars(module).items():
            if isinstance(value, _PLAIN) and key != "training" and not key.startswith("_"):
                attributes[name, key] = repr(value)
        # An embedding with a max_norm scales its own weights as it is called.
        weights = changeable if getattr(module, "max_norm", None) else fixed
        for key, tensor in module._parameters.items():
            weights[name, key] = _of_tensor(tensor, with_values)
        for key, buffer in module._buffers.items():
            attributes[name, key] = _of_tensor(buffer, with_values)
    for name, optimizer in run.optimizers.items():
        for number, group in enumerate(optimizer.param_groups):
            owner = f"optimizers[{name!r}].param_groups[{number}]"
            for key, value in group.items():
                if key != "params":
                    fixed[owner, key] = id(value) if isinstance(value, Tensor) else value
    return fixed, changeable


def _of_tensor(tensor: Tensor | None, with_values: bool) -> Any:
    if tensor is None or tensor.layout != torch.strided or tensor.is_inference():
        return id(tensor)
    total = repr(tensor.detach().sum().item()) if with_values else None
    return tensor.requires_grad, tensor._version, tensor.data_ptr(), total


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
