"""Lists the backends' devices, and picks one for a run."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from gpurun.components.registry import Entry, Registry
from gpurun.config.experiment import Experiment
from gpurun.contract import spelling
from gpurun.contract.backend import Activation, Backend, Device
from gpurun.contract.component import load_callable
from gpurun.contract.errors import InputError, suggest


@dataclass(frozen=True)
class DeviceCandidate:
    backend_name: str
    backend: Backend | None
    """None if it could not be built."""
    device: Device


def build_backend(entry: Entry, options: Any = None) -> Backend:
    backend = load_callable(entry.component.build)(options or entry.component.options())
    if not isinstance(backend, Backend):
        raise TypeError(f"its build returned {backend!r:.60}, not a gpurun.Backend")
    return backend


def _candidates_of(entry: Entry, options: Any = None) -> list[DeviceCandidate]:
    name = entry.component.name
    try:
        backend = build_backend(entry, options)
        devices = list(backend.devices())
        if not all(isinstance(device, Device) for device in devices):
            raise TypeError("its devices() returned something other than gpurun.Device")
        if devices:
            return [DeviceCandidate(name, backend, device) for device in devices]
        reason = "it lists no device"
    except (Exception, SystemExit) as error:
        reason = f"{type(error).__name__}: {error}"
    return [DeviceCandidate(name, None, Device(id=name, name="", available=False, reason=reason))]


def list_candidates(registry: Registry) -> list[DeviceCandidate]:
    """Every device, those that `auto` prefers first."""
    found = [
        candidate for entry in registry.of_kind("backend") for candidate in _candidates_of(entry)
    ]
    return sorted(
        found, key=lambda candidate: -candidate.backend.priority if candidate.backend else -1000
    )


def _in_order(experiment: Experiment, registry: Registry, index: int) -> list[DeviceCandidate]:
    """In the order to try them. `index` spreads workers and ranks over a backend's devices."""
    chosen = experiment.backend
    found = (
        list_candidates(registry) if not chosen else _candidates_of(chosen.entry, chosen.options)
    )
    wanted = experiment.device.name.rpartition("/")[2]
    if ":" in wanted:
        exact = [candidate for candidate in found if candidate.device.id == wanted]
        if not exact and any(candidate.device.available for candidate in found):
            ids = [candidate.device.id for candidate in found]
            raise InputError(f"there is no {wanted!r}. {suggest('', ids)}", key="device")
        return exact or found
    ordered = []
    for name in dict.fromkeys(candidate.backend_name for candidate in found):
        own = [candidate for candidate in found if candidate.backend_name == name]
        usable = [candidate for candidate in own if candidate.device.available]
        turn = index % max(1, len(usable))
        ordered += usable[turn:] + usable[:turn] or own[:1]
    return ordered


@contextmanager
def activated(
    experiment: Experiment, registry: Registry, activation: Activation, index: int = 0
) -> Iterator[tuple[DeviceCandidate, list[str]]]:
    """The active device, and notes on those that `auto` passed over."""
    reasons: list[str] = []
    with ExitStack() as stack:
        for candidate in (candidates := _in_order(experiment, registry, index)):
            try:
                stack.enter_context(_activate(candidate, activation))
            except InputError as error:
                reasons.append(f"{candidate.device.id} cannot be used: {str(error).rstrip('.')}.")
                continue
            yield candidate, reasons + _untaken(candidates, candidate, activation.precision)
            return
    listed = " ".join(reasons) or "no backend is installed."
    raise InputError(f"{listed} `gpurun doctor` says more.", key="device")


def _untaken(
    candidates: list[DeviceCandidate], taken: DeviceCandidate, precision: str
) -> list[str]:
    """A line for each usable backend that `auto` ranks below the CPU."""
    if taken.backend_name != "cpu":
        return []
    later = candidates[candidates.index(taken) + 1 :]
    usable = {
        candidate.backend_name: candidate.device
        for candidate in later
        if candidate.backend
        and candidate.device.available
        and precision in candidate.backend.precisions
    }
    return [
        f"{spelling.device(name)} would use {device.name}; "
        f"{spelling.command('bench')} shows whether that is faster."
        for name, device in usable.items()
    ]


def _activate(candidate: DeviceCandidate, activation: Activation) -> AbstractContextManager[object]:
    if not candidate.backend or not candidate.device.available:
        raise InputError(candidate.device.reason or "it is unavailable")
    if activation.precision not in candidate.backend.precisions:
        raise InputError(
            f"it has no {activation.precision}; "
            f"set train.precision to one of {', '.join(candidate.backend.precisions)}"
        )
    return candidate.backend.activate(candidate.device, activation)
