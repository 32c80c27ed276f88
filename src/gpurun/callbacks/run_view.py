"""The gpurun.Run that callbacks get. What they log waits here for the recorder."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from gpurun.contract import messages
from gpurun.contract.callback import Run
from gpurun.contract.copies import Array
from gpurun.contract.errors import InputError, suggest
from gpurun.data.batch_source import BatchSource
from gpurun.data.kinds.split import Split
from gpurun.optim.learner import Learner
from gpurun.optim.progress import Progress
from gpurun.process.ranks import Ranks
from gpurun.store import media
from gpurun.store.records import Metrics


class RunView(Run):
    """Shows a callback the training. `Run` documents the public methods."""

    def __init__(
        self,
        learner: Learner,
        batch_source: BatchSource,
        splits: Mapping[str, Split],
        progress: Progress,
        metric_names: Collection[str],
        draw_folds: Callable[[int], Array],
    ) -> None:
        self.model = learner.model
        self.device = learner.device
        self.optimizers = {name: each.public for name, each in learner.optimizers.by_name.items()}
        self._batch_source = batch_source
        self._splits = {"train": batch_source.split, **splits}
        self._progress = progress
        self._metric_names = metric_names
        self._draw_folds = draw_folds
        self._has_given_test_rows = False
        self.chosen_by: dict[str, str] = {}
        """The numbers that steer or rank the run, each with the key that names it."""
        self.logged_scalars: Metrics = {}
        self.logged_media: list[tuple[str, str | Tensor]] = []

    @property
    def step(self) -> int:
        return self._progress.step

    @property
    def epoch(self) -> int:
        if not self.step:
            return 0
        return self._batch_source.epochs_after(self.step - 1) + 1

    @property
    def finished_epochs(self) -> int:
        return self._batch_source.epochs_after(self.step)

    @property
    def metrics(self) -> Metrics:
        latest = self._progress.metrics
        return {name: value for name, value in latest.items() if not name.startswith("test_")}

    def batches(self, split: str) -> Iterator[Any]:
        source = self._batch_source
        self._has_given_test_rows |= split == "test"
        batches = source.in_order(self._split(split), source.batching.size, Ranks())
        return (batch for _, batch in batches)

    def row_numbers(self, split: str) -> Tensor:
        found = self._split(split)
        if not found.has_row_numbers:
            raise InputError(f"the {split} rows come from a stream or in whole batches: no numbers")
        return found.rows.to(self.device, copy=True)

    def folds(self, count: int) -> Tensor:
        self.row_numbers("train")
        return torch.from_numpy(self._draw_folds(count)).to(self.device)

    def _split(self, name: str) -> Split:
        if name not in self._splits:
            raise InputError(f"the data has no {name!r} rows. {suggest(name, self._splits)}")
        return self._splits[name]

    def log(self, /, **scalars: SupportsFloat) -> None:
        taken = {"loss", *self._metric_names, *self._progress.epoch}
        for name, value in scalars.items():
            media.check_name(name)
            split, _, metric = name.partition("_")
            is_taken = split in (*self._splits, "validation", "test", "recent") and metric in taken
            if is_taken or name in ("step", "epoch"):
                raise InputError(f"{name} is one of the run's own metrics. Log under another name.")
            if name in self.chosen_by and self._has_given_test_rows:
                raise InputError(
                    f"{self.chosen_by[name]} chooses by {name}, and a callback has read the test "
                    'rows, which that would spoil. Compute it from run.batches("validation"), and '
                    "read the test rows only in on_finish, for numbers of other names."
                )
            self.logged_scalars[name] = _finite_number(name, value)

    def log_text(self, name: str, text: str) -> None:
        media.check_name(name)
        if not isinstance(text, str):
            raise InputError(f"run.log_text: {name} must be text, not a {type(text).__name__}")
        self.logged_media.append((name, text))

    def log_images(self, name: str, batch: Any) -> None:
        media.check_name(name)
        if isinstance(batch, list | tuple) and batch:
            batch = torch.stack([torch.as_tensor(image) for image in batch])
        images = torch.as_tensor(batch).detach().to("cpu", copy=True)
        if images.ndim != 4 or images.shape[1] not in (1, 3) or not images.numel():
            raise InputError(
                f"run.log_images: {name} has shape {tuple(images.shape)}, and must be (rows, 1 or "
                "3 channels, height, width). For one image, such as a grid, give image[None]."
            )
        self.logged_media.append((name, media.as_pixels(images)))

    def warn(self, text: str) -> None:
        messages.warn(str(text))

    def take_logged(self) -> tuple[Metrics, list[tuple[str, str | Tensor]]]:
        """Returns the scalars and the media that were logged since the last call."""
        scalars = self.logged_scalars
        logged_media = self.logged_media
        self.logged_scalars = {}
        self.logged_media = []
        return scalars, logged_media

    @property
    def stopped_by(self) -> str | None:
        return self._progress.stopped_by

    def stop(self, reason: str) -> None:
        if not self._progress.stopped_by:
            self._progress.stopped_by = str(reason) or "a callback"


def _finite_number(name: str, value: SupportsFloat) -> float | None:
    """Reads a logged value. NaN and infinity become None."""
    try:
        if isinstance(value, Tensor):
            number = float(value.detach())
        else:
            number = float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"run.log: {name} must be one number: {value!r:.60}") from None
    if math.isfinite(number):
        return number
    return None
