"""Finds where a script's batches come from: a DataLoader, or tensors that its loop slices."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader

from gpurun.config.layers import Table
from gpurun.data.batches import split_batch
from gpurun.drafting.draft import Unknown
from gpurun.drafting.loops import Loop, Loops, length_of
from gpurun.drafting.names import Names
from gpurun.drafting.watching import Fetch

# The words in a variable's name that stand for each split.
_WORDS = {"validation": ("validation", "valid", "val", "dev", "eval"), "test": ("test",)}
_ENDINGS = r"(ing)?(loader|dataloader|dl|data|set|dataset|ds|iter)?"
_ROWS_WANTED = "Name variables with just the training rows, and set train.batch_size."


@dataclass(kw_only=True)
class Rows:
    """A script's data, as an experiment names it."""

    dataset: Table
    settings: Table
    """Of [train]."""
    batches: list[Any]
    """For each backward pass, the batch as the data set holds it."""
    batch_loop: Loop | None
    """The loop that goes once through the rows. None if each step takes them all."""
    is_loop_known: bool = True


def preprocessing(batch: Any, model_arguments: Sequence[Any]) -> Table:
    """Returns the table that reshapes a batch's rows as the loop does for the model."""
    inputs, _ = split_batch(batch)
    given = model_arguments[0] if model_arguments else None
    if not (isinstance(inputs, Tensor) and isinstance(given, Tensor)):
        return {}
    is_reshaped = inputs.numel() == given.numel() and inputs.shape[:1] == given.shape[:1]
    if inputs.shape == given.shape or not is_reshaped:
        return {}
    if given.ndim == 2 and inputs.ndim > 2:
        return {"flatten": True}
    return {"shape": list(given.shape[1:])}


# A DataLoader


def from_loader(fetches: Sequence[Fetch], names: Names, loops: Loops) -> Rows:
    """Names the DataLoader that gave these batches, and those that lie beside it."""
    loader = fetches[0].loader
    if any(fetch.loader is not loader for fetch in fetches):
        raise Unknown("the first steps read several DataLoaders. Name one that has all the rows.")
    name, settings = _named_loader(loader, names)
    batch_loop = loops.innermost
    return Rows(
        dataset={"train": name, **_other_loaders(loader, names, loops)},
        settings=settings,
        batches=[fetch.batch for fetch in fetches],
        batch_loop=batch_loop,
        is_loop_known=batch_loop is not None and _is_one_pass(batch_loop, loader),
    )


def _named_loader(loader: DataLoader[Any], names: Names) -> tuple[str, Table]:
    """Returns the loader's name, or else its Dataset's with the settings that stand for it."""
    name = names.of(loader)
    if name:
        return name, {}
    name = names.of(loader.dataset)
    shuffles = type(loader.sampler) is torch_data.RandomSampler and not loader.sampler.replacement
    is_plain = shuffles or type(loader.sampler) is torch_data.SequentialSampler
    if not (name and is_plain and loader.collate_fn is torch_data.default_collate):
        raise Unknown("no variable holds the script's DataLoader. Put it in one, and name that.")
    return name, {
        "batch_size": loader.batch_size,
        "shuffle": shuffles,
        "drop_last": loader.drop_last,
    }


def _is_one_pass(loop: Loop, loader: DataLoader[Any]) -> bool:
    """Whether the loop has a round for each of the loader's batches."""
    return loop.items is loader or (loop.length is not None and loop.length == length_of(loader))


def _other_loaders(train: DataLoader[Any], names: Names, loops: Loops) -> Table:
    """Finds the validation and the test rows by their variables' names: a loader, or a Dataset."""
    kinds: list[type] = [DataLoader]
    if train.collate_fn is torch_data.default_collate:
        kinds.append(torch_data.Dataset)
    found: Table = {}
    for split, kind, (variable, value) in itertools.product(_WORDS, kinds, names.values.items()):
        is_other = isinstance(value, kind) and value is not train and value is not train.dataset
        if is_other and _split_of(variable) == split and not loops.binds_later(variable):
            found.setdefault(split, names.spelled(variable))
    return found


def _split_of(variable: str) -> str | None:
    """Returns the split that a name such as `testLoader` or `loaders.val` stands for."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", variable)]
    for split, own_words in reversed(_WORDS.items()):
        pattern = f"({'|'.join(own_words)}){_ENDINGS}"
        if "train" not in words and any(re.fullmatch(pattern, word) for word in words):
            return split
    return None


# Tensors


def from_tensors(pairs: Sequence[tuple[Any, Any]], names: Names, loops: Loops) -> Rows:
    """Names the two variables that hold these batches' inputs and targets."""
    variables, arrays, indices = _smallest_holders(pairs, names, loops)
    count = len(arrays[0])
    batch_loop = loops.innermost
    if len(indices[0]) < count:
        _refuse_an_index(indices, count, names)
        settings = _batching(indices[0], count, batch_loop)
        is_in_order = torch.equal(indices[0], torch.arange(len(indices[0])))
        # Rows that are made again in each epoch have been shuffled.
        if is_in_order and not loops.binds_inside(variables[0]):
            settings["shuffle"] = False
    else:
        settings = {"batch_size": "all"}
        if batch_loop and batch_loop.length != 1:
            batch_loop = None
    return Rows(
        dataset=_splits(variables, names, loops),
        settings=settings,
        batches=[tuple(array[index] for array in arrays) for index in indices],
        batch_loop=batch_loop,
    )


def _smallest_holders(
    pairs: Sequence[tuple[Any, Any]], names: Names, loops: Loops
) -> tuple[Sequence[str], list[Tensor], list[Tensor]]:
    """Returns the variables of the inputs and the targets, their values, and each batch's rows."""
    if all(isinstance(part, Tensor) and part.ndim for pair in pairs for part in pair):
        arrays = _arrays(names, loops)
        holders = [_holders(arrays, part) for part in pairs[0]]
        for variables in itertools.product(*holders):
            values = [arrays[name] for name in variables]
            indices = _indices(pairs, *values)
            if indices:
                return variables, values, indices
    raise Unknown(
        "the batches come from no DataLoader, and no two variables hold their rows. "
        "Name a DataLoader, a Dataset, or the inputs and the targets."
    )


def _arrays(names: Names, loops: Loops) -> dict[str, Tensor]:
    """Returns the variables that hold numbers in rows, the likeliest to be the data first."""
    arrays = {}
    for name, value in names.values.items():
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.ndim:
            arrays[name] = torch.from_numpy(value.copy())
        elif isinstance(value, Tensor) and value.ndim and value.is_leaf and not value.is_sparse:
            arrays[name] = value.detach()

    def rank(name: str) -> tuple[int, bool, bool]:
        is_a_tensor = isinstance(names.values[name], Tensor)
        return len(arrays[name]), loops.binds_inside(name), not is_a_tensor

    return {name: arrays[name] for name in sorted(arrays, key=rank) if arrays[name].numel()}


def _flat(rows: Tensor) -> Tensor:
    return rows.reshape(len(rows), -1).float()


def _holders(arrays: dict[str, Tensor], batch: Tensor) -> Iterator[str]:
    """Yields the arrays that have the batch's first row."""
    for name, array in arrays.items():
        if array[0].numel() == batch[0].numel() and (_flat(array) == _flat(batch)[0]).all(1).any():
            yield name


def _indices(
    pairs: Sequence[tuple[Tensor, Tensor]], inputs: Tensor, targets: Tensor
) -> list[Tensor]:
    """Returns each batch's rows in the two arrays, or nothing unless they have them all."""

    def keys(*parts: Tensor) -> list[int]:
        return [hash(row.tobytes()) for row in torch.cat(list(map(_flat, parts)), 1).numpy()]

    if len(inputs) != len(targets) or any(len(one) != len(other) for one, other in pairs):
        return []
    all_keys = keys(inputs, targets)
    positions = {key: position for position, key in enumerate(all_keys)}
    indices = []
    start = 0
    for pair in pairs:
        wanted = keys(*pair)
        if not positions.keys() >= set(wanted):
            return []
        # Of rows that are alike, a loop that goes in order has taken the next.
        if all_keys[start : start + len(wanted)] == wanted:
            indices.append(torch.arange(start, start + len(wanted)))
        else:
            indices.append(torch.tensor([positions[key] for key in wanted]))
        start = (start + len(wanted)) % len(inputs)
    return indices


def _refuse_an_index(indices: Sequence[Tensor], count: int, names: Names) -> None:
    """Refuses batches that are picked by a list of some of the rows, such as `train_indices`."""
    seen = set(torch.cat(list(indices)).tolist())
    for name, value in names.values.items():
        is_a_list = isinstance(value, list | Tensor | np.ndarray) and getattr(value, "ndim", 1) == 1
        if is_a_list and len(indices[0]) < len(value) < count:
            numbers = value if isinstance(value, list) else value.tolist()
            if all(type(number) is int for number in numbers) and seen <= set(numbers):
                raise Unknown(f"the loop trains on the rows that {name} lists. {_ROWS_WANTED}")


def _batching(first: Tensor, count: int, loop: Loop | None) -> Table:
    """Returns how the loop cuts so many rows into batches, of which `first` is the first."""
    size = len(first)
    rounds = loop.length if loop else None
    ends = {count}
    if loop and isinstance(loop.items, range) and loop.items.step == size:
        ends = {loop.items.stop, loop.items.stop + size - 1, loop.items.stop + count % size}
    if rounds not in (count // size, math.ceil(count / size)) or count not in ends:
        raise Unknown(
            f"the batches come from a variable of {count:,} rows, and the loop may not train on "
            f"all of them. {_ROWS_WANTED}"
        )
    settings: Table = {"batch_size": size}
    if count % size and rounds == count // size:
        settings["drop_last"] = True
    return settings


def _splits(train: Sequence[str], names: Names, loops: Loops) -> Table:
    """Names the training rows, and those whose variables have another split's word for "train"."""
    splits = {"train": list(map(names.spelled, train))}
    for split, words in _WORDS.items():
        for word in words:
            others = [re.sub("train", word, name) for name in train]
            if all(
                _has_the_same_form(other, own, names, loops)
                for other, own in zip(others, train, strict=True)
            ):
                splits[split] = list(map(names.spelled, others))
    return splits


def _has_the_same_form(other: str, own: str, names: Names, loops: Loops) -> bool:
    """Whether another variable is in the form of the training rows, and stays so."""
    array = names.values[own]
    found: Any = names.values.get(other)
    if other == own or type(found) is not type(array) or loops.binds_later(other):
        return False
    return bool(found.dtype == array.dtype and found.shape[1:] == array.shape[1:])
