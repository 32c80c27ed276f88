"""Runs a few rows through the model before training, to find what would go wrong, even silently."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.data.batches import leaves, split_batch
from gpurun.data.splits import DatasetSplit, Split
from gpurun.model.objective import Objective, Scored
from gpurun.model.state import untouched
from gpurun.runtime.randomness import Generators

_WITH_A_MODE = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


def try_batch(model: nn.Module, objective: Objective, data: Any) -> Scored:
    """In eval mode, so that nothing is learnt. It also gives lazy layers their shapes."""
    inputs, target = split_batch(data)
    if not objective.function and objective.task == "classification":
        # Labels are checked afterwards, by name; on a GPU a bad one would end the process.
        target.zero_()
    model.eval()
    try:
        with warnings.catch_warnings(), untouched(objective.module):
            warnings.filterwarnings("error", "Using a target size")
            return objective(model, data)
    except UserWarning as warning:
        raise InputError(f"train.loss would broadcast: {warning}") from warning
    except Exception as error:
        shapes = ", ".join(
            f"{tuple(t.shape)} {t.dtype}".replace("torch.", "") for t in leaves(inputs)
        )
        has_several = isinstance(inputs, tuple | Mapping) and not objective.function
        how = ". All but its target goes to the model; a train.objective can choose" * has_several
        error.add_note(f"the model fails on a first batch of {shapes}{how}:")
        raise
    finally:
        model.train()


def check_repeatable(
    model: nn.Module,
    objective: Objective,
    data: Any,
    generators: Generators,
    warn: Callable[[str], None],
) -> None:
    before = generators.state()
    try_batch(model, objective, data)
    if not all(
        torch.equal(generators.state()[k], v)
        for k, v in before.items()
        if k.startswith(("torch", "device"))
    ):
        warn(
            "The model draws at random even when it is evaluated, so its answers will vary. "
            "F.dropout needs training=self.training."
        )


def check_mean(
    model: nn.Module,
    objective: Objective,
    once: Scored,
    copies: Callable[[int], Any],
    warn: Callable[[str], None],
) -> None:
    """`copies` gives each row of the batch that gave `once` so many times."""
    # The user's code may count on one size of batch.
    with suppress(Exception):
        # Two counts, since a contrastive loss grows with the batch too, as its logarithm.
        losses = (try_batch(model, objective, copies(n)).scalars["loss"] / n for n in (2, 4))
        if all(0.95 < loss / once.scalars["loss"] < 1.05 for loss in losses):
            warn(
                "Your loss is a sum over the batch, so the losses shown are a batch's, not a "
                "row's. Divide it by the number of rows to compare them across batch sizes."
            )


def check_labels(
    splits: Mapping[str, Split],
    info: DataInfo,
    objective: Objective,
    output: Any,
    padding: int | None,
    warn: Callable[[str], None],
) -> dict[str, Split]:
    """Tensors are checked now; a Dataset comes back set to check each batch as it is read.

    `output` has its classes second.
    """
    if objective.function or not isinstance(output, Tensor):
        return dict(splits)
    if info.task == "binary" and objective.built_in:
        limit, ignored = 1, None
    elif info.task == "classification" and output.ndim > 1 and output.shape[1] > 1:
        limit = min(output.shape[1], len(info.classes or ()) or output.shape[1]) - 1
        ignored = objective.ignored
        if output.shape[1] > info.outputs:
            warn(
                f"The model has {output.shape[1]} outputs and the data {info.outputs} classes. "
                f"It trains, but is better given a size, as in num_classes = {info.outputs}."
            )
    else:
        return dict(splits)

    def check(name: str, labels: Tensor) -> None:
        labels = labels.double()
        wrong = ~((labels >= 0) & (labels <= limit))
        if info.task == "classification":
            wrong |= labels != labels.round()
        if (wrong := wrong & (labels != ignored) & (labels != padding)).any():
            label = float(labels[wrong][0])
            way_out = (
                "If it marks padding, give it to the loss as ignore_index." if label < 0 else ""
            )
            raise InputError(
                f"the {name} rows have the label {label:g}, outside 0 to {limit}, which "
                f"the model's outputs and the data's classes allow. {way_out}".rstrip(),
                key="dataset",
            )

    def check_batch(name: str, batch: Any) -> None:
        check(name, split_batch(batch)[1])

    checked = dict(splits)
    for name, split in splits.items():
        if isinstance(split, DatasetSplit):
            checked[name] = replace(split, check=partial(check_batch, name))
        else:
            check(name, split.targets)
    if info.task == "classification" and output.shape[1] < info.outputs:
        raise InputError(
            f"it has {output.shape[1]} outputs, and the data has {info.outputs} classes: "
            f"the label {info.outputs - 1} would be outside them",
            key="model",
        )
    return checked


def check_state(model: nn.Module) -> None:
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor):
            raise InputError(f"its state_dict holds {name}, which is not a tensor", key="model")
        if nn.parameter.is_lazy(value):
            raise InputError(f"the lazy {name} is never used, so it has no shape", key="model")


def held_in_eval_mode(model: nn.Module) -> set[str]:
    """Layers that have a mode, within a frozen part that is in eval mode, such as a teacher."""
    return {
        inner
        for name, part in model.named_modules()
        if name and not part.training and (weights := list(part.parameters()))
        if not any(weight.requires_grad for weight in weights)
        for inner, layer in part.named_modules(prefix=name)
        if isinstance(layer, _WITH_A_MODE) and not layer.training
    }


def has_lazy_layers(model: nn.Module) -> bool:
    return any(map(torch.nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))
