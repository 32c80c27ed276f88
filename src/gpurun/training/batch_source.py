"""Which rows each step gets. A step's batches depend on the seed and its number alone."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gpurun.devices.active import ActiveDevice
from gpurun.experiment.experiment import Experiment
from gpurun.process.ranks import Ranks
from gpurun.training import randomness
from gpurun.training.batches import Batch, join_batch, mapped, split_batch
from gpurun.training.preprocessing import Preprocessor, PreprocessSpec, augment, draw_augmentation
from gpurun.training.runtime import Runtime
from gpurun.training.splits import CPU, Split, TensorSplit

# Few enough to stay in the processor's cache.
_VALUES_AT_ONCE = 2**19


def scaling_device(spec: PreprocessSpec, device: ActiveDevice) -> torch.device:
    """The host, where raw columns need more digits than the device has."""
    return CPU if spec.wide and not device.has_float64 else device.torch_device


class BatchSource:
    def __init__(
        self,
        split: Split,
        preprocessor: Preprocessor,
        experiment: Experiment,
        runtime: Runtime,
        smallest_batch: int = 1,
    ) -> None:
        """A last batch below `smallest_batch` joins the one before: BatchNorm needs two rows."""
        train, augmentation, ranks = experiment.train, experiment.preprocess, runtime.ranks
        self.split, self.ranks, self._send = split, ranks, runtime.device.send
        self.device = runtime.device.torch_device
        self._scales_on = scaling_device(preprocessor.spec, runtime.device)
        self.preprocessor = preprocessor.to(self._scales_on)
        self._train, self._augmentation, self._seed = train, augmentation, experiment.seed
        whole, rest = divmod(len(split), train.batch_size)
        self._batches = max(1, whole + (rest >= smallest_batch))
        self.steps_per_epoch = -(-self._batches // train.accumulate)
        self._augments = augmentation.flip or augmentation.crop > 0
        self._generators, self.has_failed = runtime.generators, False
        self._epoch = -1
        self._order = self._draws = split.rows
        self._window, self._prepared = range(0), tuple[Tensor, ...]()
        self._batches_at_once = 1
        if isinstance(split, TensorSplit) and ranks.size == 1:
            values = train.batch_size * sum(tensor[0].numel() for tensor in split.tensors)
            self._batches_at_once = max(1, _VALUES_AT_ONCE // max(1, values))

    @property
    def is_constant(self) -> bool:
        """Every step gets the very same batch."""
        return self._batches == 1 and not self._augments and isinstance(self.split, TensorSplit)

    def rows(self, step: int) -> int:
        """How many rows the step has, over all ranks."""
        first = step % self.steps_per_epoch * self._train.accumulate
        return self._start(first + self._train.accumulate) - self._start(first)

    def batches(self, step: int) -> list[Batch]:
        if isinstance(self.split, TensorSplit):
            return self._batches_of(step)
        # A row that cannot be read must leave the run as it was after the step before.
        self.has_failed = True
        with self._generators.rewound_on_error():
            batches = self._batches_of(step)
        self.has_failed = False
        return batches

    def _batches_of(self, step: int) -> list[Batch]:
        epoch, within = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._begin(epoch)
        first = within * self._train.accumulate
        last = min(first + self._train.accumulate, self._batches)
        if self._batches_at_once > 1 and self._batches > 1:
            return [self._from_window(batch) for batch in range(first, last)]
        return [self._batch(self._start(b), self._start(b + 1)) for b in range(first, last)]

    def _from_window(self, batch: int) -> Batch:
        """Small batches are prepared many at once, since each operation has a fixed cost."""
        if batch not in self._window:
            first = batch - batch % self._batches_at_once
            self._window = range(first, first + self._batches_at_once)
            self._prepared = self._batch(self._start(first), self._start(self._window.stop)).data
        offset = self._start(self._window.start)
        start, end = self._start(batch) - offset, self._start(batch + 1) - offset
        return Batch(tuple([tensor[start:end] for tensor in self._prepared]), end - start)

    def _start(self, batch: int) -> int:
        return batch * self._train.batch_size if batch < self._batches else self.split.rows.shape[0]

    def _begin(self, epoch: int) -> None:
        split, count = self.split, len(self.split)
        # Within a single batch, the order would change nothing but rounding.
        if self._train.shuffle and self._batches > 1:
            order = torch.randperm(
                count, generator=randomness.generator(self._seed, "order", epoch)
            )
            self._order = split.rows[order].to(split.device)
        elif self._epoch < 0:
            self._order = split.rows.to(split.device)
        if self._augments:
            generator = randomness.generator(self._seed, "augmentation", epoch)
            flip, crop = self._augmentation.flip, self._augmentation.crop
            self._draws = draw_augmentation(count, flip, crop, generator).to(self._scales_on)
        self._epoch, self._window = epoch, range(0)

    def _batch(self, start: int, end: int) -> Batch:
        positions = slice(start + self.ranks.rank, end, self.ranks.size)
        rows = len(range(positions.start, end, positions.step))
        if not rows:
            positions = slice(start, start + 1)
        data = self._fetch(self.split, self._order[positions])
        if self._augments:
            images, target = split_batch(data)
            images = augment(images, self._draws[positions], self._augmentation.crop)
            data = join_batch(data, images, target)
        return Batch(self._scaled(data), rows)

    def _fetch(self, split: Split, index: Tensor) -> Any:
        data = split.take(index)
        return data if split.device == self._scales_on else mapped(self._send, data)

    def _scaled(self, data: Any) -> Any:
        data = self.preprocessor.batch(data)
        return data if self._scales_on == self.device else mapped(self._send, data)

    def sample(self) -> Any:
        """One training row, as a batch."""
        return self._scaled(self._fetch(self.split, self.split.rows[:1].to(self.split.device)))

    def in_order(self, split: Split, size: int, ranks: Ranks) -> Iterator[tuple[Tensor, Any]]:
        """A rank's share of a split, for scoring: (positions in the split, batch)."""
        positions = torch.arange(len(split))[ranks.rank :: ranks.size]
        if len(positions):
            index = split.rows[positions].to(split.device)
            for where, rows in zip(positions.split(size), index.split(size), strict=True):
                yield where, self._scaled(self._fetch(split, rows))
