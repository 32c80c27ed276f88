"""Lists the backends' devices, and picks one for a run."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from gpurun.components.registry import Entry, Registry
from gpurun.config.experiment import Experiment
from gpurun.contract import spelling
from gpurun.contract.backend import Activation, Backend, Device
from gpurun.contract.component import load_callable
from gpurun.contract.errors import InputError, suggest
from gpurun.devices import sharing
from gpurun.process.context import RunContext
from gpurun.process.ranks import Ranks

# A backend that could not be built is tried first, so that the run's notes say why it failed.
_BROKEN_BACKEND_PRIORITY = 1000
# About what a process keeps on a GPU between runs, and would have to set up again on another.
_OWN_BYTES = 2 * 2**30

# By backend, the identity of the device of this process's latest run.
_last_used: dict[str, str] = {}


@dataclass(frozen=True)
class DeviceCandidate:
    """A device that a backend lists, whether or not it can be used."""

    backend_name: str
    backend: Backend | None
    """None if it could not be built."""
    device: Device

    @property
    def identity(self) -> str:
        """What every process knows the device by, though each may give it another index."""
        return self.device.uuid or self.device.id


def build_backend(entry: Entry, options: Any = None) -> Backend:
    """Builds a registered backend, with its default options unless others are given."""
    build = load_callable(entry.component.build)
    backend = build(options or entry.component.options())
    if not isinstance(backend, Backend):
        raise TypeError(f"its build returned {backend!r:.60}, not a gpurun.Backend")
    return backend


def _candidates_of(entry: Entry, options: Any = None) -> list[DeviceCandidate]:
    """Lists a backend's devices. One that fails or has none gives one unavailable device."""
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
    unavailable = Device(id=name, name="", available=False, reason=reason)
    return [DeviceCandidate(name, None, unavailable)]


def list_candidates(registry: Registry) -> list[DeviceCandidate]:
    """Lists every backend's devices, with those that `auto` prefers first."""
    candidates = []
    for entry in registry.of_kind("backend"):
        candidates += _candidates_of(entry)
    return sorted(candidates, key=_priority, reverse=True)


def _priority(candidate: DeviceCandidate) -> int:
    if candidate.backend:
        return candidate.backend.priority
    return _BROKEN_BACKEND_PRIORITY


def _candidates_to_try(
    experiment: Experiment, registry: Registry, index: int
) -> list[DeviceCandidate]:
    """Lists the devices that the experiment allows, in the order to try them."""
    chosen = experiment.backend
    if chosen:
        candidates = _candidates_of(chosen.entry, chosen.options)
    else:
        candidates = list_candidates(registry)
    device_id = experiment.device.name.rpartition("/")[2]
    if ":" in device_id:
        return _with_id(candidates, device_id)
    return _rotated(candidates, index)


def _with_id(candidates: list[DeviceCandidate], device_id: str) -> list[DeviceCandidate]:
    """Picks a device such as cuda:1. If none is usable, all stay, so that each can say why."""
    exact = [candidate for candidate in candidates if candidate.device.id == device_id]
    if exact:
        return exact
    if any(candidate.device.available for candidate in candidates):
        ids = [candidate.device.id for candidate in candidates]
        raise InputError(f"there is no {device_id!r}. {suggest('', ids)}", key="device")
    return candidates


def _rotated(candidates: list[DeviceCandidate], index: int) -> list[DeviceCandidate]:
    """Starts each backend's usable devices at `index`, to spread workers and ranks in a tie.

    A backend with no usable device keeps its first, which can say why.
    """
    by_backend: dict[str, list[DeviceCandidate]] = {}
    for candidate in candidates:
        by_backend.setdefault(candidate.backend_name, []).append(candidate)
    ordered = []
    for of_backend in by_backend.values():
        usable = [candidate for candidate in of_backend if candidate.device.available]
        if usable:
            first = index % len(usable)
            ordered += usable[first:] + usable[:first]
        else:
            ordered.append(of_backend[0])
    return ordered


@contextmanager
def activated(
    experiment: Experiment, context: RunContext, activation: Activation, ranks: Ranks
) -> Iterator[tuple[DeviceCandidate, list[str]]]:
    """Holds and activates the best device that works. Yields it, and notes on those passed over."""
    may_take = ranks.new_claims()
    index = context.slot.index + ranks.local_rank
    candidates = _candidates_to_try(experiment, context.registry, index)
    untried = list(candidates)
    reasons: list[str] = []
    while untried:
        with ExitStack() as stack:
            choices = _choices(untried, ranks, context.preferred_devices)
            candidate = stack.enter_context(_holding_one(choices, may_take))
            untried.remove(candidate)
            try:
                stack.enter_context(_activate(candidate, activation))
            except InputError as error:
                reasons.append(f"{candidate.device.id} cannot be used: {str(error).rstrip('.')}.")
                continue
            _last_used[candidate.backend_name] = candidate.identity
            yield candidate, reasons + _alternatives(candidates, candidate, activation.precision)
            return
    listed = " ".join(reasons) or "no backend is installed."
    raise InputError(f"{listed} `gpurun doctor` says more.", key="device")


def _choices(
    untried: list[DeviceCandidate], ranks: Ranks, preferred: Collection[str]
) -> list[DeviceCandidate]:
    """Returns the first backend's devices to choose from, with the most free memory first."""
    choices = [each for each in untried if each.backend_name == untried[0].backend_name]
    for choice in choices:
        if choice.device.id in preferred:
            return [choice]
    if len(choices) <= ranks.local_size:
        # Each is needed, so a rank keeps the one of its own number.
        return choices[:1]
    return sorted(choices, key=_free_bytes, reverse=True)


def _free_bytes(candidate: DeviceCandidate) -> int:
    """Returns a device's free memory, or 0 where the backend cannot tell."""
    free = 0
    if candidate.backend:
        with suppress(Exception):
            free = int(candidate.backend.free_bytes(candidate.device) or 0)
    if _last_used.get(candidate.backend_name) == candidate.identity:
        return free + _OWN_BYTES
    return free


@contextmanager
def _holding_one(
    choices: list[DeviceCandidate], may_take: Callable[[str], bool]
) -> Iterator[DeviceCandidate]:
    """Holds the first of the devices that are held least. One such as the CPU is never held."""
    first = choices[0].device
    if not (first.available and (first.uuid or ":" in first.id)):
        yield choices[0]
        return
    with sharing.holding_one([each.identity for each in choices], may_take) as position:
        yield choices[position]


def _alternatives(
    candidates: list[DeviceCandidate], taken: DeviceCandidate, precision: str
) -> list[str]:
    """Returns a note for each usable backend that `auto` ranks below the CPU that it took."""
    if taken.backend_name != "cpu":
        return []
    usable: dict[str, Device] = {}
    for candidate in candidates[candidates.index(taken) + 1 :]:
        backend = candidate.backend
        if backend and candidate.device.available and precision in backend.precisions:
            usable[candidate.backend_name] = candidate.device
    return [
        f"{spelling.device(name)} would use {device.name}; "
        f"{spelling.command('bench')} shows whether that is faster."
        for name, device in usable.items()
    ]


def _activate(candidate: DeviceCandidate, activation: Activation) -> AbstractContextManager[object]:
    """Returns the backend's context for using the device, or raises why it cannot be used."""
    if not candidate.backend or not candidate.device.available:
        raise InputError(candidate.device.reason or "it is unavailable")
    if activation.precision not in candidate.backend.precisions:
        raise InputError(
            f"it has no {activation.precision}; "
            f"set train.precision to one of {', '.join(candidate.backend.precisions)}"
        )
    return candidate.backend.activate(candidate.device, activation)
