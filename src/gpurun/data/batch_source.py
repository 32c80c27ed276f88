"""Brings batches to the device as the model takes them, for the steps and for evaluations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from gpurun.config.settings import Preprocess, Train
from gpurun.contract.errors import RunError
from gpurun.data import augmentation
from gpurun.data.batches import (
    Batch,
    Batching,
    beside_extras,
    count_rows,
    join_batch,
    sent,
    split_batch,
)
from gpurun.data.kinds.split import CPU, Split
from gpurun.data.loader_workers import Reader
from gpurun.data.preprocessing import Preprocessor, PreprocessSpec
from gpurun.devices.active import ActiveDevice
from gpurun.process.ranks import Ranks
from gpurun.process.signals import Stop
from gpurun.runtime import randomness
from gpurun.runtime.runtime import Runtime


def scaling_device(spec: PreprocessSpec, device: ActiveDevice) -> torch.device:
    """Returns where inputs are scaled: the host, if they need more digits than the device has."""
    if spec.wide and not device.has_float64:
        return CPU
    return device.torch_device


class Preparer:
    """Sends a batch that was read to the device, and augments and preprocesses it."""

    def __init__(
        self, preprocessor: Preprocessor, settings: Preprocess, seed: int, device: ActiveDevice
    ) -> None:
        self._scales_on = scaling_device(preprocessor.spec, device)
        self._is_sent_first = self._scales_on != CPU
        self._is_sent_last = self._scales_on != device.torch_device
        self._device = device
        self._settings = settings
        self._seed = seed
        self.preprocessor = preprocessor.to(self._scales_on)
        self.augments = settings.augments

    def __call__(self, data: Any, draws: Tensor | None = None) -> Any:
        """Prepares a batch. With `draws`, it is augmented."""
        if self._is_sent_first:
            data = sent(data, self._device)
        if draws is not None:
            inputs, target = split_batch(data)
            inputs = beside_extras(partial(self._augmented, draws=draws), inputs)
            data = join_batch(data, inputs, target)
        data = self.preprocessor.batch(data)
        if self._is_sent_last:
            data = sent(data, self._device)
        return data

    def _augmented(self, images: Tensor, draws: Tensor) -> Tensor:
        divisor = self.preprocessor.spec.divisor
        dtype = self.preprocessor.dtype
        return augmentation.augment(images, draws, self._settings, dtype, divisor)

    def draw(self, rows: int, purpose: str, index: int) -> Tensor | None:
        """Draws the augmentation of so many rows. None if there is no augmentation."""
        if not self.augments:
            return None
        generator = randomness.generator(self._seed, purpose, index)
        return augmentation.draw(rows, self._settings, generator).to(self._scales_on)

    def one_at_a_time(self, batch: Batch, epoch: int, number: int) -> Batch:
        """Prepares a training batch whose size was not known when the epoch began."""
        draws = self.draw(batch.rows, f"augmentation in {epoch}", number)
        return Batch(self(batch.data, draws), batch.rows)


class FeatureStore(Protocol):
    """Keeps what a model's frozen body makes of each row. See model/frozen_body.py."""

    def serves(self, split: Split) -> bool: ...

    def batch(self, split: Split, rows: Tensor, whole_pass: Callable[[], Iterable[Any]]) -> Any: ...

    def forget(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Any) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Feed:
    """What every kind of batch source is made with."""

    batching: Batching
    preparer: Preparer
    settings: Train
    seed: int
    runtime: Runtime
    frozen_body: FeatureStore | None = None
    """While it serves a split, that split's batches hold its features."""
    numbers_rows: bool = False
    """Each batch carries the numbers of its rows."""


class BatchSource(ABC):
    """Gives each step its training batches, and reads any split in order."""

    steps_per_epoch: int | None
    """Of the first epoch. None for a stream that may have no end."""
    is_regular = False
    """All epochs have the same batch sizes, and any step's batches can be had at any time."""
    is_constant = False
    """Every step gets the very same batch."""

    def __init__(self, split: Split, feed: Feed) -> None:
        self.split = split
        self.batching = feed.batching
        self.preprocessor = feed.preparer.preprocessor
        self.frozen_body = feed.frozen_body
        self.ranks = feed.runtime.ranks
        self.device = feed.runtime.device.torch_device
        self.has_failed = False
        """The latest step got no batches, so the run is as it was after the step before."""
        self.stop = Stop()
        """Once it has a signal's number, a worker is no longer waited for."""
        self._feed = feed
        self._prepare = feed.preparer
        self._reader = Reader(
            feed.settings,
            feed.seed,
            pins_memory=self.device.type == "cuda",
            is_stopping=lambda: bool(self.stop.signal_number),
        )
        feed.runtime.cleanup.callback(self.close)

    @abstractmethod
    def batches(self, step: int) -> list[Batch]:
        """Returns the batches of a step, counted from 0."""

    @abstractmethod
    def rows(self, step: int) -> int:
        """Counts the step's rows over all ranks. Unless regular, only once the step is read."""

    @abstractmethod
    def epochs_after(self, steps: int) -> int:
        """Counts the epochs that have ended when so many steps are taken."""

    def row_numbers(self, step: int) -> Tensor | None:
        """Returns the numbers that a step's rows have in the data, if they have any."""
        return None

    @property
    def checkpointed(self) -> dict[str, Any]:
        """What has a state for the checkpoint, by its name there."""
        if self.frozen_body:
            return {"frozen_body": self.frozen_body}
        return {}

    @property
    def conditions(self) -> dict[str, Any]:
        """What decides the batches besides the experiment, so that a resume can compare it."""
        return {"kept features": bool(self.frozen_body)}

    def close(self) -> None:
        """Ends the workers. Reading on starts them again."""
        self._reader.close()

    def sample(self, rows: int = 1) -> Any:
        """Returns the first training rows as a batch."""
        return self._prepare(self.split.first(rows))

    def usual_batches(self) -> list[Batch]:
        """Returns batches of a full step's shape, without moving a stream or a sampler."""
        if self.is_regular:
            return self.batches(0)
        data = self.sample(self.batching.size)
        return [Batch(data, count_rows(data))] * self.batching.accumulate

    def in_order(
        self, split: Split, size: int, ranks: Ranks, by_workers: bool = False
    ) -> Iterator[tuple[Tensor, Any]]:
        """Yields a rank's share of a split, as (positions in the split, batch)."""
        for positions, data in split.in_order(size, ranks, self._reader, by_workers):
            yield positions, self._prepare(data)

    def to_score(self, split: Split, size: int, by_workers: bool) -> Iterator[tuple[Tensor, Any]]:
        """Yields as `in_order` does, but with a frozen body's features where those are kept."""
        if not self._has_features(split):
            yield from self.in_order(split, size, self.ranks, by_workers)
            return
        for positions in torch.arange(len(split)).split(split.batch_size(size)):
            yield positions, self._features(split, split.rows[positions])

    def _has_features(self, split: Split) -> bool:
        return self.frozen_body is not None and self.frozen_body.serves(split)

    def _features(self, split: Split, rows: Tensor) -> Any:
        def whole_pass() -> Iterator[Any]:
            for _, data in self.in_order(split, self.batching.size, self.ranks, by_workers=True):
                if self.stop.signal_number and split is self.split:
                    raise RunError("stopped while the frozen body was running")
                yield data
            self.close()

        assert self.frozen_body
        return self.frozen_body.batch(split, rows, whole_pass)


class NoBatches(BatchSource):
    """Gives None for each batch of a job that has no data set. No epoch ever ends."""

    steps_per_epoch = None

    def batches(self, step: int) -> list[Batch]:
        return [Batch(None, rows=1)] * self.batching.accumulate

    def rows(self, step: int) -> int:
        return self.batching.accumulate * self.ranks.size

    def epochs_after(self, steps: int) -> int:
        return 0
