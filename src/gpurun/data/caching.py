"""`train.cache`: reads a Dataset once, and keeps its rows."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import Dataset

from gpurun.config.experiment import Experiment
from gpurun.config.parts import Part
from gpurun.contract.errors import InputError, TooLarge
from gpurun.contract.messages import announce
from gpurun.data import torchvision_data
from gpurun.data.batches import leaves
from gpurun.data.loader_workers import read_ahead
from gpurun.data.splits import CPU, CachedSplit, DatasetSplit, Split
from gpurun.runtime import randomness
from gpurun.runtime.runtime import Runtime

_MOST_BYTES_UNASKED = 2**31
_CHECKED_ROWS = 64
_NEVER_COPIED = frozenset((int, float, bool, str, bytes, type(None), object, memoryview))
# Fewer are read before anyone wonders at the wait.
_FEWEST_ROWS_TO_ANNOUNCE = 1000


@dataclass(frozen=True)
class _Kept:
    """Rows that do not stack. Each goes out as a copy, which a `collate` may write to."""

    rows: Mapping[int, Any]
    origin: Any

    def __len__(self) -> int:
        return len(self.origin)

    def __getitem__(self, number: int) -> Any:
        return _copy(self.rows[number])


class _Cloning(TorchFunctionMode):
    """A deep copy of a view would otherwise take all of the tensor that it is a row of."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def _copy(row: Any) -> Any:
    """A marker, or the Dataset that a row refers to, stays itself."""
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
            f"a row holds a {type(row).__name__} that cannot be copied ({error}). "
            "Use train.workers in its place.",
            key="train.cache",
        ) from error


def may_swap_transforms(experiment: Experiment) -> bool:
    """Code that knows how far the run is may do so, as in progressive resizing."""
    parts = (experiment.sampler, experiment.scheduler, experiment.step_function)
    return any(
        isinstance(part, Part) and not (part.core_name or part.name.startswith("torch."))
        for part in (*parts, *experiment.callbacks)
    )


class Cache:
    def __init__(self, experiment: Experiment, runtime: Runtime, has_own_generator: bool) -> None:
        self._experiment, self._train = experiment, experiment.train
        self._has_own_generator = has_own_generator
        is_on_host = runtime.device.torch_device == CPU
        free = runtime.device.memory().free_bytes if is_on_host else None
        free = (free or psutil.virtual_memory().available) // runtime.ranks.size
        self._room = free // 2 if self._train.cache is True else min(free // 4, _MOST_BYTES_UNASKED)
        self.warnings: list[str] = []

    def keep(self, splits: Mapping[str, Split]) -> dict[str, Split]:
        """A Dataset that is not kept gets the run's workers for any pass before the training."""
        train, kept = splits["train"], dict(splits)
        if self._train.cache is True and (train.stream or train.has_whole_batches):
            raise InputError(
                "it takes no stream, and no DataLoader that makes its own batches",
                key="train.cache",
            )
        sampler = train.loader and train.loader.sampler
        has_own_sampler = not type(sampler).__module__.startswith(("torch.", "builtins"))
        is_fixed = not (has_own_sampler or may_swap_transforms(self._experiment))
        for name, split in splits.items():
            if isinstance(split, DatasetSplit) and split.finds_rows:
                kept[name] = split = replace(split, read_ahead=partial(read_ahead, self._train))
                if self._train.cache is True:
                    kept[name] = self._as_asked(name, split)
                elif self._train.cache and is_fixed and _is_steady(split):
                    kept[name] = self._where_it_pays(name, split, len(train)) or split
        return kept

    def _where_it_pays(self, name: str, split: DatasetSplit, train_rows: int) -> Split | None:
        if (size := _size(split)) > self._room:
            return None
        train, kept = self._train, _from_array(split)
        seen = train.steps * self._batch_size(split) / train_rows if train.steps else train.epochs
        if not kept and seen >= 2 and (name == "train" or not train.evaluate_batches):
            kept = self._stacked(name, split)
        self._room -= size if kept else 0
        return kept

    def _as_asked(self, name: str, split: DatasetSplit) -> Split:
        self._take_room(name, _size(split))
        if replace(split, collate=list).draws_as_it_reads() or (
            self._has_own_generator and name == "train"
        ):
            self.warnings.append(
                f"The {name} Dataset draws at random, and train.cache keeps one draw of each row "
                "for the whole run. To augment the kept rows, use [preprocess]."
            )
        kept = _is_steady(split) and _from_array(split)
        return (
            kept or (not split.collate and self._stacked(name, split)) or self._listed(name, split)
        )

    def _take_room(self, name: str, size: int) -> None:
        if size > self._room:
            raise TooLarge(
                f"the {name} rows would take {size / 2**30:.1f} GiB, and "
                f"{self._room / 2**30:.1f} GiB can be spared. Use train.workers in its place.",
                key="train.cache",
            )
        self._room -= size

    def _batch_size(self, split: Split) -> int:
        size = self._train.batch_size
        return split.batch_size(size if isinstance(size, int) else len(split))

    def _stacked(self, name: str, split: DatasetSplit) -> Split | None:
        """None unless every row is a tuple of tensors of the same shapes."""
        if not (form := _form(first := _first_row(split))):
            return None
        self._announce(name, split)
        tensors = tuple(each.new_empty((len(split), *each.shape[1:])) for each in first)
        start = 0
        for batch in split.chunks(min(self._batch_size(split), 256)):
            if _form(batch) != form:
                return None
            for whole, part in zip(tensors, batch, strict=True):
                whole[start : start + len(part)] = part.detach()
            start += len(batch[0])
        return _cached(split, tensors)

    def _listed(self, name: str, split: DatasetSplit) -> Split:
        self._announce(name, split)
        rows, reader = dict[int, Any](), replace(split, collate=lambda rows: rows)
        process, room = psutil.Process(), self._room + _size(split)
        before = process.memory_info().rss
        with randomness.seeded(0):
            for numbers in map(Tensor.tolist, split.rows.unique().split(_CHECKED_ROWS)):
                if type(read := reader.read(numbers)) is not list or len(read) != len(numbers):
                    raise InputError(
                        "the Dataset's __getitems__ gives no list of rows", key="train.cache"
                    )
                rows.update(zip(numbers, map(_copy, read), strict=True))
                # The first row does not show the size of uneven ones, or of what is no tensor.
                if process.memory_info().rss - before > room:
                    raise TooLarge(
                        f"the {name} rows take over the {room / 2**30:.1f} GiB that "
                        "can be spared. Use train.workers in its place.",
                        key="train.cache",
                    )
        kept = _Kept(rows, split.dataset)
        return replace(split, dataset=kept, origin=split, read_ahead=None)

    def _announce(self, name: str, split: Split) -> None:
        if len(split) >= _FEWEST_ROWS_TO_ANNOUNCE:
            announce(f"Reading the {len(split):,} {name} rows into memory, by train.cache.")


def _is_steady(split: DatasetSplit) -> bool:
    return not split.collate and torchvision_data.is_steady(split.dataset)


def _first_row(split: DatasetSplit) -> Any:
    with randomness.seeded(0):
        return split.take(split.rows[:1])


def _size(split: DatasetSplit) -> int:
    return len(split) * sum(tensor.nbytes for tensor in leaves(_first_row(split)))


def _form(batch: Any) -> list[Any] | None:
    if type(batch) not in (list, tuple) or not all(isinstance(each, Tensor) for each in batch):
        return None
    return [(each.shape[1:], each.dtype) for each in batch]


def _cached(split: DatasetSplit, tensors: Sequence[Tensor]) -> CachedSplit:
    rows = torch.arange(len(split))
    return CachedSplit(rows=rows, tensors=tuple(tensors), loader=split.loader, origin=split)


def _from_array(split: DatasetSplit) -> Split | None:
    """Only if a sample agrees with what the Dataset itself gives."""
    if not torchvision_data.has_array(split.dataset):
        return None
    if not (found := torchvision_data.from_array(split.dataset, split.rows)):
        return None
    kept = _cached(split, split.checked(found))
    sample = torch.linspace(0, len(split) - 1, _CHECKED_ROWS, dtype=torch.float64).long()
    ours, theirs = kept.take(sample), split.take(split.rows[sample])
    agrees = _form(ours) == _form(theirs) and all(map(torch.equal, ours, theirs))
    return kept if agrees else None
