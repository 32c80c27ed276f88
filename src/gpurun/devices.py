"""Lists the backends' devices, and picks one for a run."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

from gpurun.contract.backend import Activation, Backend, Device
from gpurun.contract.component import Options, load_callable
from gpurun.contract.errors import InputError, suggest
from gpurun.experiment.experiment import Experiment
from gpurun.registry import Entry, Registry


@dataclass(frozen=True)
class Offer:
    backend_name: str
    backend: Backend | None
    """None if it could not be built."""
    device: Device


def build_backend(entry: Entry, options: Options | None = None) -> Backend:
    backend = load_callable(entry.component.build)(options or entry.component.options())
    if not isinstance(backend, Backend):
        raise TypeError(f"its build returned {backend!r:.60}, not a gpurun.Backend")
    return backend


def _offers_of(entry: Entry, options: Options | None = None) -> list[Offer]:
    name = entry.component.name
    try:
        backend = build_backend(entry, options)
        devices = list(backend.devices())
        if not all(isinstance(device, Device) for device in devices):
            raise TypeError("its devices() returned something other than gpurun.Device")
        if devices:
            return [Offer(name, backend, device) for device in devices]
        reason = "it lists no device"
    except (Exception, SystemExit) as error:
        reason = f"{type(error).__name__}: {error}"
    return [Offer(name, None, Device(id=name, name="", available=False, reason=reason))]


def offers(registry: Registry) -> list[Offer]:
    """Every device, those that `auto` prefers first."""
    found = [offer for entry in registry.of_kind("backend") for offer in _offers_of(entry)]
    return sorted(found, key=lambda offer: -offer.backend.priority if offer.backend else -1000)


def _candidates(experiment: Experiment, registry: Registry, index: int) -> list[Offer]:
    """In the order to try them. `index` spreads workers and ranks over a backend's devices."""
    chosen = experiment.backend
    found = _offers_of(chosen.entry, chosen.options) if chosen else offers(registry)
    wanted = experiment.device.name.rpartition("/")[2]
    if ":" in wanted:
        exact = [offer for offer in found if offer.device.id == wanted]
        if not exact and any(offer.device.available for offer in found):
            ids = [offer.device.id for offer in found]
            raise InputError(f"device: there is no {wanted!r}. {suggest('', ids)}")
        return exact or found
    ordered = []
    for name in dict.fromkeys(offer.backend_name for offer in found):
        own = [offer for offer in found if offer.backend_name == name]
        usable = [offer for offer in own if offer.device.available]
        turn = index % max(1, len(usable))
        ordered += usable[turn:] + usable[:turn] or own[:1]
    return ordered


@contextmanager
def activated(
    experiment: Experiment, registry: Registry, activation: Activation, index: int = 0
) -> Iterator[tuple[Offer, list[str]]]:
    """The active device, and notes on those that `auto` passed over."""
    reasons: list[str] = []
    with ExitStack() as stack:
        for offer in (candidates := _candidates(experiment, registry, index)):
            try:
                stack.enter_context(_activate(offer, activation))
            except InputError as error:
                reasons.append(f"{offer.device.id} cannot be used: {str(error).rstrip('.')}.")
                continue
            yield offer, reasons + _untaken(candidates, offer, activation.precision)
            return
    listed = " ".join(reasons) or "no backend is installed."
    raise InputError(f"device: {listed} `gpurun doctor` says more.")


def _untaken(candidates: list[Offer], taken: Offer, precision: str) -> list[str]:
    """A line for each usable backend that `auto` ranks below the CPU."""
    if taken.backend_name != "cpu":
        return []
    later = candidates[candidates.index(taken) + 1 :]
    usable = {
        offer.backend_name: offer.device
        for offer in later
        if offer.backend and offer.device.available and precision in offer.backend.precisions
    }
    return [
        f"--device {name} would use {device.name}; `gpurun bench` shows whether that is faster."
        for name, device in usable.items()
    ]


def _activate(offer: Offer, activation: Activation) -> AbstractContextManager[object]:
    if not offer.backend or not offer.device.available:
        raise InputError(offer.device.reason or "it is unavailable")
    if activation.precision not in offer.backend.precisions:
        raise InputError(
            f"it has no {activation.precision}; "
            f"set train.precision to one of {', '.join(offer.backend.precisions)}"
        )
    return offer.backend.activate(offer.device, activation)
