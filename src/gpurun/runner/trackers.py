import copy
from collections.abc import Iterable
from typing import Any

from gpurun.experiment.parts import Part


class Trackers:
    """Calls each tracker. One that raises costs a warning, and is not called again."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self.warnings: list[str] = []
        self._active: list[tuple[str, Any]] = []
        for part in parts:
            try:
                self._active.append((part.name, part.build()))
            except (Exception, SystemExit) as error:
                self._failed(part.name, error)

    def call(self, method: str, *arguments: Any) -> None:
        for name, tracker in list(self._active):
            try:
                # A tracker need not subclass Tracker, so it may lack the optional methods.
                if hasattr(tracker, method) or not method.startswith("log_"):
                    getattr(tracker, method)(*copy.deepcopy(arguments))
            except (Exception, SystemExit) as error:
                self._active = [pair for pair in self._active if pair[1] is not tracker]
                self._failed(name, error)

    def _failed(self, name: str, error: BaseException) -> None:
        self.warnings.append(
            f"The tracker {name!r} failed, and the run goes on without it: {error}"
        )
