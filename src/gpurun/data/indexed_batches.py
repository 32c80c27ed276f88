"""Training batches from data whose items have numbers: tensors, a Dataset, or whole batches."""

import math
import time
from abc import abstractmethod
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from torch import Tensor

from gpurun.data.batch_source import BatchSource, Feed
from gpurun.data.batches import Batch, count_rows
from gpurun.data.kinds.dataset import DatasetSplit
from gpurun.data.kinds.split import Split
from gpurun.data.kinds.tensors import TensorSplit
from gpurun.data.loader_workers import Request, fulfil
from gpurun.data.orders import Epoch, Order, SampledOrder
from gpurun.runtime import randomness

# Few enough to stay in the processor's cache.
_VALUES_AT_ONCE_ON_CPU = 2**19
_VALUES_AT_ONCE_ON_GPU = 2**22
_SECONDS_BEFORE_ADVICE = 3


class _Share(NamedTuple):
    """A rank's part of some batches."""

    positions: slice
    """In the epoch. A rank that has no row gets one as a stand-in."""
    rows: int


class IndexedBatches(BatchSource):
    """Follows an order through the epochs. A subclass says how one batch is read."""

    def __init__(self, split: Split, order: Order | SampledOrder, feed: Feed) -> None:
        super().__init__(split, feed)
        self.steps_per_epoch = order.steps_per_epoch
        self.is_regular = order.is_regular
        self._order = order
        self._epoch_number = -1
        self._epoch = order.epoch(0)
        self._draws: Tensor | None = None
        self._rows_of_a_full_step = self._count_rows(0)
        self._rows_of_the_last_step = self._count_rows(order.steps_per_epoch - 1)
        self._rows_just_read = 0

    @abstractmethod
    def _batch(self, number: int) -> Batch:
        """Reads and prepares a batch of the current epoch."""

    def epochs_after(self, steps: int) -> int:
        return self._order.epochs_after(steps)

    def rows(self, step: int) -> int:
        if not self.is_regular:
            return self._rows_just_read
        if (step + 1) % self._order.steps_per_epoch:
            return self._rows_of_a_full_step
        return self._rows_of_the_last_step

    def row_numbers(self, step: int) -> Tensor | None:
        if not self.split.has_row_numbers:
            return None
        epoch_number = self._order.epochs_after(step)
        rows, starts = self._order.epoch(epoch_number)
        first = (step - self._order.first_step(epoch_number)) * self.batching.accumulate
        last = min(first + self.batching.accumulate, len(starts) - 1)
        return rows[starts[first] : starts[last]]

    def batches(self, step: int) -> list[Batch]:
        self.has_failed = True
        epoch_number = self._order.epochs_after(step)
        if epoch_number != self._epoch_number:
            self._begin_epoch(epoch_number)
        step_in_epoch = step - self._order.first_step(epoch_number)
        numbers = self._batch_numbers(step_in_epoch)
        if self._has_features(self.split):
            batches = [self._batch_of_features(number) for number in numbers]
        else:
            batches = [self._batch(number) for number in numbers]
        if self._feed.numbers_rows:
            batches = list(map(self._with_row_numbers, batches, numbers))
        if not self.is_regular:
            self._rows_just_read = self._count_rows_read(step_in_epoch, batches)
        self.has_failed = False
        return batches

    def _begin_epoch(self, number: int) -> None:
        if self._epoch_number < 0 or not self._order.is_constant:
            rows, starts = self._order.epoch(number)
            self._epoch = Epoch(rows.to(self.split.device), starts)
        self._draws = self._prepare.draw(len(self._epoch.rows), "augmentation", number)
        self._epoch_number = number

    def _batch_numbers(self, step_in_epoch: int) -> range:
        first = step_in_epoch * self.batching.accumulate
        return range(first, min(first + self.batching.accumulate, self._epoch.batches))

    def _count_rows(self, step_in_epoch: int) -> int:
        numbers = self._batch_numbers(step_in_epoch)
        return self._epoch.starts[numbers.stop] - self._epoch.starts[numbers.start]

    def _count_rows_read(self, step_in_epoch: int, batches: list[Batch]) -> int:
        return self._count_rows(step_in_epoch)

    def _share(self, epoch: Epoch, first: int, batches: int = 1) -> _Share:
        start = epoch.starts[first]
        stop = epoch.starts[first + batches]
        own = range(start + self.ranks.rank, stop, self.ranks.size)
        if not own:
            return _Share(slice(start, start + 1), rows=0)
        return _Share(slice(own.start, stop, own.step), rows=len(own))

    def _prepared(self, data: Any, share: _Share) -> Batch:
        if self._draws is None:
            return Batch(self._prepare(data), share.rows)
        return Batch(self._prepare(data, self._draws[share.positions]), share.rows)

    def _batch_of_features(self, number: int) -> Batch:
        share = self._share(self._epoch, number)
        return Batch(self._features(self.split, self._epoch.rows[share.positions]), share.rows)

    def _with_row_numbers(self, batch: Batch, number: int) -> Batch:
        share = self._share(self._epoch, number)
        return batch._replace(numbers=self._epoch.rows[share.positions].clone())


class TensorBatches(IndexedBatches):
    """Prepares a window of small batches at once, since each operation has a fixed cost."""

    def __init__(self, split: TensorSplit, order: Order | SampledOrder, feed: Feed) -> None:
        super().__init__(split, order, feed)
        self.is_constant = order.is_constant and not feed.preparer.augments
        self._window = range(0)
        self._window_tensors: tuple[Tensor, ...] = ()
        self._window_size = 1
        if self.ranks.size == 1:
            first, *others = (tuple(tensor.shape[1:]) for tensor in split.tensors)
            shapes = (self.preprocessor.spec.resized(first), *others)
            values_in_a_batch = self.batching.size * sum(map(math.prod, shapes))
            values_at_once = _VALUES_AT_ONCE_ON_GPU
            if split.device.type == "cpu":
                values_at_once = _VALUES_AT_ONCE_ON_CPU
            self._window_size = max(1, values_at_once // max(1, values_in_a_batch))

    def _begin_epoch(self, number: int) -> None:
        super()._begin_epoch(number)
        self._window = range(0)

    def _batch(self, number: int) -> Batch:
        starts = self._epoch.starts
        if self._window_size == 1 or len(starts) == 2:
            return self._joined(number, batches=1)
        if number not in self._window:
            first = number - number % self._window_size
            self._window = range(first, min(first + self._window_size, self._epoch.batches))
            self._window_tensors = self._joined(first, len(self._window)).data
        offset = starts[self._window.start]
        start = starts[number] - offset
        end = starts[number + 1] - offset
        return Batch(tuple([tensor[start:end] for tensor in self._window_tensors]), end - start)

    def _joined(self, first: int, batches: int) -> Batch:
        share = self._share(self._epoch, first, batches)
        return self._prepared(self.split.take(self._epoch.rows[share.positions]), share)


class DatasetBatches(IndexedBatches):
    """Reads each batch under a seed of its own, here or in workers that read ahead."""

    split: DatasetSplit

    def __init__(self, split: DatasetSplit, order: Order | SampledOrder, feed: Feed) -> None:
        self._from_workers: Any = None
        self._next_from_workers: tuple[int, int] | None = None
        """The epoch and the number of the batch that the workers will give next."""
        self._waiting = _Waiting()
        super().__init__(split, order, feed)

    def close(self) -> None:
        super().close()
        self._stop_workers()

    def _batch(self, number: int) -> Batch:
        return self._prepared(self._timed_read(number), self._share(self._epoch, number))

    def _timed_read(self, number: int) -> Any:
        asked_at = time.perf_counter()
        data = self.split.checked(self._read(number))
        share_of_time = self._waiting.share_once(asked_at, is_first=number == 0)
        if share_of_time:
            self.split.advise_on_slow_reading(share_of_time, self._reader.requested_workers)
        return data

    def _read(self, number: int) -> Any:
        epoch_number = self._epoch_number
        if (epoch_number, number) != self._next_from_workers:
            self._stop_workers()
            wanted = self.split.workers(self._reader.requested_workers)
            workers = self._reader.workers(wanted, self.split.loader)
            rows = self.split.sampled
            if not workers:
                return fulfil(rows.read, self._request(self._epoch, epoch_number, number))
            self._from_workers = rows.read_by(workers, self._requests(epoch_number, number))
        # If this fails, the workers start afresh.
        self._next_from_workers = None
        data = next(self._from_workers)
        if number + 1 == self._epoch.batches:
            self._next_from_workers = (epoch_number + 1, 0)
        else:
            self._next_from_workers = (epoch_number, number + 1)
        return data

    def _stop_workers(self) -> None:
        if self._from_workers:
            self._from_workers.close()
        self._from_workers = None
        self._next_from_workers = None

    def _requests(self, first_epoch: int, first_batch: int) -> Iterator[Request]:
        """Yields requests without end, so that the workers also read ahead across epochs."""
        for epoch_number in count(first_epoch):
            epoch = self._order.epoch(epoch_number)
            for number in range(first_batch, epoch.batches):
                yield self._request(epoch, epoch_number, number)
            first_batch = 0

    def _request(self, epoch: Epoch, epoch_number: int, number: int) -> Request:
        purpose = f"rows of rank {self.ranks.rank} in {epoch_number}"
        seed = randomness.derive(self._feed.seed, purpose, number)
        return Request(seed, epoch.rows[self._share(epoch, number).positions].tolist())


class WholeBatches(DatasetBatches):
    """Reads items that are batches, whose sizes show only once they are read."""

    def __init__(self, split: DatasetSplit, order: Order | SampledOrder, feed: Feed) -> None:
        super().__init__(split, order, feed)
        self.is_regular = False

    def _batch(self, number: int) -> Batch:
        data = self._timed_read(number)
        batch = Batch(data, count_rows(data))
        return self._prepare.one_at_a_time(batch, self._epoch_number, number)

    def _count_rows_read(self, step_in_epoch: int, batches: list[Batch]) -> int:
        return sum(batch.rows for batch in batches)


class _Waiting:
    """Times the waits for rows, against the steps between them."""

    def __init__(self) -> None:
        self._waited = 0.0
        self._passed = 0.0
        self._latest_arrival: float | None = None
        self._is_told = False

    def share_once(self, asked_at: float, is_first: bool) -> float | None:
        """Returns the waits' share of the time, the first time that it is above a third.

        An epoch's first batch follows an evaluation, so it is left out.
        """
        previous_arrival = self._latest_arrival
        now = time.perf_counter()
        self._latest_arrival = now
        if previous_arrival is None or is_first or self._is_told:
            return None
        self._waited += now - asked_at
        self._passed += now - previous_arrival
        if self._passed <= _SECONDS_BEFORE_ADVICE or self._waited <= self._passed / 3:
            return None
        self._is_told = True
        return self._waited / self._passed
