"""Keeps the user's own state, such as the `state` that goes from batch to batch, fit to be saved.

A state is walked as a checkpoint packs it, and not as a pytree: the tensors' paths are stored, and
the containers must come out as a resume would give them.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from gpurun.contract.errors import InputError
from gpurun.store.checkpoints import pack, unpack


def detach_all(state: dict[str, Any]) -> None:
    """Replaces each tensor in the state with a detached copy.

    The state also gets the types and the memory layout that it would have after a resume.
    """
    try:
        tensors, packed = pack(state)
    except InputError as error:
        raise InputError(f"`state`: {error}") from error
    copies = {
        path: tensor.detach().clone(memory_format=torch.contiguous_format)
        for path, tensor in tensors.items()
    }
    state.update(unpack(copies, packed))


class Carried:
    """Holds the `state` that an objective or a step function carries from batch to batch."""

    def __init__(self, device: torch.device) -> None:
        self.values: dict[str, Any] = {}
        self._device = device

    def state_dict(self) -> dict[str, Any]:
        return {"values": self.values, "on_device": paths_on(self.values, self._device)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.values = moved_to(state["values"], state["on_device"], self._device)
        detach_all(self.values)


def paths_on(state: Mapping[str, Any], device: torch.device) -> list[str]:
    """Returns the paths of the tensors that should follow the run to another device."""
    tensors, _ = pack(state)
    paths = []
    for path, tensor in tensors.items():
        # A generator's state is bytes, and stays on the host if the run moves to a GPU.
        is_generator_state = tensor.is_cpu and tensor.dtype == torch.uint8
        if tensor.device.type == device.type and not is_generator_state:
            paths.append(path)
    return paths


def moved_to(state: Mapping[str, Any], paths: Collection[str], device: torch.device) -> Any:
    """Returns the state with the tensors at these paths on the device."""
    tensors, packed = pack(state)
    moved = {path: tensors[path].to(device) for path in paths}
    return unpack(tensors | moved, packed)
