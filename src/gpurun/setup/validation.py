"""Holds rows out of the training rows, for train.validation and train.folds."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpurun.config.experiment import Experiment
from gpurun.contract.copies import Array
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.contract.holding_out import Mask
from gpurun.contract.messages import note
from gpurun.contract.splitter import Splitter
from gpurun.data.kinds.split import Split
from gpurun.data.labels import has_one_label_a_row
from gpurun.data.loading import LoadedData, fold_of
from gpurun.runtime.randomness import generator
from gpurun.setup.setup import HeldOut

_USUAL_STOPPING_SHARE = 0.1
_HOW_TO_CHOOSE = "A gpurun.Data with `groups` or `times` chooses another split."


def training_splitter(
    experiment: Experiment, loaded: LoadedData, train: Split, info: DataInfo
) -> Splitter:
    """Returns the splitter of the data set's training rows, which are `train`."""
    targets = np.zeros(len(train))
    if has_one_label_a_row(info):
        targets = train.targets.flatten().long().numpy()
    elif info.task == "multi-label":
        targets = (train.targets.reshape(len(train), -1) > 0).numpy()
    if experiment.has_old_rules:
        return Splitter.with_old_rules(targets)
    return Splitter.of(
        targets,
        times=loaded.data.times,
        groups=loaded.data.groups,
        copies=lambda: loaded.repeats.in_training_rows,
    )


def draw_held_out_rows(
    experiment: Experiment, loaded: LoadedData, splits: Mapping[str, Split], info: DataInfo
) -> HeldOut:
    """Draws the rows to validate on, unless the data has some, and those that steer a fold."""
    held_out = HeldOut(by_dataset=tuple(loaded.held_out))
    share = experiment.train.validation
    fold = fold_of(experiment)
    is_given = "validation" in splits
    is_steered = bool(fold and experiment.is_steered_by_validation and not experiment.has_old_rules)
    if fold:
        note(f"The validation rows are fold {fold.index + 1} of {fold.count}.")
    if share and fold and not is_steered:
        note("train.validation is not used: train.folds takes its place.")
    elif share and is_given and not fold:
        note("train.validation is not used: the data has validation rows.")
    needs_validation = bool(fold or share) and not is_given
    if not (needs_validation or is_steered):
        return held_out

    splitter = training_splitter(experiment, loaded, splits["train"], info)
    if needs_validation and fold:
        is_in_fold = splitter.fold(fold.index, fold.count, fold.seed)
        held_out = replace(held_out, validation=Mask.of(is_in_fold))
        is_later = splitter.is_after(is_in_fold)[~is_in_fold]
        if is_later.any():
            held_out = replace(held_out, later=Mask.of(is_later))
        _tell(experiment, splitter, is_in_fold, "for validation")
    elif needs_validation:
        is_validated = _draw_share(experiment, splitter, share)
        held_out = replace(held_out, validation=Mask.of(is_validated))
        _tell(experiment, splitter, is_validated, "for validation")
    if is_steered:
        splitter = of_remaining_rows(splitter, held_out)
        steers = _draw_share(experiment, splitter, share or _USUAL_STOPPING_SHARE)
        held_out = replace(held_out, stopping=Mask.of(steers))
        _tell(experiment, splitter, steers, "to steer by, so that the fold only scores")
    return held_out


def _tell(experiment: Experiment, splitter: Splitter, is_held_out: Array, purpose: str) -> None:
    count, how = splitter.describe(is_held_out)
    text = f"Held {count} training rows out {purpose}{how}."
    if experiment.dataset.code and splitter.rule in ("random", "copies"):
        text += f" {_HOW_TO_CHOOSE}"
    note(text)


def _draw_share(experiment: Experiment, splitter: Splitter, share: float) -> Array:
    rows = len(splitter.units)
    count = round(share * rows)
    if not 0 < count < rows:
        purpose = "train" if count else "validate"
        problem = f"{share:g} of {rows} training rows leaves none to {purpose} on"
        raise InputError(problem, key="train.validation")
    if experiment.has_old_rules:
        return _old_share(torch.from_numpy(splitter.targets), count, experiment.seed).numpy()
    is_held_out = splitter.share(share, lambda: experiment.seed, b"validation")
    if not is_held_out.any():
        raise InputError(
            f"none of the {rows:,} training rows can be spared: a class would have no training "
            "row, or rows that belong together would be parted.",
            key="train.validation",
        )
    return is_held_out


def _old_share(labels: Tensor, count: int, seed: int) -> Tensor:
    """Marks so many rows as release 0.2.0 did. Its runs stored none, and draw them again."""
    rows = len(labels)
    shuffled = torch.randperm(rows, generator=generator(seed, "validation"))
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    evenly_spaced = (2 * torch.arange(count) + 1) * rows // (2 * count)
    is_held_out = torch.zeros(rows, dtype=torch.bool)
    is_held_out[by_class[evenly_spaced]] = True
    return is_held_out


def of_remaining_rows(splitter: Splitter, held_out: HeldOut) -> Splitter:
    """Returns the splitter of the rows that are left to train on."""
    for mask in held_out.in_turn().values():
        splitter = splitter.subset(~mask.unpacked())
    return splitter


def with_held_out(splits: Mapping[str, Split], held_out: HeldOut) -> dict[str, Split]:
    """Moves the marked training rows to splits of their own. All keep their order."""
    divided = dict(splits)
    for name, mask in held_out.in_turn().items():
        is_marked = torch.from_numpy(mask.unpacked())
        divided[name] = divided["train"].subset(is_marked)
        divided["train"] = divided["train"].subset(~is_marked)
    divided.pop("later", None)
    return divided
