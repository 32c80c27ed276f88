"""Takes the user's DataLoader apart, since gpurun must know and restore its position."""

import copy
from collections.abc import Callable, Iterable, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert

from gpurun.data.batches import mapped
from gpurun.data.orders import Batching, draw_epoch
from gpurun.data.splits import Collate, DatasetSplit, LoaderSettings
from gpurun.runtime import randomness


class Given(NamedTuple):
    """A split as the data set gave it, or as its DataLoader reads it."""

    dataset: Any
    collate: Collate | None
    loader: LoaderSettings | None = None
    has_whole_batches: bool = False
    rows: Tensor | None = None
    """Where it takes only some."""


@dataclass(frozen=True)
class _Whole:
    """The `collate` where each item is a batch already."""

    convert: Callable[[Any], Any] = default_convert

    def __call__(self, items: list[Any]) -> Any:
        # A copy, as any other batch is.
        return mapped(torch.clone, self.convert(items[0]))


@dataclass(frozen=True)
class _ByLists:
    """A Dataset that takes a batch's list of rows as its index."""

    dataset: Any

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return [self.dataset[indices]]


@dataclass(frozen=True)
class _Grouped:
    """One pass of a batch sampler. Only rows that it puts together are sure to collate."""

    rows: DatasetSplit
    groups: list[list[int]]

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> Any:
        return self.rows.read(self.groups[index])


class _Iterated(IterableDataset[Any]):
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader

    def __iter__(self) -> Any:
        return iter(self.loader)

    def __len__(self) -> int:
        return len(self.loader)


def iterated(stream: Any) -> Any:
    """The user's own object behind a stream."""
    return stream.loader.dataset if isinstance(stream, _Iterated) else stream


def take_over(loader: DataLoader[Any], collate: Collate | None, trains: bool) -> Given:
    """`collate` is the Data's, which a loader's own goes before."""
    if type(loader).__iter__ is not DataLoader.__iter__:
        # It does something of its own, which only iterating it keeps.
        return Given(
            _Iterated(loader), _Whole(), LoaderSettings(is_opaque=True), has_whole_batches=True
        )
    dataset: Any = loader.dataset
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    settings = LoaderSettings(
        workers=loader.num_workers,
        timeout=loader.timeout,
        init_worker=loader.worker_init_fn,
        prefetch_factor=loader.prefetch_factor,
        start_method=loader.multiprocessing_context,
    )
    collate = collate if loader.collate_fn is default_collate else loader.collate_fn
    if loader.batch_sampler is None:
        given = Given(dataset, _Whole(loader.collate_fn), settings, has_whole_batches=True)
        if _yields_lists(sampler, dataset):
            return _grouped(_ByLists(dataset), len(dataset), given.collate, sampler, settings)
    elif type(sampler) is torch_data.BatchSampler:
        settings = replace(settings, batch_size=sampler.batch_size, drop_last=sampler.drop_last)
        given, sampler = Given(dataset, collate, settings), sampler.sampler
    else:
        return _grouped(dataset, len(dataset), collate, sampler, settings)
    return given if isinstance(dataset, IterableDataset) else _sampled(given, sampler, trains)


def _sampled(given: Given, sampler: Any, trains: bool) -> Given:
    settings, count, kind = given.loader, len(given.dataset), type(sampler)
    assert settings
    if kind is torch_data.SequentialSampler:
        rows = torch.arange(len(sampler))
    elif kind is torch_data.RandomSampler and not sampler.replacement and len(sampler) == count:
        rows, settings = torch.arange(count), replace(settings, shuffle=True)
    elif kind is torch_data.SubsetRandomSampler:
        rows, settings = _one_pass(sampler.indices, count), replace(settings, shuffle=True)
    elif trains and kind not in (list, tuple, range):
        rows, settings = torch.arange(count), replace(settings, sampler=sampler)
    else:
        rows = _one_pass(sampler, count)
    if settings.drop_last and settings.batch_size and not trains:
        rows = rows[: Batching(settings.batch_size, drop_last=True).starts(len(rows))[-1]]
    return given._replace(loader=settings, rows=rows)


def _one_pass(sampler: Iterable[Any], count: int) -> Tensor:
    with randomness.seeded(0):
        return draw_epoch(sampler, count, Batching(count)).rows


def _grouped(
    dataset: Any, count: int, collate: Collate | None, sampler: Any, settings: LoaderSettings
) -> Given:
    rows = DatasetSplit(rows=torch.arange(count), dataset=dataset, collate=collate)
    with randomness.seeded(0):
        numbers, starts = draw_epoch(_spare(sampler, dataset), count, Batching(1), count)
    groups = [numbers[start:end].tolist() for start, end in pairwise(starts)]
    settings = replace(settings, sampler=sampler, sampled=rows)
    return Given(_Grouped(rows, groups), _Whole(), settings, has_whole_batches=True)


def _yields_lists(sampler: Any, dataset: Any) -> bool:
    with randomness.seeded(0):
        return isinstance(next(iter(_spare(sampler, dataset)), None), Sized)


def _spare(sampler: Any, dataset: Any) -> Any:
    """To look at, since a pass over the sampler itself might move its own generator."""
    dataset = dataset.dataset if isinstance(dataset, _ByLists) else dataset
    with suppress(TypeError):
        return copy.deepcopy(sampler, {id(dataset): dataset})
    return sampler
