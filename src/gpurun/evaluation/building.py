"""Builds a run's metrics: the task's usual ones, and those that the experiment names."""

import re
from collections.abc import Sequence

import torch

from gpurun.components.registry import Registry
from gpurun.config.experiment import Experiment
from gpurun.config.parts import Part
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.data.kinds.split import Split
from gpurun.data.labels import has_one_label_a_row
from gpurun.evaluation.metrics import BY_CLASS, DEFAULT_METRICS, Metric
from gpurun.model.functions import make_function
from gpurun.model.objective import Objective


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


def needed_classes(
    metrics: Sequence[Metric], train: Split, info: DataInfo, objective: Objective
) -> dict[int, str]:
    """Names the classes or labels that a mean over them needs: those with two training rows.

    A rarer one could not be in every split, and would leave the metric undefined for good.
    """
    if not any(metric.name in BY_CLASS and not metric.function for metric in metrics):
        return {}
    if info.task == "multi-label":
        counts = (train.targets.reshape(-1, info.outputs) > 0).sum(0)
    elif info.task == "classification" and (objective.loss or has_one_label_a_row(info)):
        labels = train.targets.flatten().long()
        counts = torch.bincount(labels[(labels >= 0) & (labels != objective.ignored)])
    else:
        return {}
    names = info.classes or ()
    kind = "label" if info.task == "multi-label" else "class"
    needed = {}
    for label in (counts[: info.outputs] > 1).nonzero().flatten().tolist():
        name = names[label] if label < len(names) else label
        needed[label] = f"the {kind} {name!r}"
    return needed


def _recorded_name(part: Part, registry: Registry) -> str:
    if part.code:
        name = part.code.attribute.rpartition(".")[2]
    elif part.entry in registry.displaced:
        # A plugin's namesake of a built-in is recorded under its full name.
        name = part.name
    else:
        name = part.component.name
    return re.sub(r"\W", "_", name)
