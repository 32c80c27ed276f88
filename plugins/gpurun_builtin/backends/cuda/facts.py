"""What the PCI bus, the driver and torch each say about CUDA. Judges nothing."""

import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from gpurun_builtin.backends.cgroup import ROOT, read_text

Mode = Literal["shared", "exclusive", "prohibited"]


@dataclass(frozen=True, kw_only=True)
class Card:
    """A card as the driver lists it, whatever CUDA_VISIBLE_DEVICES says."""

    name: str
    uuid: str = ""
    mode: Mode = "shared"
    free_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Driver:
    state: Literal["loaded", "absent", "mismatched", "failed"]
    error: str | None = None
    version: str | None = None
    cuda_major: int | None = None
    """The newest CUDA that it runs."""
    cards: tuple[Card, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A card as torch lists it."""

    index: int
    name: str
    capability: tuple[int, int]
    uuid: str = ""
    kernel_error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Torch:
    import_error: str | None = None
    version: str | None = None
    cuda: str | None = None
    hip: str | None = None
    architectures: tuple[str, ...] = ()
    start_error: str | None = None
    gpus: tuple[Gpu, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Facts:
    driver: Driver
    torch: Torch
    cards_on_bus: int = 0
    in_container: bool = False
    visible_devices: str | None = None


def gather(*, run_kernels: bool = False) -> Facts:
    """Running kernels makes a context on every card, which costs time and memory."""
    torch = _ask_torch()
    if run_kernels:
        gpus = tuple(replace(gpu, kernel_error=try_kernel(gpu.index)) for gpu in torch.gpus)
        torch = replace(torch, gpus=gpus)
    return Facts(
        driver=_ask_driver(),
        torch=torch,
        cards_on_bus=count_cards_on_bus(),
        in_container="KUBERNETES_SERVICE_HOST" in os.environ
        or any(os.access(marker, os.F_OK) for marker in ("/.dockerenv", "/run/.containerenv")),
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )


def try_kernel(index: int) -> str | None:
    """Run one kernel and wait for it. Returns the error, if any."""
    import torch

    try:
        torch.ones(1, device=f"cuda:{index}").add(1).item()
    except Exception as error:
        return _first_line(error)
    return None


def count_cards_on_bus(root: Path = ROOT) -> int:
    """NVIDIA's display controllers (class 03), seen without a driver. Linux only."""
    return sum(
        read_text(device / "vendor") == "0x10de" and read_text(device / "class").startswith("0x03")
        for device in root.glob("sys/bus/pci/devices/*")
    )


def _ask_torch() -> Torch:
    try:
        import torch

        build = Torch(
            version=str(torch.__version__), cuda=torch.version.cuda, hip=torch.version.hip
        )
    except Exception as error:
        return Torch(import_error=f"{type(error).__name__}: {_first_line(error)}")
    try:
        # torch warns of the same causes that the caller is about to explain.
        with warnings.catch_warnings(action="ignore"):
            # This raises the reason that is_available hides. Nothing here makes a context.
            torch.cuda.init()
            count = torch.cuda.device_count() if torch.cuda.is_available() else 0
            cards = map(torch.cuda.get_device_properties, range(count))
            gpus = tuple(
                Gpu(index=i, name=c.name, capability=(c.major, c.minor), uuid=str(c.uuid))
                for i, c in enumerate(cards)
            )
            return replace(build, gpus=gpus, architectures=tuple(torch.cuda.get_arch_list()))
    except Exception as error:
        return replace(build, start_error=_first_line(error))


def _ask_driver() -> Driver:
    import pynvml

    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded) as error:
        return Driver(state="absent", error=str(error))
    except pynvml.NVMLError_LibRmVersionMismatch as error:
        return Driver(state="mismatched", error=str(error))
    except pynvml.NVMLError as error:
        return Driver(state="failed", error=str(error))

    def ask(query: Callable[..., Any], *arguments: object) -> Any:
        # WSL, MIG and cards with unified memory each refuse some queries.
        with suppress(pynvml.NVMLError, UnicodeDecodeError):
            return query(*arguments)

    def card(handle: object) -> Card:
        modes: dict[int, Mode] = {
            pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "exclusive",
            pynvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited",
        }
        mode = ask(pynvml.nvmlDeviceGetComputeMode, handle)
        memory = ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
        return Card(
            name=ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA card",
            uuid=(ask(pynvml.nvmlDeviceGetUUID, handle) or "").removeprefix("GPU-"),
            mode=modes.get(mode, "shared"),
            free_bytes=None if memory is None else memory.free,
        )

    count = ask(pynvml.nvmlDeviceGetCount) or 0
    handles = [ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
    cuda = ask(pynvml.nvmlSystemGetCudaDriverVersion)
    driver = Driver(
        state="loaded",
        version=ask(pynvml.nvmlSystemGetDriverVersion),
        cuda_major=cuda // 1000 if cuda else None,
        cards=tuple(card(handle) for handle in handles if handle is not None),
    )
    ask(pynvml.nvmlShutdown)
    return driver


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
