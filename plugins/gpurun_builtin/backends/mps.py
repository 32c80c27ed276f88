"""The mps backend, for Apple's GPUs."""

from __future__ import annotations

import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import gpurun
from gpurun_builtin.backends import machine

if TYPE_CHECKING:
    from torch import Tensor


class MpsBackend(gpurun.Backend):
    """Apple's GPUs. Each method imports torch for itself, so that `diagnose` works without it.

    It keeps the defaults of no channels-last and no queued copies: with either, MPS is reported
    to give wrong results in silence (pytorch/pytorch#175189 and #139550).
    """

    # Below the CPU, so that it is used only when it is named.
    priority = 5
    _peak = 0

    def devices(self) -> list[gpurun.Device]:
        reason = _why_unusable()
        uuid = f"the GPU of {platform.node()}"
        if reason:
            return [gpurun.Device(id="mps", name="none", available=False, reason=reason, uuid=uuid)]
        return [gpurun.Device(id="mps", name=machine.processor_name(), uuid=uuid)]

    def diagnose(self) -> list[gpurun.Finding]:
        if sys.platform != "darwin":
            return []
        try:
            reason = _why_unusable()
        except Exception:
            reason = "not checked until torch is put right"
        if reason:
            return [gpurun.Finding(check="mps", status="note", detail=reason)]
        detail = f"{machine.processor_name()}; `--device mps` uses it"
        return [gpurun.Finding(check="mps", status="ok", detail=detail)]

    @contextmanager
    def activate(self, device: gpurun.Device, activation: gpurun.Activation) -> Iterator[None]:
        machine.set_default_threads(activation)
        self._peak = 0
        yield

    def synchronize(self, device: gpurun.Device) -> None:
        import torch

        torch.mps.synchronize()

    def memory(self, device: gpurun.Device) -> gpurun.Memory:
        import torch

        allocated = torch.mps.current_allocated_memory()
        # MPS records no peak. What torch has taken from the driver, cache and all, stands in.
        self._peak = max(self._peak, torch.mps.driver_allocated_memory())
        free = max(0, torch.mps.recommended_max_memory() - allocated)
        return gpurun.Memory(allocated_bytes=allocated, peak_bytes=self._peak, free_bytes=free)

    def seed(self, device: gpurun.Device, seed: int) -> None:
        import torch

        torch.mps.manual_seed(seed)

    def generator_state(self, device: gpurun.Device) -> Tensor:
        import torch

        return torch.mps.get_rng_state()

    def set_generator_state(self, device: gpurun.Device, state: Tensor) -> None:
        import torch

        torch.mps.set_rng_state(state)


def _why_unusable() -> str | None:
    """Returns the reason why MPS cannot be used here, or None if it can."""
    if sys.platform != "darwin":
        return "this is not a Mac"
    import torch

    if not torch.backends.mps.is_built():
        return "this torch is built without MPS; install it with an arm64 Python"
    if not torch.backends.mps.is_available():
        return "MPS needs Apple silicon and macOS 14 or newer"
    return None


def build(options: gpurun.Options) -> MpsBackend:
    return MpsBackend()
