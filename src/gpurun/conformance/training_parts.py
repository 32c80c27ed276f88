"""The checks of losses, metrics, optimizers, schedulers and callbacks."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpurun.components.registry import Registry, discover
from gpurun.config.experiment import Experiment
from gpurun.config.files import open_source
from gpurun.config.parts import Part
from gpurun.config.resolve import resolve
from gpurun.config.source import Source
from gpurun.conformance.building import most_telling
from gpurun.conformance.models import Sample, sample_of
from gpurun.contract.component import Component
from gpurun.contract.data import DataInfo
from gpurun.data.batches import mapped, split_batch
from gpurun.model.decoding import align
from gpurun.optim.schedules import Plan
from gpurun.optim.torch_optimizers import Adapted
from gpurun.process.context import RunContext
from gpurun.runtime.runtime import open_runtime
from gpurun.store.checkpoints import digest, pack, unpack
from gpurun.store.tensors import sha256
from gpurun.studies import device_check
from gpurun.training.build import build as build_training
from gpurun.training.loop import final_weights, fit
from gpurun.training.training import Training

_USUAL_DATA = (
    DataInfo(input_shape=(3,), outputs=7),
    DataInfo(input_shape=(3,), target_shape=(1,), outputs=1, task="regression"),
    DataInfo(input_shape=(3,), target_shape=(1,), outputs=1, task="binary"),
)
_SMALL_RUN = {
    "model": f"{device_check.__name__}:mlp",
    "dataset": f"{device_check.__name__}:rows",
    "train": {"epochs": 4, "validation": 0.25},
}


def _first_answer(build: Any, given: Sample | None) -> tuple[Any, Tensor]:
    """Calls a loss or a metric on the first kind of data that it takes.

    Returns its answer, and the made-up outputs that it got.
    """
    if given:
        samples = [given]
    else:
        samples = [sample_of(info) for info in _USUAL_DATA]
    errors = []
    for info, batch in samples:
        _, target = split_batch(batch)
        shape = target.shape
        if info.task == "classification":
            shape = (len(target), info.outputs, *target.shape[1:])
        outputs = torch.rand(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
        try:
            function = build(info)
            return function(outputs, align(info.task, outputs, target)), outputs
        except Exception as error:
            errors.append(error)
    raise most_telling(errors)


def loss_faults(build: Any, given: Sample | None) -> Iterator[str]:
    loss, outputs = _first_answer(build, given)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        yield "it must return a tensor with one number, the batch's mean"
    elif not loss.requires_grad:
        yield "no gradient reaches the model's output"
    elif not (loss.isfinite() and torch.autograd.grad(loss, outputs)[0].isfinite().all()):
        yield "it or its gradient is not finite"


def metric_faults(build: Any, component: Component, given: Sample | None) -> Iterator[str]:
    if not component.direction:
        yield 'it has no direction: set direction="max" or "min"'

    def detached(info: DataInfo) -> Callable[[Tensor, Tensor], Any]:
        metric = build(info)
        return lambda outputs, targets: metric(outputs.detach(), targets)

    value, _ = _first_answer(detached, given)
    try:
        float(value)
    except (TypeError, ValueError, RuntimeError):
        yield f"it must return one number, not {value!r:.60}"


def optimizer_faults(build: Any) -> Iterator[str]:
    """Checks that the optimizer descends, and that it resumes exactly."""
    straight = _descend(build, stretches=[8])
    if not straight.isfinite().all() or straight.norm() >= _descend(build, stretches=[]).norm():
        yield "its steps do not lower a sum of squares"
    elif not torch.equal(straight, _descend(build, stretches=[4, 4])):
        yield "it does not resume exactly: keep what changes in `state` or `param_groups`"


def _descend(build: Any, stretches: list[int]) -> Tensor:
    """Lowers a weight's sum of squares, with a new optimizer restored for each stretch of steps."""
    model = nn.Linear(4, 3, bias=False)
    weight = nn.Parameter(torch.linspace(1, 2, 12).view(3, 4))
    model.weight = weight
    state = None
    for steps in stretches:
        optimizer = Adapted({"weight": weight}, build([weight], model=model))
        if state:
            optimizer.load_state_dict(state)
        for step in range(steps):
            torch.default_generator.manual_seed(step % 4)
            weight.grad = 2 * weight.detach()
            optimizer.step({})
        state = optimizer.state_dict()
    return weight.detach()


def scheduler_faults(build: Any) -> Iterator[str]:
    """Checks that the learning rates are valid, and the same when asked for backwards."""
    plan = Plan(total_steps=100, steps_per_epoch=10)
    schedule = build(plan)
    fresh_schedule = build(plan)
    steps = range(plan.total_steps)
    rates = [schedule(step, 0.1) for step in steps]
    for step, rate in enumerate(rates):
        if not 0 <= rate < math.inf:
            yield f"it gives the rate {rate!r} for step {step}"
            return
    backwards = [fresh_schedule(step, 0.1) for step in reversed(steps)]
    if backwards != rates[::-1]:
        yield "it does not resume exactly: the rate must depend on `step` and `base` alone"


def callback_faults(part: Part, source: Source | None) -> Iterator[str]:
    """Trains with the callback, then resumes from halfway, then trains without one that reads."""
    source = source or open_source(_SMALL_RUN)
    source = source.overridden({"device": "cpu", "train.engine": "eager"})
    registry = discover()
    without = replace(resolve(source, registry), callbacks=())
    experiment = replace(without, callbacks=(part,))
    with _training_of(experiment, registry) as training:
        reads_only = not training.callbacks.may_change_the_model
        _train(training, steps=training.total_steps // 2 + 1)
        halfway = _checkpoint(training)
        ending = _finish(training)
        steps = training.progress.step
    with _training_of(experiment, registry) as training:
        training.load_state_dict(halfway)
        if _finish(training) != ending:
            yield (
                "it does not resume exactly: keep what changes in state_dict, and do not "
                "reset it in on_start"
            )
    if reads_only:
        with _training_of(without, registry) as training:
            _train(training, steps)
            if sha256(training.learner.model.state_dict()) != ending.weights:
                yield "it sets reads_only, and changes the training"


@contextmanager
def _training_of(experiment: Experiment, registry: Registry) -> Iterator[Training]:
    context = RunContext(registry=registry, runs_dir=Path("runs"))
    with open_runtime(experiment, context) as runtime:
        yield build_training(experiment, runtime)


def _train(training: Training, steps: int | None = None) -> None:
    """Trains for so many steps, or to the end."""
    for _ in islice(fit(training), steps):
        pass


def _checkpoint(training: Training) -> Any:
    """Copies the training's state, as a checkpoint would give it back."""
    tensors, values = pack(training.state_dict())
    copies = mapped(lambda tensor: tensor.detach().clone(), tensors)
    return unpack(copies, values)


class _Ending(NamedTuple):
    """Digests of how a training has ended."""

    weights: str
    """After the last step."""
    from_callback: str
    """Of the callback's state, and of the final weights, which it may have replaced."""


def _finish(training: Training) -> _Ending:
    _train(training)
    model = training.learner.model
    weights = sha256(model.state_dict())
    states = [saved["state"] for saved in training.callbacks.state_dict()["states"]]
    with final_weights(training):
        from_callback = digest({"states": states, "final": sha256(model.state_dict())})
    training.callbacks.raise_failure()
    return _Ending(weights, from_callback)
