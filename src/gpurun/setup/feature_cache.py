"""Decides whether a frozen body's features can be kept, by trying the model."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.config.experiment import Experiment
from gpurun.contract.errors import InputError
from gpurun.contract.messages import note
from gpurun.data.batch_source import Preparer
from gpurun.data.batches import count_rows, forward, mapped, split_batch
from gpurun.data.kinds.split import Split
from gpurun.engines import Declined
from gpurun.model.decoding import logits_of
from gpurun.model.frozen_body import FrozenBody, head_inputs
from gpurun.model.objective import Objective
from gpurun.model.precision import autocast
from gpurun.model.state import evaluating, load_buffers
from gpurun.runtime.randomness import Generators
from gpurun.runtime.runtime import Runtime
from gpurun.store.tensors import sha256


def find_frozen_body(
    experiment: Experiment,
    runtime: Runtime,
    model: nn.Module,
    objective: Objective,
    splits: Mapping[str, Split],
    *,
    prepare: Preparer,
    steps_per_epoch: int | None,
    is_data_deterministic: bool,
    has_writers: bool,
) -> FrozenBody | None:
    """Returns the store of features, for a model that trains only the head in its `gpurun_head`.

    `has_writers` says that a callback may write to the weights.
    """
    name = getattr(model, "gpurun_head", None)
    if not (name and experiment.trains and experiment.train.cache):
        return None
    head = dict(model.named_modules()).get(name)
    if head is None:
        raise InputError(f"its gpurun_head is {name!r}, and it has no such submodule", key="model")
    in_head = set(head.parameters())
    is_trained = [p.requires_grad for p in model.parameters() if p not in in_head]
    if all(is_trained):
        return None

    train = splits["train"]
    rows = sum(map(len, splits.values()))
    mixed = autocast(runtime.device.torch_device, experiment.train.precision)
    precision = mixed or nullcontext
    try:
        if any(is_trained):
            raise Declined(f"more than {name} is trained")
        _check_run(experiment, objective, runtime.ranks.size, steps_per_epoch)
        _check_rows(splits, is_data_deterministic)
        with runtime.generators.preserved(), precision():
            batch = prepare(train.first(2))
            features = _features_in_eval_mode(model, head, objective, batch)
            _check_same_in_training(model, head, batch, features, runtime.generators)
        _check_size(features[0], rows, train, runtime)
    except Declined as reason:
        note(f"The frozen body runs at every step, since {reason}.")
        return None
    note(f"The frozen body runs once for each of the {rows:,} rows, and {name} trains on that.")
    return FrozenBody(model, head, splits.values(), mixed, has_writers)


def _check_run(
    experiment: Experiment, objective: Objective, ranks: int, steps_per_epoch: int | None
) -> None:
    if experiment.preprocess.augments:
        raise Declined("the images are augmented")
    if experiment.step_function or objective.function:
        raise Declined("an objective or a step function calls the model")
    if ranks > 1:
        raise Declined("there are several ranks")
    if experiment.train.engine not in ("auto", "eager"):
        raise Declined(f"the engine is {experiment.train.engine}")
    if experiment.train.total_steps(steps_per_epoch) < (steps_per_epoch or 0):
        raise Declined("the run ends within its first epoch")


def _check_rows(splits: Mapping[str, Split], are_deterministic: bool) -> None:
    for split in splits.values():
        if not split.has_row_numbers:
            raise Declined("the batches come whole, or from a stream")
        if not (split.is_in_memory or are_deterministic):
            raise Declined("the Dataset may draw at random. If it does not, set train.cache = true")


def _features_in_eval_mode(
    model: nn.Module, head: nn.Module, objective: Objective, batch: Any
) -> Tensor:
    """Returns a batch's features, if the head alone turns them into the model's output."""
    inputs, target = split_batch(batch)
    with evaluating(model), torch.no_grad():
        given = head_inputs(model, head, mapped(torch.clone, inputs))
        output = forward(model, mapped(torch.clone, inputs))
        if objective.built_in:
            output = logits_of(output)
        are_tensors = all(isinstance(each, Tensor) for each in (*given, output, target))
        if len(given) != 1 or not are_tensors or len(given[0]) != count_rows(batch):
            raise Declined("the head does not turn one tensor of rows into another")
        features: Tensor = given[0]
        of_head = head(features.clone())
        if not isinstance(of_head, Tensor) or not torch.equal(of_head, output):
            raise Declined("the model does more after its head")
    return features


def _check_same_in_training(
    model: nn.Module, head: nn.Module, batch: Any, features: Tensor, generators: Generators
) -> None:
    inputs, _ = split_batch(batch)
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    before = sha256(generators.state() | buffers)
    try:
        in_training = head_inputs(model, head, mapped(torch.clone, inputs))
        after = sha256(generators.state() | dict(model.named_buffers()))
    finally:
        load_buffers(model, buffers)
    # Not bit for bit: attention takes a quicker path in eval mode.
    if after != before or not torch.allclose(in_training[0], features, rtol=1e-3, atol=1e-4):
        raise Declined("it acts otherwise in training, as dropout and BatchNorm do")


def _check_size(of_a_row: Tensor, rows: int, train: Split, runtime: Runtime) -> None:
    if of_a_row.ndim > 1 and not train.is_in_memory:
        raise Declined("its features may differ in shape from batch to batch")
    free_bytes = runtime.device.memory().free_bytes
    if free_bytes and rows * of_a_row.nbytes > free_bytes / 4:
        raise Declined("its features would fill the memory")
