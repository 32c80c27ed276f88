"""Proves a draft: from the script's weights, batches and random state, it takes the same steps."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpurun.config.files import open_source
from gpurun.config.layers import Table
from gpurun.config.resolve import resolve
from gpurun.data.batches import Batch, count_rows
from gpurun.drafting.watching import Call, Update, Weights
from gpurun.engines.eager import Eager
from gpurun.process.context import RunContext
from gpurun.runtime.randomness import Generators
from gpurun.runtime.runtime import open_runtime
from gpurun.training.build import build
from gpurun.training.training import Training

_CONDITIONS = {"device.name": "cpu", "train.engine": "eager", "train.cache": False}
# A share of the step's own size.
_TOLERANCE = 1e-3
# A gradient this far below the largest is rounding, which Adam would scale up to a full step.
_ROUNDING = 1e-6


class Steps(NamedTuple):
    """What the script did."""

    model: nn.Module
    updates: Sequence[Update]
    model_calls: Sequence[Call]
    batches: Sequence[Any]
    """This and `model_calls` have an item for each backward pass."""


class Difference(NamedTuple):
    key: str
    """The setting that is the likeliest to mend it."""
    text: str


def compare(document: Table, steps: Steps, context: RunContext) -> Difference | None:
    """Takes the script's steps with the draft's run, and returns the first difference."""
    experiment = resolve(open_source(document).overridden(_CONDITIONS), context.registry)
    with open_runtime(experiment, context) as runtime:
        training = build(experiment, runtime)
        with training.inbox:
            training.start()
            return _compare_steps(training, steps)


def _compare_steps(training: Training, steps: Steps) -> Difference | None:
    model = training.learner.model
    own = dict(model.named_parameters())
    scripts = dict(steps.model.named_parameters())
    if _shapes(own) != _shapes(scripts):
        return Difference("model", "the model comes out with other weights when it is made again")
    _load(dict(model.named_buffers()), steps.model_calls[0].buffers)
    _follow_random_states(model, steps.model_calls)
    engine = training.engine
    assert isinstance(engine, Eager)
    batches = iter(steps.batches)
    # What the script does to its weights after an update belongs to that step.
    ends = [update.weights_before for update in steps.updates[1:]]
    ends.append(steps.updates[-1].weights_after)
    for step, (update, end) in enumerate(zip(steps.updates, ends, strict=True)):
        # Each step begins at the script's own weights, so that rounding cannot add up.
        _load(own, {name: update.weights_before[weight] for name, weight in scripts.items()})
        optimizer = training.learner.optimizer
        optimizer.follow(step)
        if not math.isclose(optimizer.lr, update.rate, rel_tol=1e-6):
            text = f"step {step + 1} has the rate {update.rate:g} there, and {optimizer.lr:g} here"
            return Difference("scheduler", text)
        prepared = [training.batch_source.preprocessor.batch(next(batches)) for _ in update.passes]
        engine.train_on([Batch(data, count_rows(data)) for data in prepared])
        gap = _gap(update, end, {weight: own[name] for name, weight in scripts.items()})
        if not gap <= _TOLERANCE:
            text = f"after step {step + 1}, gpurun's weights are off by {gap:.1%} of that step"
            return Difference("train.objective", text)
    return None


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}


@torch.no_grad()
def _load(tensors: dict[str, Any], values: Weights) -> None:
    for name in tensors.keys() & values.keys():
        tensors[name].copy_(values[name])


def _follow_random_states(model: nn.Module, calls: Sequence[Call]) -> None:
    """Has each call of the model begin in the random state that the script's began in."""
    states = [call.random_state for call in calls]

    def restore(module: nn.Module, arguments: Any) -> None:
        if states:
            Generators().restore(states.pop(0))

    model.register_forward_pre_hook(restore, prepend=True)


@torch.no_grad()
def _gap(update: Update, end: dict[Tensor, Tensor], reached: dict[Tensor, Any]) -> float:
    """Returns how far the weights are from the script's, as a share of how far those moved."""
    gradients = {weight: each.to_dense().abs() for weight, each in update.gradients.items()}
    largest = max((float(each.max()) for each in gradients.values() if each.numel()), default=0.0)
    gaps = []
    moves = []
    for weight, wanted in end.items():
        last_bits = 2 * torch.finfo(wanted.dtype).eps * wanted.abs()
        gap = ((reached[weight] - wanted).abs() - last_bits).clamp(min=0)
        if weight in gradients:
            gradient = gradients[weight]
            gap = gap.masked_fill((gradient > 0) & (gradient < _ROUNDING * largest), 0)
        gaps.append(float(gap.double().norm()))
        moves.append(float((wanted - update.weights_before[weight]).abs().double().norm()))
    if not any(gaps):
        return 0.0
    return math.hypot(*gaps) / (math.hypot(*moves) or math.ulp(0))
