"""Gathers what the PCI bus, the driver and torch each say about CUDA. `causes` judges it."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from gpurun_builtin.backends.machine import ROOT, read_kernel_file

Mode = Literal["shared", "exclusive", "prohibited"]

_NVIDIA_VENDOR_ID = "0x10de"
_DISPLAY_CONTROLLER_CLASS = "0x03"


@dataclass(frozen=True, kw_only=True)
class Card:
    """A card as the driver lists it, whatever CUDA_VISIBLE_DEVICES says."""

    name: str
    uuid: str = ""
    mode: Mode = "shared"
    free_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Driver:
    """What the NVIDIA driver says, through NVML."""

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
    """What torch was built for, and the GPUs that it finds."""

    import_error: str | None = None
    version: str | None = None
    cuda: str | None = None
    hip: str | None = None
    architectures: tuple[str, ...] = ()
    start_error: str | None = None
    """Why CUDA could not be initialized."""
    gpus: tuple[Gpu, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Facts:
    """All that is known about CUDA on this machine."""

    driver: Driver
    torch: Torch
    cards_on_bus: int = 0
    in_container: bool = False
    visible_devices: str | None = None
    """The value of CUDA_VISIBLE_DEVICES."""


def gather(*, run_kernels: bool = False) -> Facts:
    """Asks torch, the driver and the system. With `run_kernels`, also tries each GPU.

    Running kernels makes a context on every card, which costs time and memory.
    """
    torch = _ask_torch()
    if run_kernels:
        gpus = tuple(replace(gpu, kernel_error=try_kernel(gpu.index)) for gpu in torch.gpus)
        torch = replace(torch, gpus=gpus)
    return Facts(
        driver=_ask_driver(),
        torch=torch,
        cards_on_bus=count_cards_on_bus(),
        in_container=_is_in_container(),
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )


def try_kernel(index: int) -> str | None:
    """Runs one kernel and waits for it. Returns the error, if any."""
    import torch

    try:
        torch.ones(1, device=f"cuda:{index}").add(1).item()
    except Exception as error:
        return _first_line(error)
    return None


def count_cards_on_bus(root: Path = ROOT) -> int:
    """Counts NVIDIA's display controllers, which can be seen without a driver. Linux only."""
    count = 0
    for device in root.glob("sys/bus/pci/devices/*"):
        if read_kernel_file(device / "vendor") != _NVIDIA_VENDOR_ID:
            continue
        if read_kernel_file(device / "class").startswith(_DISPLAY_CONTROLLER_CLASS):
            count += 1
    return count


def _is_in_container() -> bool:
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return True
    return any(os.access(marker, os.F_OK) for marker in ("/.dockerenv", "/run/.containerenv"))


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
            gpus = _list_gpus()
            architectures = tuple(torch.cuda.get_arch_list())
    except Exception as error:
        return replace(build, start_error=_first_line(error))
    return replace(build, gpus=gpus, architectures=architectures)


def _list_gpus() -> tuple[Gpu, ...]:
    """Lists the GPUs that torch finds, without making a context on any."""
    import torch

    torch.cuda.init()  # This raises the reason that is_available hides.
    if not torch.cuda.is_available():
        return ()
    gpus = []
    for index in range(torch.cuda.device_count()):
        properties = torch.cuda.get_device_properties(index)
        gpu = Gpu(
            index=index,
            name=properties.name,
            capability=(properties.major, properties.minor),
            uuid=str(properties.uuid),
        )
        gpus.append(gpu)
    return tuple(gpus)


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

    count = _ask_nvml(pynvml.nvmlDeviceGetCount) or 0
    handles = [_ask_nvml(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
    cuda_major = None
    cuda_version = _ask_nvml(pynvml.nvmlSystemGetCudaDriverVersion)
    if cuda_version:
        cuda_major = cuda_version // 1000  # CUDA 12.4 is 12040.
    version = _ask_nvml(pynvml.nvmlSystemGetDriverVersion)
    cards = tuple(_describe_card(handle) for handle in handles if handle is not None)
    _ask_nvml(pynvml.nvmlShutdown)
    return Driver(state="loaded", version=version, cuda_major=cuda_major, cards=cards)


def _describe_card(handle: object) -> Card:
    import pynvml

    modes: dict[int, Mode] = {
        pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "exclusive",
        pynvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited",
    }
    mode = _ask_nvml(pynvml.nvmlDeviceGetComputeMode, handle)
    memory = _ask_nvml(pynvml.nvmlDeviceGetMemoryInfo, handle)
    name = _ask_nvml(pynvml.nvmlDeviceGetName, handle) or "NVIDIA card"
    uuid = _ask_nvml(pynvml.nvmlDeviceGetUUID, handle) or ""
    free_bytes = None
    if memory is not None:
        free_bytes = memory.free
    return Card(
        name=name,
        uuid=uuid.removeprefix("GPU-"),
        mode=modes.get(mode, "shared"),
        free_bytes=free_bytes,
    )


def _ask_nvml(query: Callable[..., Any], *arguments: object) -> Any:
    """Returns a query's answer, or None if it is refused.

    WSL, MIG and cards with unified memory each refuse some queries.
    """
    import pynvml

    try:
        return query(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None


def _first_line(error: Exception) -> str:
    line, _, _ = str(error).strip().partition("\n")
    return line or type(error).__name__
