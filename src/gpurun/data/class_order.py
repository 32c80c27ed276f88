"""Keeps each class at the output that an earlier run trained for it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from gpurun.contract.data import Data, DataInfo
from gpurun.data.batches import split_batch
from gpurun.data.splits import Split
from gpurun.setup.task import has_one_label_a_row


def in_trained_places(
    data: Data, splits: Mapping[str, Split], earlier: DataInfo
) -> tuple[Data, Mapping[str, Split]]:
    """Only for one label a row: a sequence's labels may be its inputs' codes as well."""
    own, known = [*map(str, data.classes or ())], earlier.classes or ()
    train = splits["train"]
    if not set(own) & set(known) or own == list(known) or not has_one_label_a_row(earlier):
        return data, splits
    target = split_batch(train.take(train.rows[:1]))[1]
    is_distinct = len(set(own)) == len(own) and len(set(known)) == len(known)
    if not (is_distinct and isinstance(target, torch.Tensor) and target.numel() == 1):
        return data, splits
    classes = _merged(known, own)
    places = {name: place for place, name in enumerate(classes)}
    labels = torch.tensor([places[name] for name in own])
    return replace(data, classes=classes), {n: s.relabelled(labels) for n, s in splits.items()}


def _merged(known: Sequence[str], own: Sequence[str]) -> list[str]:
    """New classes take the places of those that are gone, and then follow the rest."""
    old, present = set(known), set(own)
    new = (name for name in own if name not in old)
    return [*(name if name in present else next(new, name) for name in known), *new]


def what_changed(earlier: DataInfo, now: DataInfo, run: str) -> str | None:
    if earlier.classes == now.classes:
        return None
    known = set(earlier.classes or ())
    if new := [name for name in now.classes or () if name not in known]:
        more = f" and {len(new) - 8:,} more" if len(new) > 8 else ""
        return f"{run} was not trained on these classes: {', '.join(new[:8])}{more}."
    return f"The classes, or their order, are not those that {run} was trained on."
