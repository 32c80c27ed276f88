"""Class labels: keeps each class at the output that an earlier run trained for it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from gpurun.contract.data import Data, DataInfo
from gpurun.data.batches import split_batch
from gpurun.data.kinds.split import Split


def has_one_label_a_row(info: DataInfo) -> bool:
    return info.task in ("classification", "binary") and info.target_shape in ((), (1,))


def in_trained_order(
    data: Data, splits: Mapping[str, Split], earlier: DataInfo
) -> tuple[Data, Mapping[str, Split]]:
    """Renumbers the classes so that those which an earlier run knew keep their numbers.

    Only with one label a row, since a sequence's labels may be its inputs' codes as well.
    """
    classes = [str(name) for name in data.classes or ()]
    trained = list(earlier.classes or ())
    if classes == trained or set(classes).isdisjoint(trained) or not has_one_label_a_row(earlier):
        return data, splits
    _, target = split_batch(splits["train"].first(1))
    if not isinstance(target, torch.Tensor) or target.numel() != 1:
        return data, splits
    if len(set(classes)) < len(classes) or len(set(trained)) < len(trained):
        return data, splits
    merged = _merged(trained, classes)
    numbers = {name: number for number, name in enumerate(merged)}
    labels = torch.tensor([numbers[name] for name in classes])
    relabel = partial(_renumbered, labels=labels)
    relabelled = {name: split.relabelled(relabel) for name, split in splits.items()}
    return replace(data, classes=merged), relabelled


def _renumbered(target: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Replaces each label n with `labels[n]`. What is no class's number, such as padding, stays."""
    index = target.long().clamp(0, len(labels) - 1)
    return torch.where(index == target, labels[index].to(target.dtype), target)


def _merged(trained: Sequence[str], classes: Sequence[str]) -> list[str]:
    """Puts new classes in the places of those that are gone, and then after the rest."""
    known = set(trained)
    present = set(classes)
    new = (name for name in classes if name not in known)
    merged = []
    for name in trained:
        if name in present:
            merged.append(name)
        else:
            merged.append(next(new, name))
    return [*merged, *new]
