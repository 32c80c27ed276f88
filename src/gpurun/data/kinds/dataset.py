"""A Dataset with numbered rows. It is read anew each epoch, as its random transforms need."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import Subset, default_collate

from gpurun.config.settings import Train
from gpurun.contract.errors import InputError
from gpurun.contract.messages import note, warn
from gpurun.data.batches import identifying_tensors, join_batch, split_batch
from gpurun.data.kinds.split import LabelCheck, Relabel, Split
from gpurun.data.loader_workers import Reader, Request, Workers, fulfil, workers_for
from gpurun.runtime import randomness
from gpurun.store.tensors import sha256

_SAMPLED_ROWS = 16
_FINGERPRINTED_ROWS = 64

Collate = Callable[[list[Any]], Any]


def _collate(rows: list[Any]) -> Any:
    """Collates as torch does, and dataclasses field by field."""
    if not (rows and is_dataclass(rows[0])):
        return default_collate(rows)
    batch: Any = copy.copy(rows[0])
    for field in fields(batch):
        object.__setattr__(batch, field.name, _collate([getattr(row, field.name) for row in rows]))
    return batch


@dataclass(frozen=True, kw_only=True, eq=False)
class DatasetSplit(Split):
    """Rows that are read one by one, or through `__getitems__`, and then collated."""

    dataset: Any
    collate: Collate | None = None
    relabel: Relabel | None = None
    label_check: LabelCheck | None = None
    settings: Train | None = None
    """The run's [train]. With it, `chunks` is seeded and uses the run's workers."""

    def read(self, indices: list[int]) -> Any:
        """Reads and collates rows. This is the part of `take` that a worker can do."""
        read_many = getattr(self.dataset, "__getitems__", None)
        if read_many:
            rows = read_many(indices)
        else:
            rows = [self.dataset[index] for index in indices]
        return (self.collate or _collate)(rows)

    def checked(self, batch: Any) -> Any:
        """Relabels and checks a batch that was read, while it is still on the CPU."""
        if self.relabel:
            inputs, target = split_batch(batch)
            batch = join_batch(batch, inputs, self.relabel(target))
        if self.label_check:
            self.label_check(split_batch(batch)[1])
        return batch

    def take(self, index: Tensor) -> Any:
        return self.checked(self.read(index.tolist()))

    @property
    def sampled(self) -> "DatasetSplit":
        """The rows that a sampler's numbers refer to."""
        return self

    def read_by(self, workers: Workers, requests: Iterator[Request]) -> Any:
        """Returns a generator of unchecked batches. Closing it ends the workers."""
        # The training process checks the batches, with a function that may not pickle.
        bare = replace(self, label_check=None, loader=None, settings=None)
        return workers.fulfil(self.dataset, bare.read, requests)

    def chunks(self, size: int) -> Iterator[Any]:
        """Yields the same batches under any seed and with any number of workers."""
        if not self.settings:
            return super().chunks(size)
        indices = self.rows.split(size)
        requests = _requests(indices, seed=0, purpose="one pass")
        workers = workers_for(self.workers(self.settings.workers), self.loader, self.settings)
        if not workers or len(indices) == 1:
            return (self.checked(fulfil(self.read, request)) for request in requests)
        # The timeout is meant for one batch of training.
        batches_in_a_chunk = max(1, len(indices[0]) / self.training_batch_size(self.settings))
        patient = replace(workers, timeout_seconds=workers.timeout_seconds * batches_in_a_chunk)
        return map(self.checked, self.read_by(patient, iter(requests)))

    def training_batch_size(self, settings: Train) -> int:
        if isinstance(settings.batch_size, int):
            return self.batch_size(settings.batch_size)
        return self.batch_size(len(self))

    def _take_each(
        self, indices: Sequence[Tensor], reader: Reader, by_workers: bool
    ) -> Iterator[Any]:
        requests = _requests(indices, reader.seed, purpose="scored rows")
        workers = reader.workers(self.workers(reader.requested_workers), self.loader)
        if not (by_workers and workers):
            for request in requests:
                yield self.checked(fulfil(self.read, request))
            return
        # The workers stay for the next evaluation, unless this one is left halfway.
        batches = reader.open_readings.pop(self, None) or self.read_by(workers, cycle(requests))
        try:
            yield from map(self.checked, islice(batches, len(requests)))
        except BaseException:
            batches.close()
            raise
        reader.open_readings[self] = batches

    def as_dataset(self) -> Any:
        if torch.equal(self.rows, torch.arange(len(self.dataset))):
            return self.dataset
        return Subset(self.dataset, self.rows.tolist())

    def workers(self, requested: int | None) -> int:
        if not self.loader:
            return requested or 0
        if self.loader.has_own_iter:
            return 0
        return self.loader.workers if requested is None else requested

    def spread_rows(self, count: int) -> Tensor:
        """Returns about so many entries of `rows`, evenly spaced."""
        return self.rows[:: max(1, len(self) // count)]

    def draws_as_it_reads(self) -> bool:
        generators = randomness.Generators()
        with randomness.seeded(0):
            before = sha256(generators.state())
            self.read(self.spread_rows(_SAMPLED_ROWS).tolist())
            return sha256(generators.state()) != before

    @cached_property
    def targets(self) -> Tensor:
        listed = self._listed_targets()
        return super().targets if listed is None else listed

    def _listed_targets(self) -> Tensor | None:
        """Returns the Dataset's `targets`, if a sample shows that `__getitem__` gives the same."""
        listed = getattr(self.dataset, "targets", None)
        if listed is None or self.collate or len(listed) != len(self.dataset):
            return None
        sample = self.spread_rows(_SAMPLED_ROWS)
        with suppress(TypeError, ValueError, InputError):
            targets = torch.as_tensor(listed)
            seen = split_batch(self.take(sample))[1]
            if self.relabel:
                targets = self.relabel(targets)
            if targets.shape[1:] == seen.shape[1:] and (targets[sample] == seen).all():
                return targets[self.rows].to(seen.dtype)
        return None

    @property
    def has_targets_at_hand(self) -> bool:
        return hasattr(self.dataset, "targets")

    def relabelled(self, relabel: Relabel) -> Self:
        return replace(self, relabel=relabel)

    def with_label_check(self, check: LabelCheck) -> Self:
        return replace(self, label_check=check)

    def fingerprinted_tensors(self) -> list[Tensor]:
        """Returns the length and a sample, since reading every row may be slow."""
        sample = self._fingerprinted_batches(self.spread_rows(_FINGERPRINTED_ROWS))
        tensors = [tensor for batch in sample for tensor in identifying_tensors(batch)]
        return [torch.tensor(len(self)), *tensors]

    @property
    def has_read_unfingerprinted_targets(self) -> bool:
        return self.has_row_numbers and ("targets" in vars(self) or self.has_targets_at_hand)

    @property
    def rows_compared_at_once(self) -> int:
        # A `collate` may pad a row to the others, and rows of many shapes may come one at a time.
        if self.collate or not self.settings:
            return 1
        return min(self.training_batch_size(self.settings), super().rows_compared_at_once)

    def _fingerprinted_batches(self, sample: Tensor) -> list[Any]:
        return [self.take(sample)]

    def comment_on_workers(self, requested: int | None, has_own_generator: bool) -> None:
        if self.workers(requested) and has_own_generator:
            warn(
                "The Dataset reads differently each time, as from a generator of its own. Each "
                "worker has a copy of that, so they repeat its draws, and their number changes "
                "the result. Draw from torch's, NumPy's or Python's global generator."
            )

    def advise_on_slow_reading(self, share: float, requested: int | None) -> None:
        """Says what would help, when reading takes this share of the training time."""
        advice = (
            f"train.workers = {max(2, 2 * self.workers(requested))} if there are cores to spare"
        )
        if self.has_row_numbers:
            advice += ", or train.cache = true if its rows fit in memory and have nothing random"
        note(f"Reading the Dataset takes {share:.0%} of the training time. Try {advice}.")


@dataclass(frozen=True, kw_only=True, eq=False)
class ListedSplit(DatasetSplit):
    """A Dataset's rows that do not stack into tensors, which train.cache keeps one by one."""

    origin: DatasetSplit

    def as_dataset(self) -> Any:
        return self.origin.as_dataset()

    def workers(self, requested: int | None) -> int:
        return 0

    def draws_as_it_reads(self) -> bool:
        return self.origin.draws_as_it_reads()

    @property
    def has_targets_at_hand(self) -> bool:
        return True

    def advise_on_slow_reading(self, share: float, requested: int | None) -> None:
        """Says nothing, since the rows are in memory already."""


def _requests(indices: Sequence[Tensor], seed: int, purpose: str) -> list[Request]:
    return [
        Request(randomness.derive(seed, purpose, number), index.tolist())
        for number, index in enumerate(indices)
    ]
