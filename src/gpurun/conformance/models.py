"""The checks of models: shapes, gradients, seeding, state and device placement."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from gpurun.components.registry import Registry, discover
from gpurun.config.parts import Part
from gpurun.conformance import reloading
from gpurun.conformance.building import GENERATORS, build_part, most_telling
from gpurun.contract.component import Component, load_callable
from gpurun.contract.data import DataInfo
from gpurun.data.batches import leaves, mapped
from gpurun.data.kept_files import KeptFiles
from gpurun.model.building import check_state
from gpurun.model.first_call import try_batch
from gpurun.model.functions import takes
from gpurun.model.losses import DEFAULT_LOSSES
from gpurun.model.objective import Objective
from gpurun.store.tensors import sha256

Sample = tuple[DataInfo, Any]
"""A kind of data, and one batch of it."""


def sample_of(info: DataInfo, tokens: bool = False) -> Sample:
    """Makes up a batch of four rows. With `tokens`, its inputs are whole numbers."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.rand((4, *info.input_shape), generator=generator)
    if tokens:
        inputs = inputs.round().long()
    classes = info.outputs if info.task == "classification" else 2
    targets = torch.randint(classes, (4, *info.target_shape), generator=generator)
    return info, (inputs, targets)


def _usual_samples() -> list[Sample]:
    return [
        sample_of(DataInfo(input_shape=(3, 32, 32), outputs=7)),
        sample_of(DataInfo(input_shape=(3,), target_shape=(1,), outputs=1, task="binary")),
        sample_of(DataInfo(input_shape=(1, 28, 28), outputs=10)),
        sample_of(DataInfo(input_shape=(12,), outputs=7), tokens=True),
    ]


def faults(part: Part, given: Sample | None, exports: Sequence[str]) -> list[str]:
    """Checks a model on the given sample, or on the first two usual ones that it runs on.

    Few models suit them all. A model without a fault is then reloaded, and exported to the formats
    with these suffixes.
    """
    component = part.component
    build = partial(_build, part)
    samples = [given] if given else _usual_samples()
    function = None
    if component.objective:
        function = load_callable(component.objective)
    registry = discover()
    errors: list[Exception] = []
    found: list[str] = []
    checked = []
    for info, batch in samples:
        try:
            objective = _objective(component, function, info, registry)
            model = build(info)
            output = try_batch(model, objective, mapped(torch.clone, batch)).output
        except Exception as error:
            errors.append(error)
            continue
        if not function and info.task == "classification" and output.shape[1] != info.outputs:
            found.append(f"it gives {output.shape[1]} outputs where data.outputs is {info.outputs}")
        else:
            found += _training_faults(partial(build, info), objective, batch)
        trains = any(weight.requires_grad for weight in model.parameters())
        checked.append((info, batch, trains))
        if len(checked) == 2:
            break
    if not checked:
        raise most_telling(errors)
    return found or reloading.faults(part, *checked[0], exports)


def _build(part: Part, data: DataInfo, seed: int = 1) -> Any:
    with KeptFiles("model").context(seed) as context:
        offered = part.asks_for(replace(context, offline=True))
        return build_part(part, data, seed=seed, **offered)


def _objective(
    component: Component, function: Any, info: DataInfo, registry: Registry
) -> Objective:
    """Builds the objective from the model's own function, or else from its loss."""
    if function:
        return Objective(
            task=info.task,
            function=function,
            takes_state=takes("state", function, positional=2),
            takes_rows=takes("rows", function, positional=2),
        )
    name = component.loss or DEFAULT_LOSSES[info.task]
    loss = Part.with_defaults(registry, "loss", name).build(info)
    return Objective(task=info.task, loss=loss)


def _loss_of(
    objective: Objective, batch: Any, model: nn.Module, *, training: bool, device: str = "cpu"
) -> Tensor:
    """Scores a copy of the batch, always under the same seed."""
    GENERATORS.seed(3)
    data = mapped(lambda tensor: tensor.to(device, copy=True), batch)
    return objective(model.train(training), data).scalars["loss"]


def _training_faults(build: Any, objective: Objective, batch: Any) -> Iterator[str]:
    """Compares the model with a twin of the same seed, and restores it into one of another."""
    loss_of = partial(_loss_of, objective, batch)
    model = build()
    twin = build()
    other = build(seed=2)
    for each in (model, twin, other):
        loss_of(each, training=False)  # Gives lazy layers their shapes.
    check_state(model)

    loss = loss_of(model, training=True)
    twin_loss = loss_of(twin, training=True)
    if not loss.isfinite():
        yield "its loss is not finite"
        return
    if loss != twin_loss or sha256(model.state_dict()) != sha256(twin.state_dict()):
        yield "one seed gives two results: draw from the global generators, which gpurun seeds"
        return
    yield from _gradient_faults(model, loss)

    other.load_state_dict(model.state_dict())
    expected = loss_of(model, training=False)
    restored = loss_of(other, training=False)
    if not torch.allclose(expected, restored, rtol=1e-5, atol=1e-7, equal_nan=True):
        yield "its state_dict does not restore it: keep tensors as parameters or buffers"
    yield from _placement_faults(twin, objective, batch)


def _gradient_faults(model: nn.Module, loss: Tensor) -> Iterator[str]:
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if loss.requires_grad:
        loss.backward()
    gradients = {name: weight.grad for name, weight in trained.items() if weight.grad is not None}
    if trained and not gradients:
        yield "no gradient reaches its parameters"
    for name, gradient in gradients.items():
        if not gradient.to_dense().isfinite().all():
            yield f"the gradient of {name} is not finite"
            return


def _placement_faults(model: nn.Module, objective: Objective, batch: Any) -> Iterator[str]:
    """Moves the model to the meta device, which stands in for a GPU, and runs it there."""
    model.to("meta")
    try:
        with _OneDevice():  # type: ignore[no-untyped-call]
            _loss_of(objective, batch, model, training=True, device="meta")
    except _Misplaced as operation:
        yield (
            f"on a GPU, {operation} would get a tensor left on the CPU: register it as a buffer, "
            "or make it with device=x.device"
        )
    except (RuntimeError, NotImplementedError):
        pass  # The meta device has no values, so it cannot follow code that reads them.


class _Misplaced(Exception):
    """An operation, which the message names, got tensors on two devices."""


class _OneDevice(TorchDispatchMode):
    """Refuses to mix devices. The meta device alone lets a CPU tensor into some operations."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        devices = {tensor.device for tensor in leaves([args, kwargs]) if tensor.ndim}
        may_mix = name in ("copy_", "index", "index_put", "index_put_") or "pack" in name
        if len(devices) > 1 and not may_mix:
            raise _Misplaced(name)
        return func(*args, **kwargs or {})
