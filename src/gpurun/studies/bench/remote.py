"""The calls that bench sends to a contender's process. Importing this imports no torch."""

from pathlib import Path
from typing import Any

from gpurun.contract.backend import Device
from gpurun.devices import offers
from gpurun.experiment.source import Source
from gpurun.studies.worker_host import worker_host

_contenders: list[Any] = []


def wake() -> None:
    worker_host(Path())


def list_devices() -> list[Device]:
    """The CPU comes first, so that it is the baseline."""
    found = offers(worker_host(Path()).registry)
    found.sort(key=lambda offer: offer.backend_name != "cpu")
    return [offer.device for offer in found]


def prepare(source: Source, runs_dir: Path) -> dict[str, Any]:
    from gpurun.studies.bench.contender import Contender

    _contenders.append(contender := Contender(source, worker_host(runs_dir)))
    return contender.warm_up()


def take_turn(steps: int | None) -> tuple[float, int]:
    """The seconds for so many steps, or for a whole run; and the peak memory."""
    contender = _contenders[-1]
    seconds = contender.time_steps(steps) if steps else contender.time_run()
    return seconds, contender.peak_bytes()
