import time
from dataclasses import dataclass
from functools import cached_property

import torch

from gpurun.contract.backend import Backend, Device, Memory


@dataclass(frozen=True)
class Placement:
    """The device that a run is on, with its backend."""

    backend_name: str
    backend: Backend
    device: Device

    @cached_property
    def torch_device(self) -> torch.device:
        return torch.device(self.device.torch_device or self.device.id)

    def clock(self) -> float:
        """The time once queued work is done. Without the wait it would time only the queueing."""
        self.backend.synchronize(self.device)
        return time.perf_counter()

    def memory(self) -> Memory:
        return self.backend.memory(self.device)

    def describe(self) -> dict[str, str]:
        return {"backend": self.backend_name, "id": self.device.id, "name": self.device.name}
