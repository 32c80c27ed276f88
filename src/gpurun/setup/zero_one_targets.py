"""Recognises targets that are rows of 0 and 1: several labels, or one class as one-hot."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from gpurun.contract.errors import InputError
from gpurun.data.batches import split_batch
from gpurun.data.kinds.split import Split
from gpurun.data.loading import LoadedData


def count_labels(train: Split, with_integers: bool) -> int:
    """Returns how many 0s and 1s each target is a row of, or 0 if the targets are anything else."""
    _, target = split_batch(train.first(1))
    if not isinstance(target, Tensor) or target.ndim != 2 or target.shape[1] < 2:
        return 0
    if (is_integer(target) and not with_integers) or not are_0_or_1(target):
        return 0
    width = target.shape[1]
    rows, rest = divmod(train.targets.numel(), width)
    # Sequences that are padded by the batch differ in length.
    has_one_width = not rest and (rows == len(train) or not train.has_row_numbers)
    return width if has_one_width and are_0_or_1(train.targets) else 0


def may_be_flags(loaded: LoadedData) -> bool:
    """Whether the targets are rows of the integers 0 and 1, and the data leaves their task open."""
    train = loaded.splits["train"]
    _, target = split_batch(train.first(1))
    if loaded.data.task or not (isinstance(target, Tensor) and is_integer(target)):
        return False
    return bool(count_labels(train, with_integers=True))


def is_integer(target: Tensor) -> bool:
    return not target.is_floating_point() and target.dtype != torch.bool


def are_0_or_1(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def are_one_hot(splits: Mapping[str, Split], width: int) -> bool:
    return all(_is_one_hot(split.targets, width) for split in splits.values())


def _is_one_hot(targets: Tensor, width: int) -> bool:
    if targets.numel() % width or not are_0_or_1(targets):
        return False
    return bool((targets.reshape(-1, width).sum(1) == 1).all())


def with_class_numbers(splits: Mapping[str, Split], classes: int) -> dict[str, Split]:
    """Returns the splits with each one-hot target as the place of its 1."""
    relabel = partial(_class_numbers, classes=classes)
    return {name: split.relabelled(relabel) for name, split in splits.items()}


def _class_numbers(targets: Tensor, classes: int) -> Tensor:
    if not _is_one_hot(targets, classes):
        raise InputError(
            "the first targets were one-hot, and a later one is not. If a row may have any number "
            'of labels, give a gpurun.Data with task = "multi-label".',
            key="dataset",
        )
    return targets.reshape(-1, classes).long().argmax(1)
