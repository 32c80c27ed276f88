"""The calls that bench sends to a contender's process. Importing this imports no torch."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gpurun.config.source import Source
from gpurun.contract.backend import Device
from gpurun.devices.selection import list_candidates
from gpurun.studies.worker_context import worker_context

_contenders: list[Any] = []
"""The one that this process has prepared, which must last from call to call."""


def import_torch() -> None:
    worker_context(Path())


def list_devices() -> list[Device]:
    """Lists the devices. The CPU comes first, so that it is the baseline."""
    found = list_candidates(worker_context(Path()).registry)
    found.sort(key=lambda candidate: candidate.backend_name != "cpu")
    return [candidate.device for candidate in found]


def prepare(source: Source, runs_dir: Path, devices: tuple[str, ...]) -> dict[str, Any]:
    """Builds this process's contender, and returns what its warm-up has shown.

    `devices` are the earlier contenders'. `auto` takes one of those, so that the times compare.
    """
    from gpurun.studies.bench.contender import Contender

    contender = Contender(source, replace(worker_context(runs_dir), preferred_devices=devices))
    _contenders.append(contender)
    return contender.warm_up()


def take_turn(steps: int | None) -> tuple[float, int]:
    """Times so many steps, or else a whole run. Returns the seconds and the peak memory."""
    contender = _contenders[-1]
    if steps:
        return contender.time_steps(steps), contender.peak_bytes()
    return contender.time_run(), contender.peak_bytes()
