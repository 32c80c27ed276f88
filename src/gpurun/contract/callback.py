"""The interface of a callback, and the view of the run that it gets."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, SupportsFloat

if TYPE_CHECKING:
    import torch


class Run(ABC):
    """The run in progress, as a callback sees it."""

    model: torch.nn.Module
    device: torch.device
    optimizers: Mapping[str, Any]
    """By name: [optimizer] is "default". Each has torch's `param_groups` and `state`."""

    @property
    @abstractmethod
    def step(self) -> int:
        """How many steps have been taken."""

    @property
    @abstractmethod
    def epoch(self) -> int:
        """The epoch of the latest step, from 1; 0 before the first step."""

    @property
    @abstractmethod
    def finished_epochs(self) -> int:
        """How many epochs have had their last step."""

    @property
    @abstractmethod
    def metrics(self) -> Mapping[str, float | None]:
        """The metrics of the latest evaluation, without the test split's."""

    @abstractmethod
    def batches(self, split: str) -> Iterator[Any]:
        """The rows of "train", "validation" or "test" in order, prepared and on the device."""

    @abstractmethod
    def row_numbers(self, split: str) -> torch.Tensor:
        """The numbers of the rows that `batches` gives, as an objective's `rows` has them."""

    def folds(self, count: int) -> torch.Tensor:
        """The part that each training row falls in, of so many, in the order of `row_numbers`.

        Rows that belong together share a part, and times give successive stretches.
        """
        raise NotImplementedError

    @abstractmethod
    def log(self, /, **scalars: SupportsFloat) -> None:
        """Add numbers to this step's line of the history."""

    @abstractmethod
    def log_text(self, name: str, text: str) -> None:
        """Store a text in the run."""

    @abstractmethod
    def log_images(self, name: str, batch: Any) -> None:
        """Store (rows, channels, height, width) images in the run."""

    @abstractmethod
    def warn(self, text: str) -> None:
        """Show a warning, and keep it in the run's notes."""

    @abstractmethod
    def stop(self, reason: str) -> None:
        """Take no further step. The run is scored, and ends as finished."""


class Callback:
    """Code that runs beside training. Every method is optional."""

    reads_only: bool = False
    """True promises to change nothing in the model or the optimizer, so any engine may run."""

    def on_start(self, run: Run) -> None:
        """Called before the first step, and after `load_state_dict` on each resume."""

    def on_step(self, run: Run) -> None:
        """Called after each step."""

    def on_scored(self, run: Run) -> None:
        """Called after each evaluation, while the model still has the weights that were scored."""

    def on_evaluation(self, run: Run) -> None:
        """Called after each evaluation of the splits, with the live weights."""

    def scoring(self, run: Run) -> AbstractContextManager[object]:
        """Entered round each evaluation, the copy of the best weights and the final save."""
        return nullcontext()

    def on_finish(self, run: Run) -> None:
        """Called once the final weights are saved."""

    def state_dict(self) -> Mapping[str, Any]:
        """What the checkpoint must keep: tensors and JSON values, nested in any way."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""
