"""Gives the workers of a sweep or a bench their RunContext."""

import functools
import time
from dataclasses import replace
from pathlib import Path

from gpurun.components.registry import discover
from gpurun.contract.executor import Slot
from gpurun.process.context import RunContext


@functools.cache
def _first_context() -> RunContext:
    context = RunContext(registry=discover(), runs_dir=Path(), owns_process=True, data_caches={})
    context.import_torch()
    return context


def worker_context(runs_dir: Path, slot: Slot | None = None) -> RunContext:
    """Returns a job's context, with torch imported. Plugins and data last from job to job."""
    return replace(
        _first_context(), runs_dir=runs_dir, slot=slot or Slot(), began=time.perf_counter()
    )
