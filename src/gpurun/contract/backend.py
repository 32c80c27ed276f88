"""The interface of a backend, which offers a kind of device, and the records that it uses."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True, kw_only=True)
class Device:
    """One device of a backend, usable or not."""

    id: str
    """What the user types: the backend's name, or NAME:INDEX."""
    name: str
    available: bool = True
    reason: str | None = None
    """Why it cannot be used, in one line."""
    torch_device: str | None = None
    """What `Tensor.to` takes, when that is not the id."""
    uuid: str | None = None
    """The same in every process and on no other device. Runs hold a device by it, and two ranks
    cannot share one."""


@dataclass(frozen=True, kw_only=True)
class Activation:
    """How a run wants its device set up. gpurun has set torch's own threads and determinism."""

    precision: str = "fp32"
    deterministic: bool = False
    threads: int | None = None
    owns_process: bool = False
    """False inside a caller's process, where a setting that cannot be undone is left alone."""


@dataclass(frozen=True, kw_only=True)
class Memory:
    """A device's memory use."""

    allocated_bytes: int = 0
    peak_bytes: int = 0
    free_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One line of `gpurun doctor`."""

    check: str
    status: Literal["ok", "note", "problem"]
    detail: str
    fix: str | None = None


class Backend(ABC):
    """A kind of device. Only `devices` is required."""

    priority: int = 0
    """`auto` takes the usable device with the highest. cpu has 10 and cuda 20."""
    precisions: Sequence[str] = ("fp32",)
    """Without "fp64", no float64 tensor is sent to the device."""
    fused_optimizers: bool = False
    channels_last: Sequence[str] = ()
    """The precisions in which that layout is faster. With none, all tensors are contiguous."""
    non_blocking: bool = False
    """Whether a copy to the device is safe to queue without waiting for it."""
    engines: Sequence[str] = ()
    """Provisional: the engines it supports besides eager. `auto` tries them in this order."""
    process_group: str = "gloo"
    """The torch.distributed backend for its tensors."""

    @abstractmethod
    def devices(self) -> Sequence[Device]:
        """Every device, usable or not. With none, one unavailable Device that says why."""

    def activate(self, device: Device, activation: Activation) -> AbstractContextManager[object]:
        """Set the device up for a run, and restore the settings on exit."""
        return nullcontext()

    def synchronize(self, device: Device) -> None:
        """Wait for queued work. Called before every reading of the clock."""
        return

    def memory(self, device: Device) -> Memory:
        """Measure the device's memory use."""
        return Memory()

    def free_bytes(self, device: Device) -> int | None:
        """The free memory of a device that is not active yet, by which `auto` chooses.

        Override it where `memory` would set the device up.
        """
        return self.memory(device).free_bytes

    def seed(self, device: Device, seed: int) -> None:
        """Seed the device's own generator. gpurun seeds the host's."""
        return

    def generator_state(self, device: Device) -> Tensor | None:
        """The state of the device's own generator, or None if it has none."""
        return None

    def set_generator_state(self, device: Device, state: Tensor) -> None:
        """Take back what `generator_state` gave."""
        return

    def unsaved_state(self, model: nn.Module) -> str | None:
        """What this model would keep on the device that a checkpoint cannot hold, in words."""
        return None

    def diagnose(self) -> Sequence[Finding]:
        """Findings for `gpurun doctor`. Must work when torch does not import."""
        return ()

    def rehearse(self, fn: Callable[[], None]) -> None:
        """Provisional: really run `fn` ahead of a capture, raising if it waits for the device."""
        fn()

    def capture(self, fn: Callable[[], None]) -> Callable[[], None]:
        """Provisional: record `fn` without running it, and return what replays it."""
        raise NotImplementedError(f"{type(self).__name__} cannot capture a step")
