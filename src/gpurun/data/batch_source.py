"""Brings batches to the device as the model takes them: for the steps, and for a scoring."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from gpurun.config.experiment import Experiment
from gpurun.contract.errors import RunError
from gpurun.data import augmentation, streams
from gpurun.data.batches import Batch, count_rows, join_batch, mapped, split_batch
from gpurun.data.loader_workers import Request, Workers, fulfil, workers_for
from gpurun.data.orders import Batching
from gpurun.data.preprocessing import Preprocessor, PreprocessSpec
from gpurun.data.splits import CPU, DatasetSplit, Split
from gpurun.devices.active import ActiveDevice
from gpurun.model.frozen_body import FrozenBody
from gpurun.process.ranks import Ranks
from gpurun.process.signals import Stop
from gpurun.runtime import randomness
from gpurun.runtime.runtime import Runtime


def scaling_device(spec: PreprocessSpec, device: ActiveDevice) -> torch.device:
    """The host, where raw columns need more digits than the device has."""
    return CPU if spec.wide and not device.has_float64 else device.torch_device


class BatchSource(ABC):
    steps_per_epoch: int | None
    """Of the first epoch. None for a stream that may have no end."""
    is_regular = False
    """All epochs have the same batch sizes, and any step's batches can be had at any time."""
    is_constant = False
    """Every step gets the very same batch."""

    def __init__(
        self,
        split: Split,
        preprocessor: Preprocessor,
        batching: Batching,
        experiment: Experiment,
        runtime: Runtime,
    ) -> None:
        self.split, self.batching, self.ranks = split, batching, runtime.ranks
        self.device, self._send = runtime.device.torch_device, runtime.device.send
        self._scales_on = scaling_device(preprocessor.spec, runtime.device)
        self.preprocessor = preprocessor.to(self._scales_on)
        self._train, self._seed = experiment.train, experiment.seed
        self._preprocess, self._augments = experiment.preprocess, experiment.preprocess.augments
        self.frozen_body: FrozenBody | None = None
        """While it serves a split, that split's batches hold its features."""
        self.has_failed = False
        """The latest step got no batches, so the run is as it was after the step before."""
        self.numbers_rows = False
        self.stop = Stop()
        """Once it has a signal's number, a worker is no longer waited for."""
        self._scoring_workers: dict[Split, Generator[Any]] = {}
        self._first_states: dict[Split, Any] = {}
        runtime.cleanup.callback(self.close)

    @abstractmethod
    def batches(self, step: int) -> list[Batch]:
        """Those of a step, counted from 0."""

    @abstractmethod
    def rows(self, step: int) -> int:
        """How many rows the step has, over all ranks. Unless regular, only once it is read."""

    @abstractmethod
    def epochs_after(self, steps: int) -> int:
        """How many epochs have ended when so many steps are taken."""

    def close(self) -> None:
        """Ends the workers. Reading on starts them again."""
        while self._scoring_workers:
            self._scoring_workers.popitem()[1].close()

    def sample(self, rows: int = 1) -> Any:
        """The first training rows, as a batch."""
        return self._prepared(self.split.take(self.split.rows[:rows].to(self.split.device)))

    def usual_batches(self) -> list[Batch]:
        """Batches of a full step's shape. Asking for them does not move a stream or a sampler."""
        if self.is_regular:
            return self.batches(0)
        data = self.sample(self.batching.size)
        return [Batch(data, count_rows(data))] * self.batching.accumulate

    def to_score(self, split: Split, size: int, by_workers: bool) -> Iterator[tuple[Tensor, Any]]:
        """As `in_order`, but with a frozen body's features where those are kept."""
        if not (self.frozen_body and self.frozen_body.serves(split)):
            return self.in_order(split, size, self.ranks, by_workers)
        batches = torch.arange(len(split)).split(split.batch_size(size))
        return ((positions, self._features(split, split.rows[positions])) for positions in batches)

    def _features(self, split: Split, rows: Tensor) -> Any:
        def whole_pass() -> Iterator[Any]:
            for _, data in self.in_order(split, self.batching.size, self.ranks, by_workers=True):
                if self.stop.signal_number and split is self.split:
                    raise RunError("stopped while the frozen body was running")
                yield data
            self.close()

        assert self.frozen_body
        return self.frozen_body.batch(split, rows, whole_pass)

    def in_order(
        self, split: Split, size: int, ranks: Ranks, by_workers: bool = False
    ) -> Iterator[tuple[Tensor, Any]]:
        """A rank's share of a split, for scoring: (positions in the split, batch)."""
        size = split.batch_size(size)
        positions = torch.arange(len(split))[ranks.rank :: ranks.size]
        if not len(positions):
            return
        found: Iterator[Any]
        indices = split.rows[positions].to(split.device).split(size)
        if not isinstance(split, DatasetSplit):
            found = map(split.take, indices)
        elif split.stream:
            found = self._scored_stream(split, size, by_workers)
        else:
            found = self._scored_rows(split, indices, by_workers)
        if split.finds_rows:
            yield from zip(positions.split(size), map(self._prepared, found), strict=True)
            return
        seen = 0
        for data in found:
            yield torch.arange(seen, seen := seen + count_rows(data)), self._prepared(data)

    def _scored_rows(
        self, split: DatasetSplit, indices: tuple[Tensor, ...], by_workers: bool
    ) -> Iterator[Any]:
        seeds = (randomness.derive(self._seed, "scored rows", n) for n in range(len(indices)))
        requests = list(map(Request, seeds, map(Tensor.tolist, indices)))
        if not (by_workers and (workers := self._workers(split))):
            yield from map(split.checked, map(partial(fulfil, split), requests))
            return
        # They stay for the next scoring, unless this one is left halfway.
        reading: Any = self._scoring_workers.pop(split, None) or workers.fulfil(
            split, cycle(requests)
        )
        try:
            yield from map(split.checked, islice(reading, len(requests)))
        except BaseException:
            reading.close()
            raise
        self._scoring_workers[split] = reading

    def _scored_stream(self, split: DatasetSplit, size: int, by_workers: bool) -> Iterator[Any]:
        if split is self.split:
            # Iterating the training stream once more might move it.
            yield from split.chunks(size)
            return
        most, seed = self._train.evaluate_batches, randomness.derive(self._seed, "scored rows")
        batching = Batching(size, drop_last=bool(split.loader and split.loader.drop_last))
        # Only a DataLoader with workers shows that the stream shares its rows out.
        workers = self._workers(split) if by_workers and split.workers(None) else None
        reading = streams.Reading(split, batching, workers, must_end=not most)
        if streams.has_state(stream := reading.stream.dataset):
            if split not in self._first_states:
                self._first_states[split] = streams.own_state(stream)
            streams.restore(stream, self._first_states[split])
        batch = None
        with closing(reading.one_pass(randomness.OwnDraws(seed), seed)) as batches:
            for batch in islice(batches, most):
                yield batch.data
        if batch is None:
            raise streams.no_rows("validation or test")

    def _workers(self, split: Split) -> Workers | None:
        pins = self.device.type == "cuda"
        return workers_for(split, self._train, pins, lambda: bool(self.stop.signal_number))

    def _draw_augmentation(self, rows: int, purpose: str, index: int) -> Tensor:
        generator = randomness.generator(self._seed, purpose, index)
        return augmentation.draw(rows, self._preprocess, generator).to(self._scales_on)

    def _prepared(self, data: Any, draws: Tensor | None = None) -> Any:
        """`draws` augment it."""
        if self._scales_on != CPU:
            data = mapped(self._send, data)
        if draws is not None:
            images, target = split_batch(data)
            dtype, divisor = self.preprocessor.dtype, self.preprocessor.spec.divisor
            images = augmentation.augment(images, draws, self._preprocess, dtype, divisor)
            data = join_batch(data, images, target)
        data = self.preprocessor.batch(data)
        return data if self._scales_on == self.device else mapped(self._send, data)

    def _prepared_alone(self, batch: Batch, epoch: int, number: int) -> Batch:
        """For a batch whose size is not known beforehand."""
        draws = None
        if self._augments:
            draws = self._draw_augmentation(batch.rows, f"augmentation in {epoch}", number)
        return Batch(self._prepared(batch.data, draws), batch.rows)
