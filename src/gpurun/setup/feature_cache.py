"""Decides whether a frozen body's features can be kept, by trying the model."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.config.experiment import Experiment
from gpurun.contract.errors import InputError
from gpurun.data.batch_source import BatchSource
from gpurun.data.batches import count_rows, forward, mapped, split_batch
from gpurun.data.splits import LoadedData, Split, TensorSplit
from gpurun.engines import Declined
from gpurun.model.decoding import logits_of
from gpurun.model.frozen_body import FrozenBody, head_inputs
from gpurun.model.precision import autocast
from gpurun.model.state import evaluating, load_buffers
from gpurun.optim.learner import Learner
from gpurun.runtime.runtime import Runtime
from gpurun.store.tensors import sha256
from gpurun.training.timetable import total_steps


def frozen_body(
    experiment: Experiment,
    runtime: Runtime,
    loaded: LoadedData,
    learner: Learner,
    source: BatchSource,
    scored: Mapping[str, Split],
    has_writers: bool,
    note: Callable[[str], None],
) -> FrozenBody | None:
    """For a model that names its head in `gpurun_head`, and trains nothing else."""
    model, name = learner.model, getattr(learner.model, "gpurun_head", None)
    if not (name and experiment.trains and experiment.train.cache):
        return None
    if (head := dict(model.named_modules()).get(name)) is None:
        raise InputError(f"its gpurun_head is {name!r}, and it has no such submodule", key="model")
    in_head = set(head.parameters())
    if all(p.requires_grad for p in model.parameters() if p not in in_head):
        return None
    splits = [source.split, *scored.values()]
    rows, mixed = sum(map(len, splits)), autocast(learner.device, learner.precision)
    try:
        if not set(learner.parameters.values()) <= in_head:
            raise Declined(f"more than {name} is trained")
        _check_run(experiment, learner, source)
        _check_rows(splits, loaded.data.deterministic)
        with runtime.generators.preserved(), mixed() if mixed else nullcontext():
            row = _try(learner, head, source.sample(2), runtime)
        if row.ndim > 1 and not isinstance(source.split, TensorSplit):
            raise Declined("its features may differ in shape from batch to batch")
        if rows * row.nbytes > (runtime.device.memory().free_bytes or float("inf")) / 4:
            raise Declined("its features would fill the memory")
    except Declined as reason:
        note(f"The frozen body runs at every step, since {reason}.")
        return None
    note(f"The frozen body runs once for each of the {rows:,} rows, and {name} trains on that.")
    return FrozenBody(model, head, splits, mixed, has_writers)


def _check_run(experiment: Experiment, learner: Learner, source: BatchSource) -> None:
    if experiment.preprocess.augments:
        raise Declined("the images are augmented")
    if experiment.step_function or learner.objective.function:
        raise Declined("an objective or a step function calls the model")
    if source.ranks.size > 1:
        raise Declined("there are several ranks")
    if experiment.train.engine not in ("auto", "eager"):
        raise Declined(f"the engine is {experiment.train.engine}")
    if total_steps(experiment.train, source.steps_per_epoch) < (source.steps_per_epoch or 0):
        raise Declined("the run ends within its first epoch")


def _check_rows(splits: list[Split], are_deterministic: bool) -> None:
    for split in splits:
        if not split.finds_rows:
            raise Declined("the batches come whole, or from a stream")
        if not (isinstance(split, TensorSplit) or are_deterministic):
            raise Declined("the Dataset may draw at random. If it does not, set train.cache = true")


def _try(learner: Learner, head: nn.Module, batch: Any, runtime: Runtime) -> Tensor:
    """Returns a row's features."""
    model, (inputs, target) = learner.model, split_batch(batch)
    with evaluating(model), torch.no_grad():
        given = head_inputs(model, head, mapped(torch.clone, inputs))
        output = forward(model, mapped(torch.clone, inputs))
        output = logits_of(output) if learner.objective.built_in else output
        is_plain = len(given) == 1 and all(isinstance(t, Tensor) for t in (*given, output, target))
        if not (is_plain and len(given[0]) == count_rows(batch)):
            raise Declined("the head does not turn one tensor of rows into another")
        if not isinstance(own := head(given[0].clone()), Tensor) or not torch.equal(own, output):
            raise Declined("the model does more after its head")
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    before = sha256(runtime.generators.state() | buffers)
    try:
        in_training = head_inputs(model, head, mapped(torch.clone, inputs))
        after = sha256(runtime.generators.state() | dict(model.named_buffers()))
    finally:
        load_buffers(model, buffers)
    # Not bit for bit: attention takes a quicker path in eval mode.
    if after != before or not torch.allclose(in_training[0], given[0], rtol=1e-3, atol=1e-4):
        raise Declined("it acts otherwise in training, as dropout and BatchNorm do")
    row: Tensor = given[0][0]
    return row
