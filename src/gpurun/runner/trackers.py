import copy
from collections.abc import Iterable
from typing import Any

from gpurun.config.parts import Part
from gpurun.contract.messages import warn
from gpurun.runtime.randomness import Generators


class Trackers:
    """Calls each tracker. One that raises costs a warning, and is not called again."""

    def __init__(self, parts: Iterable[Part], generators: Generators) -> None:
        # A library may draw at random, such as for a name, and must not move the training's draws.
        self._preserving = generators.preserved
        self._active: list[tuple[str, Any]] = []
        for part in parts:
            try:
                with self._preserving():
                    self._active.append((part.name, part.build()))
            except (Exception, SystemExit) as error:
                self._failed(part.name, error)

    def call(self, method: str, *arguments: Any) -> None:
        for name, tracker in list(self._active):
            try:
                # A tracker need not subclass Tracker, so it may lack the optional methods.
                if hasattr(tracker, method) or not method.startswith("log_"):
                    with self._preserving():
                        getattr(tracker, method)(*copy.deepcopy(arguments))
            except (Exception, SystemExit) as error:
                self._active = [pair for pair in self._active if pair[1] is not tracker]
                self._failed(name, error)

    def _failed(self, name: str, error: BaseException) -> None:
        warn(f"The tracker {name!r} failed, and the run goes on without it: {error}")
