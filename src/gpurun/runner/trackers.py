"""Passes a run's events on to its trackers, such as TensorBoard."""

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
        """The name and the object of each tracker that has not failed."""
        for part in parts:
            try:
                with self._preserving():
                    self._active.append((part.name, part.build()))
            except (Exception, SystemExit) as error:
                _warn_of_failure(part.name, error)

    def call(self, method: str, *arguments: Any) -> None:
        """Calls a method of each tracker, with its own copy of the arguments."""
        for name, tracker in list(self._active):
            try:
                # A tracker need not subclass Tracker, so it may lack the optional methods.
                if hasattr(tracker, method) or not method.startswith("log_"):
                    with self._preserving():
                        getattr(tracker, method)(*copy.deepcopy(arguments))
            except (Exception, SystemExit) as error:
                self._active = [pair for pair in self._active if pair[1] is not tracker]
                _warn_of_failure(name, error)


def _warn_of_failure(name: str, error: BaseException) -> None:
    warn(f"The tracker {name!r} failed, and the run goes on without it: {error}")
