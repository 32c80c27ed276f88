"""Builds a run's metrics: the task's usual ones, and those that the experiment names."""

import re

import torch

from gpurun.components.registry import Registry
from gpurun.config.experiment import Experiment
from gpurun.config.parts import Part
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.evaluation.metrics import DEFAULT_METRICS, Metric
from gpurun.model.functions import make_function


def make_metrics(experiment: Experiment, registry: Registry, info: DataInfo) -> list[Metric]:
    usual = [Part.with_defaults(registry, "metric", name) for name in DEFAULT_METRICS[info.task]]
    metrics: dict[str, Metric] = {}
    for part in (*usual, *experiment.metrics):
        name = _recorded_name(part, registry)
        repeats_a_built_in = part.core_name and name in metrics and not metrics[name].function
        if name in (*metrics, "loss") and not repeats_a_built_in:
            problem = f"there is already one called {name!r}. Rename it."
            raise InputError(problem, key="train.metrics")
        # A built-in is built too, since that checks that it suits the task.
        built = make_function("train.metrics", part, info, torch.zeros(()))
        function = None if part.core_name else built
        metrics[name] = Metric(name, part.component.direction, function, part in experiment.metrics)
    return list(metrics.values())


def _recorded_name(part: Part, registry: Registry) -> str:
    if part.code:
        name = part.code.attribute.rpartition(".")[2]
    elif part.entry in registry.displaced:
        # A plugin's namesake of a built-in is recorded under its full name.
        name = part.name
    else:
        name = part.component.name
    return re.sub(r"\W", "_", name)
