"""Training batches from tensors, or from a Dataset whose rows have numbers."""

import math
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from torch import Tensor

from gpurun.contract.messages import note
from gpurun.data.batch_source import BatchSource
from gpurun.data.batches import Batch, count_rows
from gpurun.data.loader_workers import Request, fulfil
from gpurun.data.orders import Epoch, Order, SampledOrder
from gpurun.data.splits import DatasetSplit, TensorSplit
from gpurun.runtime import randomness

# Few enough to stay in the processor's cache.
_VALUES_AT_ONCE = 2**19
_SECONDS_BEFORE_ADVICE = 3


class _Waiting:
    """Times the waits for rows, against the steps between them."""

    def __init__(self) -> None:
        self._waited = self._passed = 0.0
        self._came: float | None = None
        self._is_told = False

    def share_once(self, asked: float, is_first: bool) -> float | None:
        """Once it is above a third. An epoch's first batch follows a scoring, so it is left out."""
        before, self._came = self._came, time.perf_counter()
        if before is None or is_first or self._is_told:
            return None
        self._waited += self._came - asked
        self._passed += self._came - before
        self._is_told = self._passed > _SECONDS_BEFORE_ADVICE and self._waited > self._passed / 3
        return self._waited / self._passed if self._is_told else None


def _slow_loading(share: float, workers: int, can_be_kept: bool) -> str:
    cache = ", or train.cache = true if its rows fit in memory and have nothing random"
    return (
        f"Reading the Dataset takes {share:.0%} of the training time. Try train.workers = "
        f"{max(2, 2 * workers)} if there are cores to spare{cache * can_be_kept}."
    )


class IndexedBatches(BatchSource):
    def __init__(self, order: Order | SampledOrder, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._reading: Any = None
        split, self._order = self.split, order
        self._sampled = split.loader.sampled if split.loader else None
        self.steps_per_epoch = order.steps_per_epoch
        self.is_regular = order.is_regular and not self.split.comes_whole
        self.is_constant = (
            order.is_constant and not self._augments and isinstance(split, TensorSplit)
        )
        self._number, self._epoch = -1, order.epoch(0)
        self._draws, self._rows = split.rows, 0
        self._window, self._prepared_rows = range(0), tuple[Tensor, ...]()
        self._batches_at_once = 1
        if isinstance(split, TensorSplit) and self.ranks.size == 1:
            first, *others = (tuple(tensor.shape[1:]) for tensor in split.tensors)
            shapes = (self.preprocessor.spec.resized(first), *others)
            values = self.batching.size * sum(map(math.prod, shapes))
            self._batches_at_once = max(1, _VALUES_AT_ONCE // max(1, values))
        self._waiting = _Waiting()
        self._due: tuple[int, int] | None = None
        self._usual_rows, self._last_rows = map(self._rows_in, (0, order.steps_per_epoch - 1))

    def epochs_after(self, steps: int) -> int:
        return self._order.epochs_after(steps)

    def rows(self, step: int) -> int:
        if not self.is_regular:
            return self._rows
        return self._usual_rows if (step + 1) % self._order.steps_per_epoch else self._last_rows

    def batches(self, step: int) -> list[Batch]:
        self.has_failed = True
        if (number := self._order.epochs_after(step)) != self._number:
            self._begin(number)
        within = step - self._order.first_step(number)
        numbers = self._numbers(within)
        if self.frozen_body and self.frozen_body.serves(self.split):
            shares = [self._share(self._epoch, batch, batch + 1) for batch in numbers]
            batches = [Batch(self._features(self.split, self._epoch.rows[p]), n) for p, n in shares]
        elif self._batches_at_once > 1 and len(self._epoch.starts) > 2:
            batches = [self._from_window(batch) for batch in numbers]
        else:
            batches = [self._batch(batch, batch + 1) for batch in numbers]
        if self.numbers_rows:
            shares = [self._share(self._epoch, batch, batch + 1) for batch in numbers]
            own = (self._epoch.rows[positions].clone() for positions, _ in shares)
            batches = [b._replace(numbers=rows) for b, rows in zip(batches, own, strict=True)]
        if not self.is_regular:
            self._rows = (
                sum(b.rows for b in batches) if self.split.comes_whole else self._rows_in(within)
            )
        self.has_failed = False
        return batches

    def close(self) -> None:
        super().close()
        self._stop_reading()

    def _numbers(self, within: int) -> range:
        """The batches of an epoch's step."""
        first, each = within * self.batching.accumulate, self.batching.accumulate
        return range(first, min(first + each, len(self._epoch.starts) - 1))

    def _rows_in(self, within: int) -> int:
        numbers, starts = self._numbers(within), self._epoch.starts
        return starts[numbers.stop] - starts[numbers.start]

    def _begin(self, number: int) -> None:
        if self._number < 0 or not self._order.is_constant:
            rows, starts = self._order.epoch(number)
            self._epoch = Epoch(rows.to(self.split.device), starts)
        if self._augments:
            self._draws = self._draw_augmentation(len(self._epoch.rows), "augmentation", number)
        self._number, self._window = number, range(0)

    def _from_window(self, batch: int) -> Batch:
        """Small batches are prepared many at once, since each operation has a fixed cost."""
        starts = self._epoch.starts
        if batch not in self._window:
            first = batch - batch % self._batches_at_once
            self._window = range(first, min(first + self._batches_at_once, len(starts) - 1))
            self._prepared_rows = self._batch(first, self._window.stop).data
        offset = starts[self._window.start]
        start, end = starts[batch] - offset, starts[batch + 1] - offset
        return Batch(tuple([tensor[start:end] for tensor in self._prepared_rows]), end - start)

    def _share(self, epoch: Epoch, first: int, end: int) -> tuple[slice, int]:
        """This rank's positions in these batches, and how many. With none, it gets a stand-in."""
        start, stop = epoch.starts[first], epoch.starts[end]
        own = range(start + self.ranks.rank, stop, self.ranks.size)
        return slice(own.start, stop, own.step) if own else slice(start, start + 1), len(own)

    def _batch(self, first: int, end: int) -> Batch:
        positions, rows = self._share(self._epoch, first, end)
        if isinstance(split := self.split, DatasetSplit):
            asked = time.perf_counter()
            data = split.checked(self._read(self._sampled or split, first))
            if (share := self._waiting.share_once(asked, is_first=not first)) and not split.origin:
                workers = split.workers(self._train.workers)
                note(_slow_loading(share, workers, split.finds_rows))
        else:
            data = split.take(self._epoch.rows[positions])
        if self.split.comes_whole:
            return self._prepared_alone(Batch(data, count_rows(data)), self._number, first)
        return Batch(self._prepared(data, self._draws[positions] if self._augments else None), rows)

    def _read(self, split: DatasetSplit, batch: int) -> Any:
        place, due, self._due = (self._number, batch), self._due, None
        if place != due:
            self._stop_reading()
            if not (workers := self._workers(self.split)):
                return fulfil(split, self._request(self._epoch, *place))
            self._reading = workers.fulfil(split, self._requests(*place))
        data = next(self._reading)
        is_last = batch == len(self._epoch.starts) - 2
        self._due = (self._number + 1, 0) if is_last else (self._number, batch + 1)
        return data

    def _stop_reading(self) -> None:
        if self._reading:
            self._reading.close()
        self._reading = self._due = None

    def _requests(self, first_epoch: int, first_batch: int) -> Iterator[Request]:
        """Without end, so that the workers also read ahead across epochs."""
        for number in count(first_epoch):
            epoch = self._order.epoch(number)
            for batch in range(first_batch if number == first_epoch else 0, len(epoch.starts) - 1):
                yield self._request(epoch, number, batch)

    def _request(self, epoch: Epoch, number: int, batch: int) -> Request:
        seed = randomness.derive(self._seed, f"rows of rank {self.ranks.rank} in {number}", batch)
        return Request(seed, epoch.rows[self._share(epoch, batch, batch + 1)[0]].tolist())
