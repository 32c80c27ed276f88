"""Rows by index: from tensors, a batch in one call; from a Dataset, row by row."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from gpurun.contract.data import Data
from gpurun.data.batches import join_batch, split_batch
from gpurun.devices.active import ActiveDevice
from gpurun.runtime import randomness
from gpurun.store.tensors import sha256

CPU = torch.device("cpu")
_SAMPLED_ROWS = 16

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True, kw_only=True, eq=False)
class LoaderSettings:
    """What the user's DataLoader has set for a split."""

    batch_size: int | None = None
    """None where its batches come whole."""
    shuffle: bool = False
    drop_last: bool = False
    sampler: Iterable[Any] | None = None
    """One that does more than shuffle. It yields rows' numbers, or lists of them."""
    sampled: "DatasetSplit | None" = None
    """The rows that those lists name."""
    workers: int = 0
    is_opaque: bool = False
    """It is iterated as it is, with any workers of its own."""
    timeout: float = 0
    init_worker: Callable[[int], None] | None = None
    prefetch_factor: int | None = None
    start_method: Any = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Stream:
    """An IterableDataset. Its split's own rows are only its first, for the checks to look at."""

    dataset: Any
    length: int | None
    """None if it was not seen to end."""
    targets: Tensor | None
    """Of all the rows that were looked at."""
    surveyed: int
    """How many those were."""
    is_steady: bool
    """Each pass gives the same rows, if the global generators start the same."""
    was_read: bool = True
    """`dataset` is the very object that was looked at."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Split:
    rows: Tensor
    """Which of the source's rows, on the CPU. Holding rows out copies none."""
    loader: LoaderSettings | None = None
    has_whole_batches: bool = False
    """Each of `rows` stands for a batch, and `take` gives the first that it is asked for."""
    stream: Stream | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def length(self) -> int | None:
        """None for a stream that may have no end."""
        return self.stream.length if self.stream else len(self)

    @property
    def comes_whole(self) -> bool:
        """Its batches are not made of rows that gpurun knows, and may have any layout."""
        return self.has_whole_batches and not (self.loader and self.loader.sampled is not None)

    @property
    def finds_rows(self) -> bool:
        """Whether `take` finds a scored row again by its position."""
        return not (self.stream or self.has_whole_batches)

    @property
    def device(self) -> torch.device:
        """Where `take` wants its index."""
        return CPU

    def batch_size(self, usual: int) -> int:
        """How many of `rows` are scored at once. A DataLoader's own size goes first."""
        return 1 if self.has_whole_batches else (self.loader and self.loader.batch_size) or usual

    def workers(self, asked: int | None) -> int:
        """How many gpurun starts for it, where train.workers is `asked`."""
        return 0

    def subset(self, positions: Tensor) -> Self:
        return replace(self, rows=self.rows[positions], stream=None)

    def take(self, index: Tensor) -> Any:
        """The batch of these entries of `rows`. It is a copy, which a model may write to."""
        raise NotImplementedError

    def relabelled(self, labels: Tensor) -> Self:
        """With `labels[n]` for each label n."""
        raise NotImplementedError

    def as_dataset(self) -> Any:
        """For the user's Sampler."""
        raise NotImplementedError

    def chunks(self, size: int) -> Iterator[Any]:
        for index in self.rows.to(self.device).split(1 if self.has_whole_batches else size):
            yield self.take(index)

    @cached_property
    def targets(self) -> Tensor:
        """Every target's values, on the CPU; flat where the rows may differ in shape."""
        return torch.cat([split_batch(chunk)[1].flatten().cpu() for chunk in self.chunks(256)])


@dataclass(frozen=True, kw_only=True, eq=False)
class TensorSplit(Split):
    tensors: tuple[Tensor, ...]
    moved: dict[torch.device, tuple[Tensor, ...]] = field(default_factory=dict)
    """Shared by subsets, so that a device holds one copy."""

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    def take(self, index: Tensor) -> Any:
        return tuple([tensor.index_select(0, index) for tensor in self.tensors])

    def relabelled(self, labels: Tensor) -> Self:
        tensors = (*self.tensors[:-1], _relabel(self.tensors[-1], labels))
        return replace(self, tensors=tensors, moved={})

    def as_dataset(self) -> Any:
        return TensorDataset(*(tensor.cpu() for tensor in self.tensors))

    def to(self, device: ActiveDevice) -> Self:
        if device.torch_device not in self.moved:
            self.moved[device.torch_device] = tuple(map(device.send, self.tensors))
        return replace(self, tensors=self.moved[device.torch_device])

    @cached_property
    def targets(self) -> Tensor:
        return self.tensors[-1].cpu()[self.rows]


@dataclass(frozen=True, kw_only=True, eq=False)
class DatasetSplit(Split):
    """Read anew each epoch, which a Dataset's own random transforms need."""

    dataset: Any
    collate: Collate | None = None
    check: Callable[[Any], None] | None = None
    """Looks at each batch while it is still on the CPU."""
    labels: Tensor | None = None
    read_ahead: Callable[["DatasetSplit", Sequence[Tensor]], Iterator[Any]] | None = None
    """Reads the chunks of a whole pass, with the run's workers."""
    origin: "DatasetSplit | None" = None
    """What `dataset` was read from, where that holds the rows in memory."""

    def relabelled(self, labels: Tensor) -> Self:
        return replace(self, labels=labels)

    def workers(self, asked: int | None) -> int:
        own = self.loader or LoaderSettings()
        return 0 if own.is_opaque or self.origin else own.workers if asked is None else asked

    def chunks(self, size: int) -> Iterator[Any]:
        if not self.read_ahead:
            return super().chunks(size)
        return map(self.checked, self.read_ahead(self, self.rows.split(size)))

    def draws_as_it_reads(self) -> bool:
        """From the global generators."""
        with randomness.seeded(0):
            before = sha256(randomness.Generators().state())
            self.read(self.rows[:: max(1, len(self) // _SAMPLED_ROWS)].tolist())
            return sha256(randomness.Generators().state()) != before

    def as_dataset(self) -> Any:
        if self.origin:
            return self.origin.as_dataset()
        is_whole = torch.equal(self.rows, torch.arange(len(self.dataset)))
        return self.dataset if is_whole else Subset(self.dataset, self.rows.tolist())

    def take(self, index: Tensor) -> Any:
        return self.checked(self.read(index.tolist()))

    def read(self, indices: list[int]) -> Any:
        """The part of `take` that a worker can do."""
        indices = indices[:1] if self.has_whole_batches else indices
        many = not self.has_whole_batches and getattr(self.dataset, "__getitems__", None)
        rows = many(indices) if many else [self.dataset[i] for i in indices]
        return (self.collate or default_collate)(rows)

    def checked(self, batch: Any) -> Any:
        if self.labels is not None:
            inputs, target = split_batch(batch)
            batch = join_batch(batch, inputs, _relabel(target, self.labels))
        if self.check:
            self.check(batch)
        return batch

    @cached_property
    def targets(self) -> Tensor:
        if self.stream and (seen := self.stream.targets) is not None:
            return seen if self.labels is None else _relabel(seen, self.labels)
        listed = getattr(self.dataset, "targets", None)
        if listed is not None and not self.collate and len(listed) == len(self.dataset):
            # __getitem__ may transform them, so they count only if a sample agrees.
            sample = self.rows[:: max(1, len(self) // _SAMPLED_ROWS)]
            try:
                targets, seen = torch.as_tensor(listed), split_batch(self.take(sample))[1]
                targets = targets if self.labels is None else _relabel(targets, self.labels)
                if targets.shape[1:] == seen.shape[1:] and bool((targets[sample] == seen).all()):
                    return targets[self.rows].to(seen.dtype)
            except (TypeError, ValueError):
                pass
        return super().targets


@dataclass(frozen=True, kw_only=True, eq=False)
class CachedSplit(TensorSplit):
    origin: DatasetSplit

    def as_dataset(self) -> Any:
        return self.origin.as_dataset()


def _relabel(target: Tensor, labels: Tensor) -> Tensor:
    """What is no class's number, such as padding, stays."""
    index = target.long().clamp(0, len(labels) - 1)
    return torch.where(index == target, labels[index].to(target.dtype), target)


@dataclass(frozen=True, kw_only=True)
class LoadedData:
    """What a data set built, with its rows checked and fingerprinted."""

    data: Data
    splits: Mapping[str, Split]
    fingerprint: str
    steady_fingerprint: str | None
    """For a Dataset that reads differently each time: of the parts that stay the same."""
    depends_on_seed: bool
    follows_state: bool
    """It has looked at the `Context.state` of an earlier run."""
    warnings: Sequence[str] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)
    """What it keeps in the run."""

    def is_like(self, stored: Mapping[str, Any]) -> bool:
        """Whether it is a run's Dataset, as far as its random reading shows."""
        steady = self.steady_fingerprint
        return steady is not None and steady == stored.get("steady_fingerprint")

    @cached_property
    def row_digests(self) -> dict[str, NDArray[np.uint64]] | None:
        """Of each row's inputs. None for a Dataset, which would have to be read whole."""
        held = {n: s.tensors for n, s in self.splits.items() if type(s) is TensorSplit}
        if len(held) < len(self.splits):
            return None
        return {name: _digests(tensors[:-1] or tensors) for name, tensors in held.items()}


def _digests(tensors: tuple[Tensor, ...]) -> NDArray[np.uint64]:
    """A random sum of each row's words: hashlib, called row by row, takes ten times as long."""
    draws, total = np.random.PCG64(0), np.zeros(len(tensors[0]), np.uint64)
    for tensor in tensors:
        words = -(-tensor[0].nbytes // 8)
        keys, step = draws.random_raw(words) | np.uint64(1), max(1, 2**16 // max(1, words))
        padded = torch.zeros(min(step, len(tensor)), words * 8, dtype=torch.uint8)
        for start in range(0, len(tensor) if words else 0, step):
            rows = tensor[start : start + step].clone(memory_format=torch.contiguous_format)
            padded[: len(rows), : tensor[0].nbytes] = (
                rows.view(-1).view(torch.uint8).view(len(rows), -1)
            )
            values = padded[: len(rows)].numpy().view(np.uint64)
            # Or a float such as 1.0, whose low bits are zero, would reach only the sum's top bits.
            total[start : start + step] += (values ^ (values >> np.uint64(32))) @ keys
    return total
