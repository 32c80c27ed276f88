"""`exp --profile`: the time in each part of a step, and a torch.profiler trace of a few steps."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from gpurun.contract.callback import Callback, Run
from gpurun.runtime.runtime import Runtime

_TRACED_STEPS = 20


class Profiler(Callback):
    """Adds up the seconds in each phase of the steps, and traces a few of them."""

    def __init__(self, runtime: Runtime, total_steps: int) -> None:
        self.seconds = dict.fromkeys(("data", "forward", "backward", "update"), 0.0)
        self._runtime = runtime
        # The first steps are slow for reasons of their own.
        self._first_traced = min(5, max(0, total_steps - _TRACED_STEPS))
        self._last_traced = min(self._first_traced + _TRACED_STEPS, total_steps)
        self._trace: torch.profiler.profile | None = None
        self._is_tracing = False

    def on_start(self, run: Run) -> None:
        self.on_step(run)

    def on_step(self, run: Run) -> None:
        if run.step == self._first_traced and self._runtime.ranks.leads:
            self._start_tracing(run.device)
        elif run.step == self._last_traced:
            self._stop_tracing()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Times one part of a step. The eager engine enters this round each."""
        clock = self._runtime.device.clock
        began = clock()
        counted_before = sum(self.seconds.values())
        with torch.profiler.record_function(name):
            yield
        # A step function's updates lie within its forward pass.
        in_inner_phases = sum(self.seconds.values()) - counted_before
        self.seconds[name] += clock() - began - in_inner_phases

    def write_trace(self, folder: Path) -> None:
        self._stop_tracing()
        if self._trace:
            self._trace.export_chrome_trace(str(folder / "trace.json"))

    def _start_tracing(self, device: torch.device) -> None:
        wanted = ("CPU", device.type.upper())
        supported = torch.profiler.supported_activities()
        activities = [activity for activity in supported if activity.name in wanted]
        # Its library otherwise logs, as errors, the devices that it did not find.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        self._trace = torch.profiler.profile(activities=activities, record_shapes=True)
        self._trace.start()
        self._is_tracing = True

    def _stop_tracing(self) -> None:
        if self._trace and self._is_tracing:
            self._trace.stop()
            self._is_tracing = False
