"""Builds the objective, and the other functions that an experiment names."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.config.experiment import Experiment
from gpurun.config.parts import Part
from gpurun.contract.component import load_callable
from gpurun.contract.data import DataInfo, Task
from gpurun.contract.errors import InputError
from gpurun.data.kinds.split import Split
from gpurun.model import losses, own_loss
from gpurun.model.building import float_type
from gpurun.model.objective import Objective


def make_function(key: str, part: Part, argument: Any, like: Tensor) -> Callable[..., Any]:
    """Builds the function at this key. `like` has the device and the float type that it gets."""
    function: Callable[..., Any] = part.build(argument, dtype=like.dtype)
    if not callable(function):
        raise InputError(f"{part.name} gave {function!r:.60}, not a function", key=key)
    if isinstance(function, nn.Module):
        if any(parameter.requires_grad for parameter in function.parameters()):
            raise InputError(
                f"{part.name} has parameters, which would not be trained. Move them into the "
                "model, or freeze them with requires_grad_(False).",
                key=key,
            )
        function.to(like.device)
    return function


def takes(name: str, function: Callable[..., Any], positional: int) -> bool:
    """Whether it has a parameter of that name, after those that every such function gets."""
    if name in getattr(function, "keywords", ()):
        return False
    called = function.forward if isinstance(function, nn.Module) else function
    try:
        parameters = list(inspect.signature(called).parameters.values())[positional:]
    except (TypeError, ValueError):
        return False
    # With a number for its default, it is an option of the user's.
    return any(p.name == name and not isinstance(p.default, int | float) for p in parameters)


def ignored_label(loss: Part | None) -> int | None:
    return loss.arguments.get("ignore_index") if loss else None


def models_objective(experiment: Experiment) -> Callable[..., Any] | None:
    """Returns the model's own objective, unless the experiment names what takes its place.

    One that has a parameter `loss` is given the experiment's loss instead.
    """
    declared = experiment.model.component.objective
    if not declared or experiment.objective:
        return None
    function = load_callable(declared)
    if experiment.loss and not takes("loss", function, positional=2):
        return None
    return function


def make_objective(
    experiment: Experiment, loss: Part | None, info: DataInfo, train: Split, device: torch.device
) -> Objective:
    """Builds the experiment's objective, or else this loss, or else the model's own objective."""
    like = torch.zeros((), dtype=float_type(experiment), device=device)
    if experiment.objective:
        function = make_function("train.objective", experiment.objective, info, like)
        return _of_function(info.task, function, train)
    if not experiment.is_scored:
        return Objective(task=info.task)
    if loss and loss.core_name == own_loss.NAME:
        return own_loss.objective(info.task, own_loss.Alignment())
    models_function = models_objective(experiment)
    if loss is None:
        assert models_function
        return _of_function(info.task, models_function, train)
    by_loss = _of_loss(experiment, loss, info, train, like)
    if not models_function:
        return by_loss
    by_function = _of_function(info.task, partial(models_function, loss=by_loss.loss), train)
    ignored = by_function.ignored if by_loss.ignored is None else by_loss.ignored
    return replace(by_function, counter=by_loss.counter, ignored=ignored)


def _of_loss(
    experiment: Experiment, loss: Part, info: DataInfo, train: Split, like: Tensor
) -> Objective:
    function = make_function("train.loss", loss, info, like)
    if isinstance(function, losses.Loss):
        ignored = function.ignore_index
        class_weights = loss.arguments.get("class_weights")
        if class_weights:
            function = losses.weighted(function, class_weights, info, train, like)
    else:
        ignored = getattr(function, "ignore_index", ignored_label(loss))
        if ignored is None:
            ignored = losses.USUAL_IGNORED_LABEL
    return Objective(
        task=info.task,
        loss=function,
        counter=losses.counter_of(function, info.task),
        ignored=ignored,
        flattens_labels=experiment.deterministic and losses.is_over_labels(function),
    )


def _of_function(task: Task, function: Callable[..., Any], train: Split) -> Objective:
    takes_rows = takes("rows", function, positional=2)
    if takes_rows and not train.has_row_numbers:
        raise InputError(
            "the objective takes `rows`, and those of a stream or of whole batches have no "
            "numbers. Give tensors, or a Dataset with a length.",
            key="dataset",
        )
    return Objective(
        task=task,
        function=function,
        takes_state=takes("state", function, positional=2),
        takes_rows=takes_rows,
        ignored=losses.USUAL_IGNORED_LABEL,
    )
