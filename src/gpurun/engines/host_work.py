"""Finds what a step does on the CPU. A graph replays the device's work alone, and freezes that."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpurun.engines import Declined

_COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)


@contextmanager
def refusing_host_work(device: torch.device) -> Iterator[None]:
    """Raises Declined if the block draws, changes or copies anything that is not on the device."""
    before = _generator_states()
    with _Watcher(device):
        yield
    if _generator_states() != before:
        raise Declined("the step draws from Python's or NumPy's generator")


def _generator_states() -> tuple[Any, ...]:
    """Returns the states of Python's and NumPy's generators, in a form that `==` compares."""
    _, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position


class _Watcher(TorchDispatchMode):
    """Refuses an operation before it runs, so that the step can be taken again."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device_type = device.type

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Or the first operation would import Dynamo, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        argument_devices = _device_types((args, kwargs))
        result_devices = _device_types(kwargs.get("device")) or argument_devices
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_random and self._device_type not in result_devices:
            raise Declined("the step draws a tensor on the CPU: give it `device=x.device`")
        written_devices = _device_types(_written_arguments(func, args, kwargs))
        if written_devices - {self._device_type}:
            raise Declined("the step changes a tensor on the CPU: register it as a buffer")
        if func in _COPIES and len(argument_devices) > 1:
            raise Declined("the step copies a tensor between the CPU and the device")
        return func(*args, **kwargs)


def _device_types(arguments: Any) -> set[str]:
    """Returns the types of the devices that these arguments are on, or name."""
    types = set()
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, Tensor):
            types.add(leaf.device.type)
        elif isinstance(leaf, torch.device):
            types.add(leaf.type)
    return types


def _written_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Returns the arguments whose values the operation changes."""
    if torch.Tag.inplace_view in operation.tags:
        return []
    written = []
    for position, parameter in enumerate(operation._schema.arguments):
        if not (parameter.alias_info and parameter.alias_info.is_write):
            continue
        if position < len(args):
            written.append(args[position])
        else:
            written.append(kwargs.get(parameter.name))
    return written
