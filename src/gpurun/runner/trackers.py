import copy
from collections.abc import Callable, Iterable
from typing import Any

from gpurun.experiment.experiment import Plugged


class Trackers:
    """Calls each tracker. One that raises costs a warning, and is not called again."""

    def __init__(self, choices: Iterable[Plugged], warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._active: list[tuple[str, Any]] = []
        for choice in choices:
            try:
                self._active.append((choice.name, choice.build()))
            except (Exception, SystemExit) as error:
                self._failed(choice.name, error)

    def call(self, method: str, *arguments: Any) -> None:
        for name, tracker in list(self._active):
            try:
                getattr(tracker, method)(*copy.deepcopy(arguments))
            except (Exception, SystemExit) as error:
                self._active = [pair for pair in self._active if pair[1] is not tracker]
                self._failed(name, error)

    def _failed(self, name: str, error: BaseException) -> None:
        self._warn(f"The tracker {name!r} failed, and the run goes on without it: {error}")
