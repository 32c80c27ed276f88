"""Runs a few rows through the model before training, to find what would go wrong, even silently."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from gpurun.config.experiment import Experiment
from gpurun.contract.data import YES_OR_NO, DataInfo
from gpurun.contract.errors import InputError
from gpurun.contract.messages import note, warn
from gpurun.data.batches import is_object
from gpurun.data.kinds.split import Split
from gpurun.model.building import has_given_weights, is_an_instance
from gpurun.model.decoding import Decoder, decoded_as
from gpurun.model.first_call import FirstRows, try_batch
from gpurun.model.objective import Objective, Scored
from gpurun.runtime.randomness import Generators
from gpurun.runtime.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class FirstBatch:
    """A model that is ready to train, and the rows to try it on."""

    model: nn.Module
    objective: Objective
    rows: FirstRows
    info: DataInfo
    decoder: Decoder
    skipped_labels: frozenset[int]
    """Those that are no class, and that the loss leaves out."""


def check_first_batch(
    first: FirstBatch, splits: Mapping[str, Split], experiment: Experiment, runtime: Runtime
) -> dict[str, Split]:
    """Tries the model, and returns the splits with their labels checked.

    Tensors are checked now. A Dataset comes back set to check each batch as it is read.
    """
    objective = first.objective
    checked = dict(splits)
    if objective.can_score:
        with runtime.generators.preserved():
            batch = first.rows.on_device()
            _refuse_a_mask(batch, objective)
            scored = try_batch(first.model, objective, batch)
            checked = _check_labels(first, scored, splits)
            if experiment.model.code and objective.loss is not None:
                _check_repeatable(first, runtime.generators)
            # Whole batches cannot be doubled.
            if not objective.built_in and first.rows.split.chunk_size(2) == 2:
                _check_mean(first, scored)
    _check_weights(first.model, experiment, runtime)
    return checked


def _refuse_a_mask(batch: object, objective: Objective) -> None:
    """Refuses a plain loss over a graph whose nodes are divided into splits by masks."""
    if objective.loss is not None and is_object(batch) and hasattr(batch, "train_mask"):
        raise InputError(
            "its batches have a train_mask, and the loss would also train on the labels outside "
            "it. Name a train.objective that applies the mask.",
            key="dataset",
        )


def _check_labels(
    first: FirstBatch, scored: Scored, splits: Mapping[str, Split]
) -> dict[str, Split]:
    """Checks the model's outputs against the classes, and each split's labels against both."""
    info = first.info
    decoder = first.decoder
    is_readable = decoder.gives_labels and decoder.task == decoded_as(info.task)
    if first.objective.function or not (is_readable and isinstance(scored.output, Tensor)):
        return dict(splits)
    output = decoder.arranged(scored.output)
    if info.task in YES_OR_NO and first.objective.built_in:
        return _with_checks(splits, _Labels(highest=1, must_be_whole=False))
    if info.task != "classification" or output.ndim < 2 or output.shape[1] < 2:
        return dict(splits)

    outputs = output.shape[1]
    if outputs > info.outputs:
        warn(
            f"The model has {outputs} outputs and the data {info.outputs} classes. "
            f"It trains, but is better given a size, as in num_classes = {info.outputs}."
        )
    classes = min(outputs, len(info.classes)) if info.classes else outputs
    checked = _with_checks(splits, _Labels(highest=classes - 1, skipped=first.skipped_labels))
    if outputs < info.outputs:
        raise InputError(
            f"it has {outputs} outputs, and the data has {info.outputs} classes: the label "
            f"{info.outputs - 1} would be outside them",
            key="model",
        )
    return checked


@dataclass(frozen=True, kw_only=True)
class _Labels:
    """The labels that a model can be trained on."""

    highest: int
    must_be_whole: bool = True
    skipped: frozenset[int] = frozenset()

    def check(self, split_name: str, labels: Tensor) -> None:
        labels = labels.double()
        is_wrong = ~((labels >= 0) & (labels <= self.highest))
        if self.must_be_whole:
            is_wrong |= labels != labels.round()
        for label in self.skipped:
            is_wrong &= labels != label
        if not is_wrong.any():
            return
        wrong = float(labels[is_wrong][0])
        problem = (
            f"the {split_name} rows have the label {wrong:g}, outside 0 to {self.highest}, which "
            "the model's outputs and the data's classes allow."
        )
        if wrong < 0:
            problem += " If it marks padding, give it to the loss as ignore_index."
        raise InputError(problem, key="dataset")


def _with_checks(splits: Mapping[str, Split], labels: _Labels) -> dict[str, Split]:
    return {
        name: split.with_label_check(partial(labels.check, name)) for name, split in splits.items()
    }


def _check_repeatable(first: FirstBatch, generators: Generators) -> None:
    """Warns of a model that draws from torch's generators in eval mode."""
    batch = first.rows.on_device()
    before = generators.state()
    try_batch(first.model, first.objective, batch)
    after = generators.state()
    names = [name for name in before if name.startswith(("torch", "device"))]
    if not all(torch.equal(before[name], after[name]) for name in names):
        warn(
            "The model draws at random even when it is evaluated, so its answers will vary. "
            "F.dropout needs training=self.training."
        )


def _check_mean(first: FirstBatch, once: Scored) -> None:
    """Warns of a loss that grows in step with the batch."""

    def grows_with(copies: int) -> bool:
        scored = try_batch(first.model, first.objective, first.rows.on_device(copies))
        return bool(0.95 < scored.scalars["loss"] / copies / once.scalars["loss"] < 1.05)

    # The user's code may count on one size of batch.
    with suppress(Exception):
        # Two counts, since a contrastive loss grows with the batch too, as its logarithm.
        if grows_with(2) and grows_with(4):
            warn(
                "Your loss is a sum over the batch, so the losses shown are a batch's, not a "
                "row's. Divide it by the number of rows to compare them across batch sizes."
            )


def _check_weights(model: nn.Module, experiment: Experiment, runtime: Runtime) -> None:
    is_trainable = any(parameter.requires_grad for parameter in model.parameters())
    if is_trainable and not (experiment.trains or has_given_weights(experiment)):
        warn("There is no training and no start_from, so the weights are untrained.")
    lacks_train = not experiment.trains and experiment.train.epochs
    if is_trainable and lacks_train and is_an_instance(experiment.model):
        note('The module is only scored. To train it, add the key "train", as in "train": {}.')
    if experiment.trains and experiment.deterministic:
        unsaved = runtime.device.backend.unsaved_state(model)
        if unsaved:
            warn(f"If this run is stopped, it will not resume bit for bit: {unsaved}.")
