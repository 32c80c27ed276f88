"""Builds the objective, metrics and callbacks, and checks what comes back."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.callbacks.dispatch import HOOKS, Named, overrides
from gpurun.components.registry import Registry
from gpurun.config.experiment import Experiment
from gpurun.config.parts import Part
from gpurun.contract.callback import Callback
from gpurun.contract.component import load_callable
from gpurun.contract.data import DataInfo, Task
from gpurun.contract.errors import InputError, suggest
from gpurun.data.splits import Split
from gpurun.evaluation.metrics import DEFAULT_METRICS, Metric
from gpurun.model import losses
from gpurun.model.objective import Objective
from gpurun.setup.task import ignored_label

# The label that torch's losses skip unless told otherwise.
_PADDING = -100


def make_function(key: str, part: Part, argument: Any, like: Tensor) -> Callable[..., Any]:
    """`like` has the device and the type of float that the function will get."""
    function: Callable[..., Any] = part.build(argument, dtype=like.dtype)
    if not callable(function):
        raise InputError(f"{part.name} gave {function!r:.60}, not a function", key=key)
    if isinstance(function, nn.Module):
        if any(parameter.requires_grad for parameter in function.parameters()):
            raise InputError(
                f"{part.name} has parameters, which would not be trained. Move them "
                "into the model, or freeze them with requires_grad_(False).",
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


def make_objective(experiment: Experiment, info: DataInfo, train: Split, like: Tensor) -> Objective:
    part, task = experiment.loss, info.task
    if experiment.objective:
        function = make_function("train.objective", experiment.objective, info, like)
        return _of_function(task, function, train)
    if not experiment.is_scored:
        return Objective(task=task)
    if part is None:
        assert experiment.model.component.objective
        return _of_function(task, load_callable(experiment.model.component.objective), train)
    loss = make_function("train.loss", part, info, like)
    if not isinstance(loss, losses.Loss):
        ignored = getattr(loss, "ignore_index", ignored_label(part))
        return Objective(task=task, loss=loss, ignored=_PADDING if ignored is None else ignored)
    if weights := part.arguments.get("class_weights"):
        loss = losses.weighted(loss, weights, info, train, like)
    return Objective(task=task, loss=loss, ignored=loss.ignore_index)


def _of_function(task: Task, function: Callable[..., Any], train: Split) -> Objective:
    takes_state, takes_rows = (takes(name, function, positional=2) for name in ("state", "rows"))
    if takes_rows and not train.finds_rows:
        raise InputError(
            "the objective takes `rows`, and those of a stream or of whole batches have "
            "no numbers. Give tensors, or a Dataset with a length.",
            key="dataset",
        )
    return Objective(
        task=task,
        function=function,
        takes_state=takes_state,
        takes_rows=takes_rows,
        ignored=_PADDING,
    )


def make_metrics(experiment: Experiment, registry: Registry, info: DataInfo) -> list[Metric]:
    usual = [Part.with_defaults(registry, "metric", name) for name in DEFAULT_METRICS[info.task]]
    made: dict[str, Metric] = {}
    for part in (*usual, *experiment.metrics):
        # A plugin's namesake of a built-in is recorded under its full name.
        name = part.name if part.entry in registry.displaced else part.component.name
        name = re.sub(r"\W", "_", part.code.attribute.rpartition(".")[2] if part.code else name)
        is_repeated_core_metric = part.core_name and name in made and not made[name].function
        if name in (*made, "loss") and not is_repeated_core_metric:
            raise InputError(
                f"there is already one called {name!r}. Rename it.", key="train.metrics"
            )
        function = make_function("train.metrics", part, info, torch.zeros(()))
        own = None if part.core_name else function
        made[name] = Metric(name, part.component.direction, own, part in experiment.metrics)
    return list(made.values())


def make_callback(part: Part, warn: Callable[[str], None]) -> Named:
    callback = part.build()
    if not isinstance(callback, Callback):
        raise InputError(
            f"{part.name} gave {callback!r:.60}, not a gpurun.Callback", key="callbacks"
        )
    if overrides(callback, "state_dict") != overrides(callback, "load_state_dict"):
        raise InputError(f"{part.name} needs both state_dict and load_state_dict", key="callbacks")
    for name in dir(type(callback)):
        if name.startswith("on_") and name not in HOOKS:
            warn(f"gpurun never calls {name} of the callback {part.name}. {suggest(name, HOOKS)}")
    return Named(part.name, callback, is_users=bool(part.code))
