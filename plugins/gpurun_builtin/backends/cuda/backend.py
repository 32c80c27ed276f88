from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import gpurun
from gpurun_builtin.backends.cuda import causes
from gpurun_builtin.backends.cuda.facts import Facts, gather, try_kernel

if TYPE_CHECKING:
    from torch import Tensor


class CudaBackend(gpurun.Backend):
    """Each method imports torch for itself, so that `diagnose` works when that fails."""

    priority = 20
    precisions = ("fp32", "tf32", "bf16", "fp16", "fp64")
    fused_optimizers = True
    engines = ("graph", "stacked", "compile")
    process_group = "nccl"

    def devices(self) -> list[gpurun.Device]:
        return list_devices(gather())

    def diagnose(self) -> list[gpurun.Finding]:
        return causes.judge(gather(run_kernels=True))

    @contextmanager
    def activate(self, device: gpurun.Device, activation: gpurun.Activation) -> Iterator[None]:
        import torch

        from gpurun_builtin.backends.settings import cuda_settings, host_settings

        index = _index(device)
        with host_settings(activation), cuda_settings(activation):
            # Before the device is made current, which on a busy card raises without a cause.
            if error := try_kernel(index):
                raise gpurun.InputError(explain_failure(gather(), index, error))
            with torch.cuda.device(index):
                if activation.precision == "bf16" and not torch.cuda.is_bf16_supported(
                    including_emulation=False
                ):
                    raise gpurun.InputError(
                        f"{device.id} ({device.name}) has no native bf16, which needs compute "
                        'capability 8.0. Set train.precision to "fp16" or "fp32".'
                    )
                torch.cuda.reset_peak_memory_stats(index)
                yield

    def synchronize(self, device: gpurun.Device) -> None:
        import torch

        torch.cuda.synchronize(_index(device))

    def memory(self, device: gpurun.Device) -> gpurun.Memory:
        import torch

        index = _index(device)
        allocated = torch.cuda.memory_allocated(index)
        # The driver counts torch's cache as used, but new tensors can have it.
        cached = torch.cuda.memory_reserved(index) - allocated
        return gpurun.Memory(
            allocated_bytes=allocated,
            peak_bytes=torch.cuda.max_memory_allocated(index),
            free_bytes=torch.cuda.mem_get_info(index)[0] + cached,
        )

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

    def rehearse(self, fn: Callable[[], None]) -> None:
        from gpurun_builtin.backends.cuda import graphs

        graphs.rehearse(fn)

    def capture(self, fn: Callable[[], None]) -> Callable[[], None]:
        from gpurun_builtin.backends.cuda import graphs

        return graphs.capture(fn)


def list_devices(facts: Facts) -> list[gpurun.Device]:
    devices = []
    for gpu in facts.torch.gpus:
        finding = causes.judge_gpu(facts, gpu)
        reason = finding.detail if finding.status == "problem" else None
        devices.append(
            gpurun.Device(
                id=f"cuda:{gpu.index}", name=gpu.name, available=not reason, reason=reason
            )
        )
    if devices:
        return devices
    name = ", ".join(card.name for card in facts.driver.cards) or "none"
    return [gpurun.Device(id="cuda", name=name, available=False, reason=causes.why_no_gpu(facts))]


def explain_failure(facts: Facts, index: int, error: str) -> str:
    """Why the first kernel on a device raised `error`, and the way out."""
    for gpu in facts.torch.gpus:
        if gpu.index == index:
            finding = causes.judge_gpu(facts, replace(gpu, kernel_error=error))
            return f"{finding.detail}. {finding.fix}"
    cause = error if facts.torch.gpus else causes.why_no_gpu(facts)
    return f"cuda:{index} cannot be used: {cause}. Run `gpurun doctor` for the fix."


def _index(device: gpurun.Device) -> int:
    return int(device.id.partition(":")[2] or 0)


def build(options: gpurun.Options) -> CudaBackend:
    return CudaBackend()
