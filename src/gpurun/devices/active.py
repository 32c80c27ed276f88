"""The device that a run is on: sending tensors to it, timing it and measuring its memory."""

import time
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gpurun.contract.backend import Backend, Device, Memory
from gpurun.store.records import UsedDevice


@dataclass(frozen=True)
class ActiveDevice:
    """The device that a run is on, with its backend."""

    backend_name: str
    backend: Backend
    device: Device

    @cached_property
    def torch_device(self) -> torch.device:
        return torch.device(self.device.torch_device or self.device.id)

    @cached_property
    def has_float64(self) -> bool:
        return "fp64" in self.backend.precisions

    def conform(self, tensor: Tensor) -> Tensor:
        """Returns the host's tensor in a form that the backend takes."""
        if tensor.dtype == torch.float64 and not self.has_float64:
            tensor = tensor.float()
        if not self.backend.channels_last and tensor.layout == torch.strided:
            tensor = tensor.contiguous()
        return tensor

    def send(self, tensor: Tensor) -> Tensor:
        """Moves a tensor from the host to the device."""
        return self.conform(tensor).to(self.torch_device, non_blocking=self.backend.non_blocking)

    def clock(self) -> float:
        """Returns the time once queued work is done, so as to time more than the queueing."""
        self.backend.synchronize(self.device)
        return time.perf_counter()

    def fault(self) -> Exception | None:
        """Returns the error that the device is stuck in, if any.

        After a device-side assert, every call on the device fails until the process ends.
        """
        try:
            self.backend.synchronize(self.device)
        except Exception as error:
            return error
        return None

    def memory(self) -> Memory:
        return self.backend.memory(self.device)

    def describe(self) -> UsedDevice:
        """Returns the device as run.json records it."""
        return UsedDevice(backend=self.backend_name, id=self.device.id, name=self.device.name)
