"""The user's own state, such as the `state` that goes from batch to batch, in a checkpoint."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from gpurun.contract.errors import InputError
from gpurun.store.checkpoints import pack, unpack


def detach_all(state: dict[str, Any]) -> None:
    """Also gives it the types and the memory layout that it would have after a resume."""
    try:
        found, packed = pack(state)
    except InputError as error:
        raise InputError(f"`state`: {error}") from error
    layout = torch.contiguous_format
    state.update(
        unpack({k: t.detach().clone(memory_format=layout) for k, t in found.items()}, packed)
    )


class Carried:
    """The training's `state`."""

    def __init__(self, device: torch.device) -> None:
        self.values: dict[str, Any] = {}
        self._device = device

    def state_dict(self) -> dict[str, Any]:
        return {"values": self.values, "on_device": paths_on(self.values, self._device)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.values = with_places(state["values"], state["on_device"], self._device)
        detach_all(self.values)


def paths_on(state: Mapping[str, Any], device: torch.device) -> list[str]:
    """Of the tensors that should follow the run to another device."""

    def follows(tensor: Tensor) -> bool:
        # A generator's state is bytes, and stays on the host if the run moves to a GPU.
        is_generator_state = tensor.is_cpu and tensor.dtype == torch.uint8
        return tensor.device.type == device.type and not is_generator_state

    return [path for path, tensor in pack(state)[0].items() if follows(tensor)]


def with_places(state: Mapping[str, Any], paths: Collection[str], device: torch.device) -> Any:
    found, packed = pack(state)
    return unpack(found | {path: found[path].to(device) for path in paths}, packed)
