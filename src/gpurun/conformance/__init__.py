"""Builds a component and tries it as a run would. Downloads nothing, and needs no GPU."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gpurun.components.registry import Entry, discover, load_command
from gpurun.config import defaults
from gpurun.config.files import open_source, open_variants
from gpurun.config.layers import BY_STEPS
from gpurun.config.part_tables import PartChecker
from gpurun.config.parts import Part
from gpurun.config.resolve import resolve
from gpurun.config.source import Source
from gpurun.conformance import models, others, training_parts
from gpurun.conformance.building import GENERATORS, Unbuilt, build_part, checked_options
from gpurun.contract.component import Component, load_callable, takes_context
from gpurun.contract.errors import Error
from gpurun.studies.sweep.grid import make_grid

# Those whose build gets more than its options.
_TAKES_AN_ARGUMENT = ("model", "dataset", "loss", "metric", "optimizer", "scheduler")
# The fields of a Component that name a function.
_FUNCTIONS = ("build", "objective", "prepare", "read", "prefetch")


def faults(
    kind: str,
    component: Component,
    options: Mapping[str, Any] | None,
    sample: models.Sample | None = None,
    experiment: Source | None = None,
    exports: Sequence[str] = (),
) -> list[str]:
    """Checks a component, and returns what is wrong with it.

    With `options` None, what cannot be built from its defaults is not a fault. Nor is a tracker or
    a callback started then, since it may post to a service. A model must export to the formats
    whose suffixes are in `exports`.
    """
    found: list[str] = []
    with GENERATORS.preserved(), torch.enable_grad():
        try:
            found.extend(_declaration_faults(kind, component))
            checked = checked_options(component, options or {})
            part = Part(component.name, Entry(kind, component, "", ""), checked)
            may_start = options is not None
            found.extend(_faults_in_use(part, sample, experiment, exports, may_start))
        except Unbuilt as reason:
            if options is not None:
                found.append(f"it could not be built: {reason}")
        except (Exception, SystemExit) as error:
            found.append(f"{type(error).__name__}: {error}")
    return list(dict.fromkeys(found))


def _faults_in_use(
    part: Part,
    sample: models.Sample | None,
    experiment: Source | None,
    exports: Sequence[str],
    may_start: bool,
) -> Iterable[str]:
    """Builds the part, and runs the checks for its kind."""
    component = part.component
    build = partial(build_part, part)
    match part.entry.kind:
        case "model":
            _check_defaults(part)
            return models.faults(part, sample, exports)
        case "dataset":
            return others.dataset_faults(build)
        case "loss":
            return training_parts.loss_faults(build, sample)
        case "metric":
            return training_parts.metric_faults(build, component, sample)
        case "optimizer":
            return training_parts.optimizer_faults(build)
        case "scheduler":
            return training_parts.scheduler_faults(build)
        case "backend":
            return others.backend_faults(build(), component.name)
        case "executor":
            return others.executor_faults(build())
        case "experiment":
            _check_experiment(part.entry.file)
        case "command":
            load_command(part.entry)
        case _ if not may_start:
            build()
        case "tracker":
            others.track_a_run(build())
        case "callback":
            build()
            return training_parts.callback_faults(part, experiment)
    return ()


def _check_experiment(file: Path) -> None:
    """Raises an error unless each of the file's variants and settings resolves."""
    registry = discover()
    for variant in open_variants([file]):
        grid = make_grid(variant, {}, registry)
        for source in map(grid.source_for, grid.to_check()):
            model = PartChecker(source, registry).part(
                "model", "model", source.merged().get("model")
            )
            if model:
                # A library that the model lacks is no fault of the file's.
                _check_defaults(model)
            resolve(source, registry)


def _check_defaults(part: Part) -> None:
    """Raises an error if the settings that a model brings are not a valid experiment."""
    if not part.component.defaults:
        return
    try:
        declared = defaults.declared_by(part)
    except Error as error:
        raise Unbuilt(error) from error
    train = declared.get("train", {})
    for step_key, epoch_key in BY_STEPS.items():
        # A model may give both, and a file may not.
        if step_key in train:
            train.pop(epoch_key, None)
    # Which data set they are for is not known.
    document = {"train": {}, **declared, "model": "net:Net", "dataset": "data:Data"}
    resolve(replace(open_source(document), label="its defaults"), discover())


def _declaration_faults(kind: str, component: Component) -> Iterator[str]:
    """Checks what the component declares, without building it."""
    for field in _FUNCTIONS:
        target = getattr(component, field)
        if target and kind != "command":
            yield from _signature_faults(kind, field, load_callable(target))
    if component.loss and not discover().named(component.loss, "loss"):
        known = (entry.component.name for entry in discover().of_kind("loss"))
        yield f"its loss {component.loss!r} is none of {', '.join(known)}"
    if component.options.model_config.get("extra") != "forbid":
        yield "its options accept unknown keys, so a misspelt one would go unnoticed"
    component.options.model_json_schema()


def _signature_faults(kind: str, field: str, function: Any) -> Iterator[str]:
    """Checks that one of the component's functions takes the arguments that a run would give."""
    count = 2
    if field == "build" and kind not in _TAKES_AN_ARGUMENT:
        count = 1
    signature = inspect.signature(function)
    keywords = []
    if kind == "optimizer" and "model" in signature.parameters:
        keywords.append("model")
    if (field == "read" or kind == "model") and takes_context(function):
        keywords.append("context")
    if field == "objective":
        after_the_batch = list(signature.parameters)[2:]
        keywords += [name for name in ("rows", "state") if name in after_the_batch]
    try:
        signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        yield f"its {field} cannot be called with {count} positional arguments"
