"""The checks of losses, metrics, optimizers, schedulers and callbacks."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.components.registry import Registry, discover
from gpurun.config.experiment import Experiment
from gpurun.config.parts import Part
from gpurun.config.resolve import resolve
from gpurun.config.source import Source, open_source
from gpurun.conformance.building import Unbuilt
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
    """A loss's or a metric's answer on the first kind of data that it takes, and the outputs."""
    errors = []
    for info, batch in [given] if given else map(sample_of, _USUAL_DATA):
        target = split_batch(batch)[1]
        labels = (len(target), info.outputs, *target.shape[1:])
        shape = labels if info.task == "classification" else target.shape
        outputs = torch.rand(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
        try:
            return build(info)(outputs, align(info.task, outputs, target)), outputs
        except Exception as error:
            errors.append(error)
    raise next((error for error in errors if not isinstance(error, Unbuilt)), errors[0])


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

    value = _first_answer(detached, given)[0]
    try:
        float(value)
    except (TypeError, ValueError, RuntimeError):
        yield f"it must return one number, not {value!r:.60}"


def optimizer_faults(build: Any) -> Iterator[str]:
    def weight_after(*stretches: int) -> Tensor:
        """Of a small descent, with a new optimizer restored for each stretch of steps."""
        model, state = nn.Linear(4, 3, bias=False), None
        model.weight = weight = nn.Parameter(torch.linspace(1, 2, 12).view(3, 4))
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

    straight = weight_after(8)
    if not straight.isfinite().all() or straight.norm() >= weight_after().norm():
        yield "its steps do not lower a sum of squares"
    elif not torch.equal(straight, weight_after(4, 4)):
        yield "it does not resume exactly: keep what changes in `state` or `param_groups`"


def scheduler_faults(build: Any) -> Iterator[str]:
    plan = Plan(total_steps=100, steps_per_epoch=10)
    steps, rate, fresh = range(plan.total_steps), build(plan), build(plan)
    rates = [rate(step, 0.1) for step in steps]
    if wrong := [(s, r) for s, r in zip(steps, rates, strict=True) if not 0 <= r < math.inf]:
        yield "it gives the rate {1!r} for step {0}".format(*wrong[0])
    elif rates[::-1] != [fresh(step, 0.1) for step in reversed(steps)]:
        yield "it does not resume exactly: the rate must depend on `step` and `base` alone"


def callback_faults(part: Part, source: Source | None) -> Iterator[str]:
    source, registry = source or open_source(_SMALL_RUN), discover()
    source = source.overridden({"device": "cpu", "train.engine": "eager"})
    without = replace(resolve(source, registry), callbacks=())
    experiment = replace(without, callbacks=(part,))
    with _built(experiment, registry) as training:
        reads_only = not training.callbacks.may_change_the_model
        for _ in islice(fit(training), training.total_steps // 2 + 1):
            pass
        tensors, values = pack(training.state_dict())
        midway = unpack(mapped(lambda tensor: tensor.detach().clone(), tensors), values)
        weights, state = _ending(training)
        steps = training.progress.step
    with _built(experiment, registry) as training:
        training.load_state_dict(midway)
        if _ending(training) != (weights, state):
            yield (
                "it does not resume exactly: keep what changes in state_dict, and do not "
                "reset it in on_start"
            )
    if reads_only:
        with _built(without, registry) as training:
            for _ in islice(fit(training), steps):
                pass
            if sha256(training.learner.model.state_dict()) != weights:
                yield "it sets reads_only, and changes the training"


@contextmanager
def _built(experiment: Experiment, registry: Registry) -> Iterator[Training]:
    with open_runtime(experiment, RunContext(registry=registry, runs_dir=Path("runs"))) as runtime:
        yield build_training(experiment, runtime)


def _ending(training: Training) -> tuple[str, str]:
    """Trains on. The digests of the last step's weights, and of all that the callback gives."""
    for _ in fit(training):
        pass
    weights, model = sha256(training.learner.model.state_dict()), training.learner.model
    kept = [saved["state"] for saved in training.callbacks.state_dict()["states"]]
    with final_weights(training):
        given = digest({"kept": kept, "final": sha256(model.state_dict())})
    training.callbacks.raise_failure()
    return weights, given
