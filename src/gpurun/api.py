"""gpurun.run and gpurun.load."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpurun.experiment.registry import discover
from gpurun.experiment.source import open_source
from gpurun.process.context import RunContext
from gpurun.runner import launch
from gpurun.store import catalog
from gpurun.views.progress import Terminal

if TYPE_CHECKING:
    from torch import nn

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Result:
    """A finished run. The fields are run.json's, and `record` is the whole of it."""

    id: str
    name: str
    path: Path = field(repr=False)
    status: str
    experiment: Mapping[str, Any] = field(repr=False)
    device: Mapping[str, str]
    engine: str
    epochs: int
    steps: int
    metrics: Mapping[str, float | None]
    seconds: Mapping[str, float] = field(repr=False)
    memory: Mapping[str, int] = field(repr=False)
    weights_sha256: str = field(repr=False)
    predictions: list[dict[str, Any]] | None = field(default=None, repr=False)
    record: Mapping[str, Any] = field(repr=False)


def run(
    experiment: PathLike | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    runs_dir: PathLike | None = None,
    quiet: bool = False,
) -> Result:
    """Run an experiment file, or a dict of the same shape. `overrides` has dotted keys."""
    context = RunContext(
        registry=discover(), runs_dir=catalog.runs_dir(runs_dir), observer=Terminal(quiet)
    )
    source = open_source(experiment).overridden(overrides or {}).as_one_run()
    record = launch.start(source, context).as_json()
    known = {each.name: record[each.name] for each in fields(Result) if each.name in record}
    return Result(path=Path(known.pop("path")), record=record, **known)


def load(
    run: PathLike | Result, *, runs_dir: PathLike | None = None, preprocess: bool = True
) -> "nn.Module":
    """A run's model, on the CPU and in eval mode. This runs the code that the run names.

    With `preprocess`, the model flattens and normalizes its input as in training, and gives a
    regression's output in the target's units. Pixels go in as floats from 0 to 1.
    """
    from gpurun.inference.trained import open_trained, with_preprocessing

    context = RunContext(
        registry=discover(), runs_dir=catalog.runs_dir(runs_dir), observer=Terminal(True)
    )
    reference = os.fspath(run.path if isinstance(run, Result) else run)
    trained = open_trained(catalog.find_run(context.runs_dir, reference), context)
    return with_preprocessing(trained) if preprocess else trained.model
