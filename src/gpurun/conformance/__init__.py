"""Builds a component and tries it as a run would. Downloads nothing, and needs no GPU."""

import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from gpurun.conformance import models, others
from gpurun.conformance.building import GENERATORS, Unbuilt, built, checked_options
from gpurun.contract.component import Component, load_callable
from gpurun.experiment.settings import LOSSES


def faults(
    kind: str,
    component: Component,
    options: Mapping[str, Any] | None,
    sample: models.Sample | None = None,
) -> list[str]:
    """With `options` None, what cannot be built from its defaults is not a fault."""
    found: list[str] = []
    with GENERATORS.preserved(), torch.enable_grad():
        try:
            found.extend(_declaration(kind, component))
            build = partial(built, kind, component, checked_options(component, options or {}))
            if kind == "model":
                found.extend(models.faults(build, component, sample))
            elif kind == "dataset":
                found.extend(others.dataset_faults(build))
            elif kind == "backend":
                found.extend(others.backend_faults(build(), component.name))
            elif kind == "tracker":
                tracker = build()
                # It may post to a service, so only its author's test starts it.
                if options is not None:
                    others.track_a_run(tracker)
            else:
                found.extend(others.executor_faults(build()))
        except Unbuilt as reason:
            if options is not None:
                found.append(f"it could not be built: {reason}")
        except (Exception, SystemExit) as error:
            found.append(f"{type(error).__name__}: {error}")
    return list(dict.fromkeys(found))


def _declaration(kind: str, component: Component) -> Iterator[str]:
    for field in ("build", "objective", "read", "prefetch"):
        if target := getattr(component, field):
            count = 1 if field == "build" and kind not in ("model", "dataset") else 2
            signature = inspect.signature(load_callable(target))
            try:
                signature.bind(*range(count))
            except TypeError:
                yield f"its {field} cannot be called with {count} positional arguments"
    if component.loss not in (None, *LOSSES):
        yield f"its loss {component.loss!r} is none of {', '.join(LOSSES)}"
    if component.options.model_config.get("extra") != "forbid":
        yield "its options accept unknown keys, so a misspelt one would go unnoticed"
    component.options.model_json_schema()
