"""The cuda backend: lists the GPUs, and sets one up for a run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import gpurun
from gpurun_builtin.backends import machine
from gpurun_builtin.backends.cuda import causes
from gpurun_builtin.backends.cuda.facts import Card, Facts, Gpu, gather, try_kernel

if TYPE_CHECKING:
    from torch import Tensor, nn


class CudaBackend(gpurun.Backend):
    """NVIDIA's GPUs.

    Each method imports torch for itself, so that `diagnose` works when that fails.
    """

    priority = 20
    precisions = ("fp32", "tf32", "bf16", "fp16", "fp64")
    fused_optimizers = True
    channels_last = ("tf32", "bf16", "fp16")
    non_blocking = True
    engines = ("graph", "stacked", "compile")
    process_group = "nccl"

    _cards: tuple[Card, ...] = ()
    """As the driver listed them for the latest call of `devices`."""

    def devices(self) -> list[gpurun.Device]:
        facts = gather()
        self._cards = facts.driver.cards
        return list_devices(facts)

    def free_bytes(self, device: gpurun.Device) -> int | None:
        """Returns the driver's figure, since torch would make a context on the card to read it."""
        return next((card.free_bytes for card in self._cards if card.uuid == device.uuid), None)

    def diagnose(self) -> list[gpurun.Finding]:
        return causes.judge(gather(run_kernels=True))

    @contextmanager
    def activate(self, device: gpurun.Device, activation: gpurun.Activation) -> Iterator[None]:
        import torch

        from gpurun_builtin.backends.cuda import memory
        from gpurun_builtin.backends.cuda.settings import cuda_settings

        index = _index(device)
        machine.set_default_threads(activation)
        with cuda_settings(activation):
            # Before the device is made current, which on a busy card raises without a cause.
            error = try_kernel(index)
            if error:
                raise gpurun.InputError(explain_failure(gather(), index, error))
            with torch.cuda.device(index):
                if activation.precision == "bf16":
                    _require_native_bf16(device)
                memory.reset_peak(index)
                try:
                    yield
                finally:
                    # Another worker on this card cannot have what torch keeps cached. After a
                    # device-side assert this raises, and the run has its own error to report.
                    with suppress(RuntimeError):
                        torch.cuda.empty_cache()

    def synchronize(self, device: gpurun.Device) -> None:
        import torch

        torch.cuda.synchronize(_index(device))

    def memory(self, device: gpurun.Device) -> gpurun.Memory:
        from gpurun_builtin.backends.cuda import memory

        return memory.measure(_index(device))

    def seed(self, device: gpurun.Device, seed: int) -> None:
        import torch

        torch.cuda.init()  # Fills default_generators.
        torch.cuda.default_generators[_index(device)].manual_seed(seed)

    def generator_state(self, device: gpurun.Device) -> Tensor:
        import torch

        return torch.cuda.get_rng_state(_index(device))

    def set_generator_state(self, device: gpurun.Device, state: Tensor) -> None:
        import torch

        torch.cuda.set_rng_state(state.cpu(), _index(device))

    def unsaved_state(self, model: nn.Module) -> str | None:
        from torch import nn

        for name, layer in model.named_modules():
            if isinstance(layer, nn.RNNBase) and layer.dropout and layer.num_layers > 1:
                place = name or "the model"
                return (
                    f"cuDNN keeps its own generator for the dropout in {place} "
                    f"({type(layer).__name__}). nn.Dropout between single layers has no such state"
                )
        return None

    def rehearse(self, fn: Callable[[], None]) -> None:
        from gpurun_builtin.backends.cuda import graphs

        graphs.rehearse(fn)

    def capture(self, fn: Callable[[], None]) -> Callable[[], None]:
        from gpurun_builtin.backends.cuda import graphs

        return graphs.capture(fn)


def list_devices(facts: Facts) -> list[gpurun.Device]:
    """Returns a device for each GPU that torch lists, or else one that says why there is none."""
    if not facts.torch.gpus:
        name = ", ".join(card.name for card in facts.driver.cards) or "none"
        reason = causes.why_no_gpu(facts)
        return [gpurun.Device(id="cuda", name=name, available=False, reason=reason)]
    return [_as_device(facts, gpu) for gpu in facts.torch.gpus]


def _as_device(facts: Facts, gpu: Gpu) -> gpurun.Device:
    device = gpurun.Device(id=f"cuda:{gpu.index}", name=gpu.name, uuid=gpu.uuid or None)
    finding = causes.judge_gpu(facts, gpu)
    if finding.status == "problem":
        return replace(device, available=False, reason=finding.detail)
    return device


def explain_failure(facts: Facts, index: int, error: str) -> str:
    """Says why the first kernel on a device raised `error`, and how to fix that."""
    for gpu in facts.torch.gpus:
        if gpu.index == index:
            finding = causes.judge_gpu(facts, replace(gpu, kernel_error=error))
            return f"{finding.detail}. {finding.fix}"
    cause = error
    if not facts.torch.gpus:
        cause = causes.why_no_gpu(facts)
    return f"cuda:{index} cannot be used: {cause}. Run `gpurun doctor` for the fix."


def _require_native_bf16(device: gpurun.Device) -> None:
    """Raises unless the GPU has bf16 in hardware. `device` must be the current one."""
    import torch

    if not torch.cuda.is_bf16_supported(including_emulation=False):
        raise gpurun.InputError(
            f"{device.id} ({device.name}) has no native bf16, which needs compute "
            'capability 8.0. Set train.precision to "fp16" or "fp32".'
        )


def _index(device: gpurun.Device) -> int:
    """Returns the N of "cuda:N". Plain "cuda" is 0."""
    _, _, number = device.id.partition(":")
    return int(number or 0)


def build(options: gpurun.Options) -> CudaBackend:
    return CudaBackend()
