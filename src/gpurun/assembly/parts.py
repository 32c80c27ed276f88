"""Makes the model, objective, metrics and optimizer that an experiment names."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.assembly.description import ignored_label
from gpurun.contract.component import load_callable
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.experiment.experiment import BuiltIn, Code, Experiment, Plugged
from gpurun.experiment.usercode import Loader, keywords
from gpurun.training import metrics, optimizers
from gpurun.training.objective import Loss, Objective
from gpurun.training.schedules import Schedule
from gpurun.training.splits import Split


def _function(code: Code, loader: Loader, info: DataInfo, like: Tensor) -> Callable[..., Any]:
    """Something to call with two arguments: a class is made, and a function gets its options."""
    found = loader.get(code)
    if inspect.isclass(found):
        arguments = keywords(code, found, {"data": info})
        for name, parameter in inspect.signature(found).parameters.items():
            if isinstance(arguments.get(name), list) and "Tensor" in str(parameter.annotation):
                arguments[name] = torch.tensor(arguments[name], dtype=like.dtype)
        found = found(**arguments)
    elif not isinstance(found, nn.Module):
        return functools.partial(found, **keywords(code, found, {"data": info}, positional=2))
    elif code.arguments:
        raise InputError(f"{code.key}: {code.name} is already made, so it takes no options")
    if isinstance(found, nn.Module):
        if any(parameter.requires_grad for parameter in found.parameters()):
            raise InputError(
                f"{code.key}: {code.name} has parameters, which would not be trained. Move them "
                "into the model, or freeze them with requires_grad_(False)."
            )
        found.to(like.device)
    function: Callable[..., Any] = found
    return function


def make_objective(
    experiment: Experiment, loader: Loader, info: DataInfo, train: Split, like: Tensor
) -> Objective:
    """`like` has the run's device and type of float."""
    loss, model = experiment.loss, experiment.model
    if experiment.objective:
        function = _function(experiment.objective, loader, info, like)
        return Objective(task=info.task, function=function)
    if isinstance(loss, Code):
        function = _function(loss, loader, info, like)
        ignored = getattr(function, "ignore_index", ignored_label(loss))
        return Objective(
            task=info.task, loss=function, ignored=-100 if ignored is None else ignored
        )
    if loss is None:
        assert isinstance(model, Plugged) and model.entry.component.objective
        return Objective(task=info.task, function=load_callable(model.entry.component.objective))
    options = dict(loss.options)
    if wanted := options.pop("class_weights", None):
        weights = _class_weights(wanted, info, train, options)
        options["class_weights"] = weights.to(like.dtype).to(like.device)
    built_in = Loss(name=loss.name, **options)
    return Objective(task=info.task, loss=built_in, ignored=built_in.ignore_index)


def _class_weights(wanted: Any, info: DataInfo, train: Split, options: dict[str, Any]) -> Tensor:
    classes = info.outputs if info.task == "classification" else 2
    if wanted != "balanced":
        if len(wanted) != classes:
            raise InputError(f"train.loss.class_weights: {len(wanted)} numbers, {classes} classes")
        return torch.tensor(wanted, dtype=torch.float64)
    labels = train.targets.flatten().long()
    labels = labels[(labels >= 0) & (labels < classes) & (labels != options.get("ignore_index"))]
    counts = torch.bincount(labels, minlength=classes).double()
    return torch.where(counts > 0, counts.sum() / (counts.count_nonzero() * counts), 1.0)


def make_metrics(experiment: Experiment, loader: Loader, info: DataInfo) -> list[metrics.Metric]:
    labels = info.task in ("classification", "binary")
    suitable = metrics.FOR_LABELS if labels else metrics.FOR_NUMBERS
    usual = () if info.task == "other" else suitable[:1] if labels else suitable
    made = {name: metrics.built_in(name) for name in usual}
    for wanted in experiment.metrics:
        code = wanted.function
        if isinstance(code, BuiltIn):
            metric = metrics.built_in(code.name)
            if metric.name not in suitable:
                raise InputError(f"train.metrics: {code.name} does not suit a {info.task} task")
        else:
            name = re.sub(r"\W", "_", code.attribute.rpartition(".")[2])
            if name in (*made, "loss"):
                raise InputError(f"train.metrics: there is already one called {name!r}. Rename it.")
            function = _function(code, loader, info, torch.zeros(()))
            metric = metrics.Metric(name, wanted.direction, function)
        made[metric.name] = metric
    return list(made.values())


def make_optimizer(
    choice: BuiltIn | Code,
    loader: Loader,
    model: nn.Module,
    parameters: dict[str, Tensor],
    schedule: Schedule,
    fused: bool,
) -> optimizers.Optimizer:
    if isinstance(choice, BuiltIn):
        if any(getattr(module, "sparse", False) is True for module in model.modules()):
            raise InputError(
                f"optimizer: {choice.name} takes no sparse gradients. Drop sparse=True from the "
                'model, or name "torch.optim:SGD" or "torch.optim:SparseAdam".'
            )
        return optimizers.built_in(parameters, choice.options, fused, schedule)
    found = loader.get(choice)
    arguments = keywords(choice, found, {"model": model}, positional=1)
    optimizer = found(list(parameters.values()), **arguments)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optimizer: {choice.name} gave {optimizer!r:.60}, not an Optimizer")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise InputError("optimizer: LBFGS evaluates the loss several times a step; gpurun cannot")
    own = {id(parameter) for parameter in parameters.values()} | set(map(id, model.parameters()))
    if any(id(p) not in own for group in optimizer.param_groups for p in group["params"]):
        raise InputError(
            f"optimizer: {choice.name} holds parameters of another copy of the model. "
            "Build it from the parameters that it is given."
        )
    return optimizers.Adapted(parameters, optimizer)
