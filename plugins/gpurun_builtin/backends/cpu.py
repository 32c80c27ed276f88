"""The cpu backend."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gpurun
from gpurun_builtin.backends import machine


class CpuBackend(gpurun.Backend):
    """The processor, as one device whose memory is this process's."""

    priority = 10
    precisions = ("fp32", "bf16", "fp64")
    fused_optimizers = True
    channels_last = precisions
    engines = ("dense", "stacked", "compile")

    def devices(self) -> list[gpurun.Device]:
        return [gpurun.Device(id="cpu", name=machine.processor_name())]

    @contextmanager
    def activate(self, device: gpurun.Device, activation: gpurun.Activation) -> Iterator[None]:
        machine.set_default_threads(activation)
        if activation.owns_process:
            machine.reset_peak()
        with ExitStack() as stack:
            if activation.precision == "bf16":
                stack.enter_context(_onednn_only_with_bf16())
            yield

    def memory(self, device: gpurun.Device) -> gpurun.Memory:
        resident = machine.resident_bytes()
        return gpurun.Memory(
            allocated_bytes=resident,
            # The kernel updates the two counters lazily, so the peak can trail.
            peak_bytes=max(resident, machine.peak_bytes()),
            free_bytes=machine.free_bytes(),
        )

    def diagnose(self) -> list[gpurun.Finding]:
        name = machine.processor_name()
        cores = machine.usable_cores()
        free_gib = machine.free_bytes() / 2**30
        detail = f"{name}, usable cores: {cores}, {free_gib:.1f} GiB free"
        return [gpurun.Finding(check="cpu", status="ok", detail=detail)]


@contextmanager
def _onednn_only_with_bf16() -> Iterator[None]:
    """Turns oneDNN off where the processor lacks bf16, so that torch takes its own kernels.

    torch picks oneDNN for an LSTM by the type before autocast, and oneDNN then refuses it.
    """
    import torch

    onednn: Any = torch.backends.mkldnn
    with ExitStack() as undo:
        if onednn.is_available() and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            undo.callback(setattr, onednn, "enabled", onednn.enabled)
            onednn.enabled = False
        yield


def build(options: gpurun.Options) -> CpuBackend:
    return CpuBackend()
