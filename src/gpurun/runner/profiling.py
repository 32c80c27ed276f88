"""`exp --profile`: the time in each part of a step, and a torch.profiler trace of a few steps."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gpurun.engines.eager import Eager
from gpurun.runner.session import Session

TRACE_FILE = "trace.json"
_TRACED_STEPS = 20


class Profiler:
    def __init__(self, session: Session) -> None:
        engine = session.training.engine
        assert isinstance(engine, Eager)
        engine.phase = self._phase
        self._session, self._clock = session, session.training.placement.clock
        self._seconds = session.record["profile"] = dict.fromkeys(
            ("data", "forward", "backward", "update"), 0.0
        )
        # The first steps are slow for reasons of their own.
        self._first = min(5, max(0, session.training.total_steps - _TRACED_STEPS))
        self._last = min(self._first + _TRACED_STEPS, session.training.total_steps) - 1
        self._trace: torch.profiler.profile | None = None

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        step = self._session.training.progress.step
        if name == "data" and step == self._first and self._session.writes:
            kinds = torch.profiler.supported_activities()
            places = ("CPU", self._session.training.placement.torch_device.type.upper())
            activities = [kind for kind in kinds if kind.name in places]
            # Its library otherwise logs, as errors, the devices that it did not find.
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")
            self._trace = torch.profiler.profile(activities=activities, record_shapes=True)
            self._trace.start()
        began = self._clock()
        with torch.profiler.record_function(name):
            yield
        self._seconds[name] += self._clock() - began
        if name == "update" and step == self._last:
            self.close()

    def close(self) -> None:
        trace, self._trace = self._trace, None
        if trace:
            trace.stop()
            trace.export_chrome_trace(str(self._session.folder.path / TRACE_FILE))
