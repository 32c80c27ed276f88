"""Builds a component and tries it as a run would. Downloads nothing, and needs no GPU."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gpurun.components.registry import Entry, discover
from gpurun.config import defaults
from gpurun.config.parts import Part
from gpurun.config.resolve import resolve
from gpurun.config.source import Source, open_source
from gpurun.conformance import models, others, training_parts
from gpurun.conformance.building import GENERATORS, Unbuilt, built, checked_options
from gpurun.contract.component import Component, load_callable, takes_context
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import Error
from gpurun.data.kept_files import KeptFiles

# Those whose build gets more than its options.
_TAKES_AN_ARGUMENT = ("model", "dataset", "loss", "metric", "optimizer", "scheduler")


def faults(
    kind: str,
    component: Component,
    options: Mapping[str, Any] | None,
    sample: models.Sample | None = None,
    experiment: Source | None = None,
) -> list[str]:
    """With `options` None, what cannot be built from its defaults is not a fault.

    Nor is a tracker or a callback started then, since it may post to a service.
    """
    found: list[str] = []
    with GENERATORS.preserved(), torch.enable_grad():
        try:
            found.extend(_declaration(kind, component))
            checked = checked_options(component, options or {})
            part = Part(component.name, Entry(kind, component, "", ""), checked)
            build = partial(built, part)
            match kind:
                case "model":
                    _check_defaults(part)
                    found.extend(models.faults(partial(_model, part), component, sample))
                case "dataset":
                    found.extend(others.dataset_faults(build))
                case "loss":
                    found.extend(training_parts.loss_faults(build, sample))
                case "metric":
                    found.extend(training_parts.metric_faults(build, component, sample))
                case "optimizer":
                    found.extend(training_parts.optimizer_faults(build))
                case "scheduler":
                    found.extend(training_parts.scheduler_faults(build))
                case "backend":
                    found.extend(others.backend_faults(build(), component.name))
                case "executor":
                    found.extend(others.executor_faults(build()))
                case _ if options is None:
                    build()
                case "tracker":
                    others.track_a_run(build())
                case "callback":
                    build()
                    found.extend(training_parts.callback_faults(part, experiment))
        except Unbuilt as reason:
            if options is not None:
                found.append(f"it could not be built: {reason}")
        except (Exception, SystemExit) as error:
            found.append(f"{type(error).__name__}: {error}")
    return list(dict.fromkeys(found))


def _model(part: Part, data: DataInfo, seed: int = 1) -> Any:
    with KeptFiles("model").context(seed) as context:
        return built(part, data, seed=seed, **part.asks_for(replace(context, offline=True)))


def _check_defaults(part: Part) -> None:
    if not part.component.defaults:
        return
    try:
        declared = defaults.declared_by(part)
    except Error as error:
        raise Unbuilt(error) from error
    # Which data set they are for is not known.
    document = {"train": {}, **declared, "model": "net:Net", "dataset": "data:Data"}
    resolve(replace(open_source(document), label="its defaults"), discover())


def _declaration(kind: str, component: Component) -> Iterator[str]:
    for field in ("build", "objective", "prepare", "read", "prefetch"):
        if target := getattr(component, field):
            count = 1 if field == "build" and kind not in _TAKES_AN_ARGUMENT else 2
            signature = inspect.signature(load_callable(target))
            takes_model = kind == "optimizer" and "model" in signature.parameters
            more = {"model": None} if takes_model else {}
            if (field == "read" or kind == "model") and takes_context(load_callable(target)):
                more["context"] = None
            if field == "objective":
                more |= dict.fromkeys({"rows", "state"} & {*list(signature.parameters)[2:]})
            try:
                signature.bind(*range(count), **more)
            except TypeError:
                yield f"its {field} cannot be called with {count} positional arguments"
    if component.loss and not discover().named(component.loss, "loss"):
        known = (entry.component.name for entry in discover().of_kind("loss"))
        yield f"its loss {component.loss!r} is none of {', '.join(known)}"
    if component.options.model_config.get("extra") != "forbid":
        yield "its options accept unknown keys, so a misspelt one would go unnoticed"
    component.options.model_json_schema()
