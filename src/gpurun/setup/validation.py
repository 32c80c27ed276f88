"""Holds validation rows out of the training rows, for train.validation and train.folds."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gpurun.config.experiment import Experiment
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.contract.holding_out import Mask
from gpurun.contract.messages import note
from gpurun.data.kinds.split import Split
from gpurun.data.labels import has_one_label_a_row
from gpurun.data.loading import fold_of
from gpurun.runtime.randomness import generator


def draw_validation_rows(
    experiment: Experiment, splits: Mapping[str, Split], info: DataInfo
) -> Mask | None:
    """Draws the training rows to validate on. None if none are wanted, or the data has some."""
    share = experiment.train.validation
    fold = fold_of(experiment)
    if fold:
        note(f"The validation rows are fold {fold.index + 1} of {fold.count}.")
    if share and fold:
        note("train.validation is not used: train.folds takes its place.")
    elif share and "validation" in splits:
        note("train.validation is not used: the data has validation rows.")
    if "validation" in splits or not (fold or share):
        return None

    train = splits["train"]
    if has_one_label_a_row(info):
        labels = train.targets.flatten().long()
    else:
        labels = torch.zeros(len(train), dtype=torch.int64)
    if fold:
        return Mask.of(fold.validates(labels.numpy()))
    return Mask.of(_draw_share(labels, share, experiment.seed).numpy())


def _draw_share(labels: Tensor, share: float, seed: int) -> Tensor:
    """Marks a share of the rows, in which the classes keep their proportions.

    A run that stored no held-out rows draws them again, so changing this would move its rows.
    """
    rows = len(labels)
    count = round(share * rows)
    if not 0 < count < rows:
        purpose = "train" if count else "validate"
        problem = f"{share:g} of {rows} training rows leaves none to {purpose} on"
        raise InputError(problem, key="train.validation")
    shuffled = torch.randperm(rows, generator=generator(seed, "validation"))
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    evenly_spaced = (2 * torch.arange(count) + 1) * rows // (2 * count)
    is_held_out = torch.zeros(rows, dtype=torch.bool)
    is_held_out[by_class[evenly_spaced]] = True
    return is_held_out


def with_validation(splits: Mapping[str, Split], mask: Mask | None) -> dict[str, Split]:
    """Moves the marked training rows to a validation split. Both keep their order."""
    if mask is None:
        return dict(splits)
    train = splits["train"]
    is_held_out = torch.from_numpy(mask.unpacked())
    return {**splits, "train": train.subset(~is_held_out), "validation": train.subset(is_held_out)}
