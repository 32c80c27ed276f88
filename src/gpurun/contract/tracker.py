from collections.abc import Mapping
from typing import Any


class Tracker:
    """Mirrors a run to another tool. One that raises is dropped with a warning."""

    def start(self, record: Mapping[str, Any]) -> None:
        """Called with run.json's content before the first step, and again on each resume."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Called for each line of metrics.jsonl."""

    def finish(self, result: Mapping[str, Any]) -> None:
        """Called with run.json's content when the run finishes, fails or is interrupted."""
