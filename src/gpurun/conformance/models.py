"""Shapes, gradients, seeding, state and device placement."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from gpurun.components.registry import discover
from gpurun.config.parts import Part
from gpurun.conformance.building import GENERATORS, Unbuilt
from gpurun.contract.component import Component, load_callable
from gpurun.contract.data import DataInfo
from gpurun.data.batches import leaves, mapped
from gpurun.model.building import check_state
from gpurun.model.first_call import try_batch
from gpurun.model.functions import takes
from gpurun.model.losses import DEFAULT_LOSSES
from gpurun.model.objective import Objective
from gpurun.store.tensors import sha256

Sample = tuple[DataInfo, Any]


def sample_of(info: DataInfo, tokens: bool = False) -> Sample:
    draw, shape = torch.Generator().manual_seed(0), (4, *info.input_shape)
    inputs = torch.rand(shape, generator=draw)
    labels = info.outputs if info.task == "classification" else 2
    targets = torch.randint(labels, (4, *info.target_shape), generator=draw)
    return info, (inputs.round().long() if tokens else inputs, targets)


def faults(build: Any, component: Component, given: Sample | None) -> Iterator[str]:
    """It gets the first two kinds of data that it runs on: few models suit them all."""
    usual = [
        sample_of(DataInfo(input_shape=(3, 32, 32), outputs=7)),
        sample_of(DataInfo(input_shape=(3,), target_shape=(1,), outputs=1, task="binary")),
        sample_of(DataInfo(input_shape=(1, 28, 28), outputs=10)),
        sample_of(DataInfo(input_shape=(12,), outputs=7), tokens=True),
    ]
    own = load_callable(component.objective) if component.objective else None
    takes_rows = bool(own and takes("rows", own, positional=2))
    errors: list[Exception] = []
    tried, registry = 0, discover()
    for info, batch in [given] if given else usual:
        try:
            name = component.loss or DEFAULT_LOSSES[info.task]
            loss = None if own else Part.with_defaults(registry, "loss", name).build(info)
            objective = Objective(task=info.task, loss=loss, function=own, takes_rows=takes_rows)
            model = build(info)
            output = try_batch(model, objective, mapped(torch.clone, batch)).output
        except Exception as error:
            errors.append(error)
            continue
        if not own and info.task == "classification" and output.shape[1] != info.outputs:
            yield f"it gives {output.shape[1]} outputs where data.outputs is {info.outputs}"
        else:
            yield from _in_training(partial(build, info), objective, batch)
        if (tried := tried + 1) == 2:
            break
    if not tried:
        raise next((error for error in errors if not isinstance(error, Unbuilt)), errors[0])


def _in_training(build: Any, objective: Objective, batch: Any) -> Iterator[str]:
    def score(model: nn.Module, training: bool, device: str = "cpu") -> Tensor:
        GENERATORS.seed(3)
        data = mapped(lambda tensor: tensor.to(device, copy=True), batch)
        return objective(model.train(training), data).scalars["loss"]

    model, twin, other = build(), build(), build(seed=2)
    for each in (model, twin, other):
        score(each, False)  # Gives lazy layers their shapes.
    check_state(model)
    loss, twin_loss = score(model, True), score(twin, True)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not loss.isfinite():
        yield "its loss is not finite"
        return
    if loss != twin_loss or sha256(model.state_dict()) != sha256(twin.state_dict()):
        yield "one seed gives two results: draw from the global generators, which gpurun seeds"
        return
    if loss.requires_grad:
        loss.backward()
    gradients = {name: p.grad.to_dense() for name, p in trained.items() if p.grad is not None}
    if trained and not gradients:
        yield "no gradient reaches its parameters"
    if broken := [name for name, gradient in gradients.items() if not gradient.isfinite().all()]:
        yield f"the gradient of {broken[0]} is not finite"
    other.load_state_dict(model.state_dict())
    if not torch.allclose(score(model, False), score(other, False), 1e-5, 1e-7, equal_nan=True):
        yield "its state_dict does not restore it: keep tensors as parameters or buffers"
    twin.to("meta")
    try:
        with _OneDevice():  # type: ignore[no-untyped-call]
            score(twin, True, "meta")
    except _Misplaced as operation:
        yield (
            f"on a GPU, {operation} would get a tensor left on the CPU: register it as a buffer, "
            "or make it with device=x.device"
        )
    except (RuntimeError, NotImplementedError):
        pass  # The meta device has no values, so it cannot follow code that reads them.


class _Misplaced(Exception):
    pass


class _OneDevice(TorchDispatchMode):
    """The meta device alone lets a CPU tensor into some operations."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        devices = {tensor.device for tensor in leaves([args, kwargs]) if tensor.ndim}
        may_mix = name in ("copy_", "index", "index_put", "index_put_") or "pack" in name
        if len(devices) > 1 and not may_mix:
            raise _Misplaced(name)
        return func(*args, **kwargs or {})
