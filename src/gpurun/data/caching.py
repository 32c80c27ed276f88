"""`train.cache`: reads a Dataset once, and keeps its rows."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import Dataset

from gpurun.config.experiment import Experiment
from gpurun.config.parts import Part
from gpurun.contract.errors import InputError, TooLarge
from gpurun.contract.messages import announce, warn
from gpurun.data import torchvision_data
from gpurun.data.batches import all_tensors
from gpurun.data.kinds.dataset import DatasetSplit, ListedSplit
from gpurun.data.kinds.split import CPU, Split
from gpurun.data.kinds.tensors import CachedSplit
from gpurun.runtime import randomness
from gpurun.runtime.runtime import Runtime

_MOST_BYTES_UNASKED = 2**31
_CHECKED_ROWS = 64
_MOST_ROWS_READ_AT_ONCE = 256
_NEVER_COPIED = frozenset((int, float, bool, str, bytes, type(None), object, memoryview))
# Fewer are read before anyone wonders at the wait.
_FEWEST_ROWS_TO_ANNOUNCE = 1000
_USE_WORKERS = "Use train.workers in its place."


def may_swap_transforms(experiment: Experiment) -> bool:
    """Whether the user has code that knows how far the run is, as for progressive resizing."""
    parts = (experiment.sampler, experiment.scheduler, experiment.step_function)
    return any(
        isinstance(part, Part) and not (part.core_name or part.name.startswith("torch."))
        for part in (*parts, *experiment.callbacks)
    )


class Cache:
    """Decides which Datasets to keep, within the memory that can be spared, and reads them."""

    def __init__(self, experiment: Experiment, runtime: Runtime, has_own_generator: bool) -> None:
        self._experiment = experiment
        self._settings = experiment.train
        self._is_asked_for = experiment.train.cache is True
        self._has_own_generator = has_own_generator
        free = _free_host_bytes(runtime) // runtime.ranks.size
        if self._is_asked_for:
            self._room = free // 2
        else:
            self._room = min(free // 4, _MOST_BYTES_UNASKED)

    def keep(self, splits: Mapping[str, Split]) -> dict[str, Split]:
        """Returns the splits, with Datasets kept in memory where that is asked for or pays.

        A Dataset that is not kept gets the run's workers for any pass before the training.
        """
        train = splits["train"]
        if self._is_asked_for:
            train.check_cache()
        has_own_sampler = not type(train.sampler).__module__.startswith(("torch.", "builtins"))
        may_change = has_own_sampler or may_swap_transforms(self._experiment)
        kept = dict(splits)
        for name, split in splits.items():
            if not (isinstance(split, DatasetSplit) and split.has_row_numbers):
                continue
            split = replace(split, settings=self._settings)
            if self._is_asked_for:
                kept[name] = self._as_asked(name, split)
            elif self._settings.cache and not may_change and _is_steady(split):
                kept[name] = self._where_it_pays(name, split, len(train))
            else:
                kept[name] = split
        return kept

    def _where_it_pays(self, name: str, split: DatasetSplit, train_rows: int) -> Split:
        size = _size(split)
        if size > self._room:
            return split
        settings = self._settings
        epochs: float = settings.epochs
        if settings.steps:
            epochs = settings.steps * split.training_batch_size(settings) / train_rows
        is_read_twice = epochs >= 2 and (name == "train" or not settings.evaluate_batches)
        kept = _from_array(split)
        if not kept and is_read_twice:
            kept = self._stacked(name, split)
        if not kept:
            return split
        self._room -= size
        return kept

    def _as_asked(self, name: str, split: DatasetSplit) -> Split:
        self._take_room(name, _size(split))
        # What `collate` draws is drawn anew for each batch.
        draws = replace(split, collate=list).draws_as_it_reads()
        if draws or (self._has_own_generator and name == "train"):
            warn(
                f"The {name} Dataset draws at random, and train.cache keeps one draw of each row "
                "for the whole run. To augment the kept rows, use [preprocess]."
            )
        kept = _from_array(split) if _is_steady(split) else None
        if not kept and not split.collate:
            kept = self._stacked(name, split)
        return kept or self._listed(name, split)

    def _take_room(self, name: str, size: int) -> None:
        if size > self._room:
            raise TooLarge(
                f"the {name} rows would take {size / 2**30:.1f} GiB, and "
                f"{self._room / 2**30:.1f} GiB can be spared. {_USE_WORKERS}",
                key="train.cache",
            )
        self._room -= size

    def _stacked(self, name: str, split: DatasetSplit) -> Split | None:
        """Reads the rows into tensors. None unless each is a tuple of tensors of one form."""
        first = _first_row(split)
        form = _form(first)
        if not form:
            return None
        _announce(name, split)
        tensors = [tensor.new_empty((len(split), *tensor.shape[1:])) for tensor in first]
        size = min(split.training_batch_size(self._settings), _MOST_ROWS_READ_AT_ONCE)
        start = 0
        for batch in split.chunks(size):
            if _form(batch) != form:
                return None
            for whole, part in zip(tensors, batch, strict=True):
                whole[start : start + len(part)] = part.detach()
            start += len(batch[0])
        return _cached(split, tensors)

    def _listed(self, name: str, split: DatasetSplit) -> Split:
        """Reads the rows one by one, as they are before `collate`."""
        _announce(name, split)
        uncollated = replace(split, collate=lambda rows: rows)
        room = self._room + _size(split)
        process = psutil.Process()
        used_before = process.memory_info().rss
        rows: dict[int, Any] = {}
        with randomness.seeded(0):
            for chunk in split.rows.unique().split(_CHECKED_ROWS):
                numbers = chunk.tolist()
                read = uncollated.read(numbers)
                if type(read) is not list or len(read) != len(numbers):
                    problem = "the Dataset's __getitems__ gives no list of rows"
                    raise InputError(problem, key="train.cache")
                rows.update(zip(numbers, map(_copy, read), strict=True))
                # The first row does not show the size of uneven ones, or of what is no tensor.
                if process.memory_info().rss - used_before > room:
                    raise TooLarge(
                        f"the {name} rows take over the {room / 2**30:.1f} GiB that can be "
                        f"spared. {_USE_WORKERS}",
                        key="train.cache",
                    )
        return ListedSplit(
            rows=split.rows,
            loader=split.loader,
            dataset=_KeptRows(rows, len(split.dataset)),
            collate=split.collate,
            relabel=split.relabel,
            origin=split,
        )


def _free_host_bytes(runtime: Runtime) -> int:
    free = None
    if runtime.device.torch_device == CPU:
        # The backend knows of a container's limit.
        free = runtime.device.memory().free_bytes
    return free or psutil.virtual_memory().available


def _announce(name: str, split: Split) -> None:
    if len(split) >= _FEWEST_ROWS_TO_ANNOUNCE:
        announce(f"Reading the {len(split):,} {name} rows into memory, by train.cache.")


def _is_steady(split: DatasetSplit) -> bool:
    return not split.collate and torchvision_data.is_steady(split.dataset)


def _first_row(split: DatasetSplit) -> Any:
    with randomness.seeded(0):
        return split.first(1)


def _size(split: DatasetSplit) -> int:
    """Estimates the bytes of all rows from the first."""
    return len(split) * sum(tensor.nbytes for tensor in all_tensors(_first_row(split)))


def _form(batch: Any) -> list[Any] | None:
    """Returns the shape of a row and the type in each tensor. None unless it is a flat tuple."""
    if type(batch) not in (list, tuple) or not all(isinstance(each, Tensor) for each in batch):
        return None
    return [(tensor.shape[1:], tensor.dtype) for tensor in batch]


def _cached(split: DatasetSplit, tensors: Sequence[Tensor]) -> CachedSplit:
    rows = torch.arange(len(split))
    return CachedSplit(rows=rows, tensors=tuple(tensors), loader=split.loader, origin=split)


def _from_array(split: DatasetSplit) -> Split | None:
    """Takes the rows from a torchvision data set's array, if a sample agrees with the Dataset."""
    if not torchvision_data.has_array(split.dataset):
        return None
    found = torchvision_data.from_array(split.dataset, split.rows)
    if not found:
        return None
    kept = _cached(split, split.checked(found))
    sample = torch.linspace(0, len(split) - 1, _CHECKED_ROWS, dtype=torch.float64).long()
    ours = kept.take_at(sample)
    theirs = split.take_at(sample)
    if _form(ours) == _form(theirs) and all(map(torch.equal, ours, theirs)):
        return kept
    return None


@dataclass(frozen=True)
class _KeptRows:
    """A Dataset of rows in memory. Each goes out as a copy, which a `collate` may write to."""

    rows: Mapping[int, Any]
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, number: int) -> Any:
        return _copy(self.rows[number])


class _Cloning(TorchFunctionMode):
    """Makes a deep copy of a view take its own values, not all of the tensor that it is part of."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].clone()
        return func(*args, **(kwargs or {}))


def _copy(row: Any) -> Any:
    """Copies a row. A marker, or a Dataset that the row refers to, stays itself.

    Not through pytree, which is many times slower on a row that is a list of tokens.
    """
    if type(row) in _NEVER_COPIED:
        return row
    if type(row) in (list, tuple):
        return type(row)(map(_copy, row))
    if isinstance(row, tuple) and hasattr(row, "_make"):
        return row._make(map(_copy, row))
    if type(row) is dict:
        return {key: _copy(value) for key, value in row.items()}
    if isinstance(row, Dataset):
        return row
    try:
        with _Cloning():
            return copy.deepcopy(row)
    except TypeError as error:
        raise InputError(
            f"a row holds a {type(row).__name__} that cannot be copied ({error}). {_USE_WORKERS}",
            key="train.cache",
        ) from error
