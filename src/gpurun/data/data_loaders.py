"""Takes the user's DataLoader apart, since gpurun must know and restore its position."""

import copy
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert

from gpurun.data.batches import Batching, mapped
from gpurun.data.kinds.dataset import Collate, DatasetSplit
from gpurun.data.kinds.whole_batches import BatchSplit, GroupedSplit
from gpurun.data.loader_workers import LoaderSettings
from gpurun.data.orders import draw_epoch
from gpurun.runtime import randomness


class Given(NamedTuple):
    """A split as the data set gave it, or as its DataLoader reads it."""

    dataset: Any
    collate: Collate | None
    loader: LoaderSettings | None = None
    has_whole_batches: bool = False
    rows: Tensor | None = None
    """The rows that the DataLoader takes. None for all."""

    def as_dataset_split(self) -> DatasetSplit:
        """Makes the split, for a `dataset` whose items have numbers."""
        rows = self.rows
        if rows is None:
            rows = torch.arange(len(self.dataset))
        fields: dict[str, Any] = {
            "rows": rows,
            "dataset": self.dataset,
            "collate": self.collate,
            "loader": self.loader,
        }
        if isinstance(self.dataset, _Groups):
            return GroupedSplit(members=self.dataset.members, **fields)
        if self.has_whole_batches:
            return BatchSplit(**fields)
        return DatasetSplit(**fields)


@dataclass(frozen=True)
class _Whole:
    """The `collate` for an item that is a batch already."""

    convert: Callable[[Any], Any] = default_convert

    def __call__(self, items: list[Any]) -> Any:
        # A copy, as any other batch is.
        return mapped(torch.clone, self.convert(items[0]))


@dataclass(frozen=True)
class _IndexedByLists:
    """Wraps a Dataset that takes a batch's list of rows as its index."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return [self.dataset[indices]]


@dataclass(frozen=True)
class _Groups:
    """A Dataset of the batches that one pass of a batch sampler gives."""

    members: DatasetSplit
    groups: list[list[int]]

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> Any:
        return self.members.read(self.groups[index])


class _Iterated(IterableDataset[Any]):
    """A DataLoader as a stream of batches."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader

    def __iter__(self) -> Any:
        return iter(self.loader)

    def __len__(self) -> int:
        return len(self.loader)


def users_object(stream: Any) -> Any:
    """Returns the user's own object behind a stream."""
    if isinstance(stream, _Iterated):
        return stream.loader.dataset
    return stream


def take_over(loader: DataLoader[Any], collate: Collate | None, trains: bool) -> Given:
    """Returns a DataLoader's Dataset and settings. Its own `collate_fn` goes before `collate`."""
    if type(loader).__iter__ is not DataLoader.__iter__:
        # It does something of its own, which only iterating it keeps.
        settings = LoaderSettings(has_own_iter=True)
        return Given(_Iterated(loader), _Whole(), settings, has_whole_batches=True)
    settings = LoaderSettings(
        workers=loader.num_workers,
        timeout=loader.timeout,
        init_worker=loader.worker_init_fn,
        prefetch_factor=loader.prefetch_factor,
        start_method=loader.multiprocessing_context,
    )
    if loader.collate_fn is not default_collate:
        collate = loader.collate_fn
    dataset: Any = loader.dataset
    batch_sampler: Any = loader.batch_sampler
    if batch_sampler is None:
        sampler = loader.sampler
        collate = _Whole(loader.collate_fn)
        if _yields_lists(sampler, dataset):
            return _grouped(_IndexedByLists(dataset), collate, sampler, settings)
        given = Given(dataset, collate, settings, has_whole_batches=True)
    elif type(batch_sampler) is torch_data.BatchSampler:
        sampler = batch_sampler.sampler
        settings = replace(
            settings, batch_size=batch_sampler.batch_size, drop_last=batch_sampler.drop_last
        )
        given = Given(dataset, collate, settings)
    else:
        return _grouped(dataset, collate, batch_sampler, settings)
    if isinstance(dataset, IterableDataset):
        return given
    return _with_sampler(given, sampler, trains)


def _with_sampler(given: Given, sampler: Any, trains: bool) -> Given:
    """Turns one of torch's plain samplers into rows and `shuffle`, and keeps any other."""
    settings = given.loader
    assert settings
    count = len(given.dataset)
    kind = type(sampler)
    rows = torch.arange(count)
    if kind is torch_data.SequentialSampler:
        rows = torch.arange(len(sampler))
    elif kind is torch_data.RandomSampler and not sampler.replacement and len(sampler) == count:
        settings = replace(settings, shuffle=True)
    elif kind is torch_data.SubsetRandomSampler:
        rows = _one_pass(sampler.indices, count)
        settings = replace(settings, shuffle=True)
    elif trains and kind not in (list, tuple, range):
        settings = replace(settings, sampler=sampler)
    else:
        rows = _one_pass(sampler, count)
    if settings.drop_last and settings.batch_size and not trains:
        end = Batching(settings.batch_size, drop_last=True).starts(len(rows))[-1]
        rows = rows[:end]
    return given._replace(loader=settings, rows=rows)


def _one_pass(sampler: Iterable[Any], count: int) -> Tensor:
    with randomness.seeded(0):
        return draw_epoch(sampler, count, Batching(count)).rows


def _grouped(
    dataset: Any, collate: Collate | None, sampler: Any, settings: LoaderSettings
) -> Given:
    """Takes over a sampler that yields a list of rows for each batch."""
    count = len(dataset)
    members = DatasetSplit(rows=torch.arange(count), dataset=dataset, collate=collate)
    with randomness.seeded(0):
        epoch = draw_epoch(_copy_of(sampler, dataset), count, Batching(1), most_batches=count)
    groups = [epoch.rows[start:end].tolist() for start, end in pairwise(epoch.starts)]
    settings = replace(settings, sampler=sampler)
    return Given(_Groups(members, groups), _Whole(), settings, has_whole_batches=True)


def _yields_lists(sampler: Any, dataset: Any) -> bool:
    with randomness.seeded(0):
        first = next(iter(_copy_of(sampler, dataset)), None)
    return isinstance(first, Sized)


def _copy_of(sampler: Any, dataset: Any) -> Any:
    """Copies a sampler without its Dataset, since a pass might move the sampler's own generator."""
    if isinstance(dataset, _IndexedByLists):
        dataset = dataset.dataset
    try:
        return copy.deepcopy(sampler, {id(dataset): dataset})
    except TypeError:
        return sampler
