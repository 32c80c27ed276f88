"""Notices what one call of a callback has changed, where it must leave that alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.contract.callback import Run
from gpurun.contract.errors import InputError
from gpurun.optim.optimizers import Optimizer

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
