"""The interface of an engine."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor


class Engine(Protocol):
    """A way to compute a step. It owns no state that a checkpoint would need."""

    name: str

    def step(self, step: int) -> Mapping[str, Tensor | float]:
        """Updates the learner with this step's batches. Returns the loss, and waits for no GPU."""

    def notice_changes(self) -> None:
        """Becomes eager now, if a change since the last step would make the next one eager."""
        return
