"""Runs a few rows through the model before training, to find what would go wrong, even silently."""

import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.assembly.description import loss_kind
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.experiment.experiment import Experiment
from gpurun.training.batches import leaves, split_batch
from gpurun.training.objective import Decoder, Objective, Scored
from gpurun.training.randomness import Generators
from gpurun.training.splits import DatasetSplit, Split

_RESHAPING = re.compile("View|Squeeze|Unsqueeze|Reshape|Clone|ToCopy|Alias|Select")


def try_batch(model: nn.Module, objective: Objective, data: Any) -> Scored:
    """In eval mode, so that nothing is learnt. It also gives lazy layers their shapes."""
    inputs, target = split_batch(data)
    if not objective.function and objective.task == "classification":
        # Labels are checked afterwards, by name; on a GPU a bad one would end the process.
        target.zero_()
    model.eval()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Using a target size")
            return objective(model, data)
    except UserWarning as warning:
        raise InputError(f"train.loss would broadcast: {warning}") from warning
    except Exception as error:
        shapes = ", ".join(
            f"{tuple(t.shape)} {t.dtype}".replace("torch.", "") for t in leaves(inputs)
        )
        error.add_note(f"the model fails on a first batch of {shapes}:")
        raise
    finally:
        model.train()


def _last_operation(output: Any) -> str:
    node = output.grad_fn if isinstance(output, Tensor) else None
    while node is not None and _RESHAPING.search(node.name()):
        node = node.next_functions[0][0]
    return node.name() if node is not None else ""


def make_decoder(
    experiment: Experiment, info: DataInfo, scored: Scored, warn: Callable[[str], None]
) -> Decoder:
    """Checks that the outputs are what the loss takes them for."""
    output, name = scored.output, loss_kind(experiment.loss)
    last = _last_operation(output)
    if name == "nll" and not _are_log_probabilities(output):
        raise InputError(
            "train.loss: nll needs log-probabilities, and the model's outputs are not. "
            'End the model with log_softmax(dim=1), or set train.loss = "cross-entropy".'
        )
    if name == "bce-with-logits" and last.startswith("Sigmoid"):
        raise InputError(
            "train.loss: bce-with-logits applies a sigmoid, and the model already ends with one. "
            'Remove that, or set train.loss = "torch.nn:BCELoss".'
        )
    if name == "cross-entropy" and last.startswith("Softmax"):
        warn("The model ends with softmax, which cross-entropy applies again: it learns slowly.")
    task = info.task
    if task == "classification" and isinstance(output, Tensor) and output.shape[1:2] in ((), (1,)):
        # Under the user's own loss: one number a row has no largest, so it must mean yes or no.
        if info.outputs > 2:
            raise InputError(f"model: it has one output, and the data {info.outputs} classes")
        task = "binary"
    if task == "classification":
        return Decoder(task=task, gives_probabilities=last.startswith("Softmax"))
    return Decoder(
        task=task, gives_probabilities=name in ("mse", "mae") or last.startswith("Sigmoid")
    )


def check_repeatable(
    model: nn.Module,
    objective: Objective,
    data: Any,
    generators: Generators,
    warn: Callable[[str], None],
) -> None:
    before = generators.state()
    with torch.no_grad():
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


def _are_log_probabilities(output: Tensor) -> bool:
    return bool((output.detach().float().logsumexp(1).abs() < 1e-3).all())


def check_labels(
    splits: Mapping[str, Split],
    info: DataInfo,
    objective: Objective,
    output: Any,
    warn: Callable[[str], None],
) -> dict[str, Split]:
    """Tensors are checked now; a Dataset comes back set to check each batch as it is read."""
    if objective.function or not isinstance(output, Tensor):
        return dict(splits)
    if objective.built_in and info.task == "classification" and output.shape[1] == 1:
        raise InputError(
            "model: it has one output, which gives no choice between classes. "
            'For two classes, set train.loss = "bce-with-logits".'
        )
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
        if (wrong := wrong & (labels != ignored)).any():
            label = float(labels[wrong][0])
            way_out = "Set train.loss.ignore_index if it marks padding." if label < 0 else ""
            raise InputError(
                f"dataset: the {name} rows have the label {label:g}, outside 0 to {limit}, which "
                f"the model's outputs and the data's classes allow. {way_out}".rstrip()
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
            f"model: it has {output.shape[1]} outputs, and the data has {info.outputs} classes: "
            f"the label {info.outputs - 1} would be outside them"
        )
    return checked


def check_state(model: nn.Module) -> None:
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor):
            raise InputError(f"model: its state_dict holds {name}, which is not a tensor")
        if nn.parameter.is_lazy(value):
            raise InputError(f"model: the lazy {name} is never used, so it has no shape")


def has_lazy_layers(model: nn.Module) -> bool:
    return any(map(torch.nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))
