"""What kind of problem the data poses, and which rows are held out."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor, nn

from gpurun.config.experiment import Experiment
from gpurun.config.parts import Part
from gpurun.contract.data import Data, DataInfo, Task
from gpurun.contract.errors import InputError
from gpurun.contract.folds import Fold
from gpurun.data.batches import TARGET_KEYS, leaves, split_batch
from gpurun.data.splits import DatasetSplit, LoadedData, Split
from gpurun.runtime.randomness import generator

_FOR_LABELS = ("cross-entropy", "nll")
_FOR_NUMBERS = ("mse", "mae")
_MAX_INFERRED_CLASSES = 100_000
_SAMPLED_LABELS = 64
_TORCH_LOSSES = {
    "crossentropy": "cross-entropy",
    "nll": "nll",
    **dict.fromkeys(("bcewithlogits", "binarycrossentropywithlogits"), "bce-with-logits"),
    **dict.fromkeys(("mse", "l1", "smoothl1", "huber", "bce", "binarycrossentropy"), "mse"),
}


def loss_kind(loss: Part | None) -> str | None:
    """The built-in loss that reads outputs and targets as this one does, where that is known."""
    if loss and (code := loss.code) and isinstance(code.place, str):
        name = code.attribute.rpartition(".")[2].lower().replace("_", "").removesuffix("loss")
        return _TORCH_LOSSES.get(name) if code.place.startswith("torch") else None
    return loss.core_name if loss else None


def ignored_label(loss: Part | None) -> int | None:
    return loss.arguments.get("ignore_index") if loss else None


def describe(data: Data, splits: Mapping[str, Split], named: Part | None) -> DataInfo:
    """The loss that was `named` settles what the data leaves open."""
    loss, ignored = loss_kind(named), ignored_label(named)
    train = splits["train"]
    inputs, target = split_batch(train.take(train.rows[:2]))
    if not leaves(inputs):
        raise InputError("its rows hold no input tensor", key="dataset")
    if data.task not in (None, *get_args(Task)):
        raise InputError(
            f"the task {data.task!r} is none of {', '.join(get_args(Task))}", key="dataset"
        )
    classes = None if data.classes is None else tuple(map(str, data.classes))
    task: Task = "other"
    shape: tuple[int, ...] = ()
    outputs = 1
    if isinstance(target, Tensor):
        shape, outputs = tuple(target.shape[1:]), target[0].numel()
        task = data.task or _infer_task(train, target, classes, loss)
        if task == "binary" and loss in _FOR_LABELS:
            task, outputs = "classification", 2
        elif task == "classification":
            outputs = len(classes) if classes else _count_classes(splits, ignored)
            if outputs == 2 and loss in (*_FOR_NUMBERS, "bce-with-logits"):
                task, outputs = "binary", target[0].numel()
        if named and named.core_name and (task == "classification") != (loss in _FOR_LABELS):
            kind = f"labels of {outputs} classes" if task == "classification" else "numbers"
            better = "cross-entropy" if task == "classification" else "mse"
            raise InputError(
                f"{loss} does not suit the targets, which are {kind}: the model's "
                f'output and the target would not match in shape. Set train.loss = "{better}".',
                key="train.loss",
            )
    return DataInfo(
        input_shape=tuple(leaves(inputs)[0].shape[1:]),
        target_shape=shape,
        outputs=outputs,
        classes=classes,
        extra=dict(data.extra),
        task=task,
    )


def _infer_task(train: Split, target: Tensor, classes: object, loss: str | None) -> Task:
    whole = not target.is_floating_point() and target.dtype != torch.bool
    if (whole or loss in _FOR_LABELS) and (classes or loss in (None, *_FOR_LABELS)):
        return "classification" if whole or _is_whole(train.targets) else "regression"
    if loss == "bce-with-logits":
        return "binary"
    if bool(((target == 0) | (target == 1)).all()):
        values = train.targets
        return "binary" if bool(((values == 0) | (values == 1)).all()) else "regression"
    return "classification" if classes and _is_whole(train.targets) else "regression"


def _is_whole(values: Tensor) -> bool:
    return values.squeeze().ndim <= 1 and bool((values == values.long()).all())


def _count_classes(splits: Mapping[str, Split], ignored: int | None) -> int:
    labels = torch.cat([split.targets.flatten().long() for split in splits.values()])
    count = int(torch.where(labels == ignored, 0, labels).max() if ignored else labels.max()) + 1
    if count > _MAX_INFERRED_CLASSES:
        raise InputError(
            f"its whole-number targets reach {count - 1}, too high for class labels. "
            'If they are amounts, set train.loss = "mse".',
            key="dataset",
        )
    return max(2, count)


def label_sample(experiment: Experiment, loaded: LoadedData) -> LoadedData | None:
    """The data with a few of its training rows, if only reading all would show their labels, and
    the model's size does not follow from them.
    """
    code, train = experiment.model.code, loaded.splits["train"]
    is_slow = isinstance(train, DatasetSplit) and not (
        train.origin or hasattr(train.dataset, "targets")
    )
    if not is_slow or len(train) < 4 * _SAMPLED_LABELS or loaded.data.classes is not None:
        return None
    if not code or experiment.objective or experiment.step_function or experiment.start_from:
        return None
    needs_labels = experiment.train.holds_out or experiment.sampler
    if needs_labels or not all(split.finds_rows for split in loaded.splits.values()):
        return None
    if not isinstance(code.load(), nn.Module) and "data" in code.keywords(data=None):
        return None
    # With the last row, since rows are often sorted by class.
    shares = torch.linspace(0, 1, _SAMPLED_LABELS, dtype=torch.float64)
    few = train.subset((shares * (len(train) - 1)).long())
    return replace(loaded, splits={**loaded.splits, "train": few})


def require_target(info: DataInfo, split: Split) -> None:
    if info.task == "other" and split_batch(split.take(split.rows[:1]))[1] is None:
        raise InputError(
            "its rows have no target. Give (input, target) pairs, or dicts with one of "
            f"the keys {', '.join(TARGET_KEYS)}; or name a train.objective.",
            key="dataset",
        )


def has_one_label_a_row(info: DataInfo) -> bool:
    return info.task in ("classification", "binary") and info.target_shape in ((), (1,))


def fold_of(experiment: Experiment) -> Fold | None:
    if not (count := experiment.train.folds):
        return None
    return Fold(index=experiment.seed % count, count=count, seed=experiment.data_seed)


def with_validation(
    splits: Mapping[str, Split], experiment: Experiment, info: DataInfo, note: Callable[[str], None]
) -> dict[str, Split]:
    train, share, fold = splits["train"], experiment.train.validation, fold_of(experiment)
    if fold:
        note(f"The validation rows are fold {fold.index + 1} of {fold.count}.")
    if share and (fold or "validation" in splits):
        cause = "train.folds takes its place" if fold else "the data has validation rows"
        note(f"train.validation is not used: {cause}.")
    if "validation" in splits or not (fold or share):
        return dict(splits)
    if fold:
        labels = train.targets.flatten().long() if has_one_label_a_row(info) else train.rows * 0
        held = torch.from_numpy(fold.validates(labels.numpy()))
        rest, validation = train.subset(~held), train.subset(held)
    else:
        rest, validation = hold_out(train, share, info, experiment.seed)
    return {**splits, "train": rest, "validation": validation}


def hold_out(train: Split, share: float, info: DataInfo, seed: int) -> tuple[Split, Split]:
    """(the rest, the held-out rows), each in its own order. Classes keep their proportions."""
    # The data sets' splitter would pick other rows, and stored runs must find theirs again.
    count = round(share * len(train))
    if not 0 < count < len(train):
        raise InputError(
            f"{share:g} of {len(train)} training rows leaves "
            f"{'none to train on' if count else 'none to validate on'}",
            key="train.validation",
        )
    order = torch.randperm(len(train), generator=generator(seed, "validation"))
    if has_one_label_a_row(info):
        order = order[train.targets.flatten()[order].long().argsort(stable=True)]
    held = torch.zeros(len(train), dtype=torch.bool)
    held[order[(2 * torch.arange(count) + 1) * len(train) // (2 * count)]] = True
    return train.subset(~held), train.subset(held)
