"""The interface of a tracker, which mirrors a run to another tool."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


class Tracker:
    """Mirrors a run to another tool. One that raises is dropped with a warning.

    It is built and called in a process of its own, and the run may be ahead of its calls.
    """

    def start(self, record: Mapping[str, Any]) -> None:
        """Called with run.json's content before the first step, and again on each resume."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Called for each line of metrics.jsonl."""

    def log_text(self, step: int, name: str, text: str) -> None:
        """Called for each text that a callback logs."""

    def log_images(self, step: int, name: str, images: Tensor) -> None:
        """Called for each batch that a callback logs, as uint8 (rows, channels, height, width)."""

    def finish(self, result: Mapping[str, Any]) -> None:
        """Called with run.json's content when the run finishes, fails or is interrupted."""
