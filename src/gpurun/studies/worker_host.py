import functools
import time
from dataclasses import replace
from pathlib import Path

from gpurun.contract.executor import Slot
from gpurun.host import Host
from gpurun.registry import discover


@functools.cache
def _first_host() -> Host:
    host = Host(registry=discover(), runs_dir=Path(), owns_process=True)
    host.import_torch()
    return host


def worker_host(runs_dir: Path, slot: Slot | None = None) -> Host:
    """A worker's Host, with torch imported. The plugins and the data last from job to job."""
    return replace(_first_host(), runs_dir=runs_dir, slot=slot or Slot(), began=time.perf_counter())
