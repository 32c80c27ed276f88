"""Checks a component's options, and builds it under a known seed."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from gpurun.config.files import open_source
from gpurun.config.parts import Part, dump
from gpurun.config.validation import Checker
from gpurun.contract.backend import Backend
from gpurun.contract.callback import Callback
from gpurun.contract.component import Component
from gpurun.contract.data import Data
from gpurun.contract.errors import Error
from gpurun.contract.executor import Executor
from gpurun.contract.tracker import Tracker
from gpurun.runtime.randomness import Generators

_BUILT_TYPES: dict[str, Any] = {
    "model": nn.Module,
    "dataset": Data,
    "optimizer": torch.optim.Optimizer,
    "callback": Callback,
    "backend": Backend,
    "tracker": Tracker,
    "executor": Executor,
}


class Unbuilt(Exception):
    """It needs what the check does not have: options, files, a library or other data."""


GENERATORS = Generators()


def checked_options(component: Component, given: Mapping[str, Any]) -> Any:
    """Validates the options as if an experiment's file held them."""
    checker = Checker(open_source({}))
    plain = json.loads(json.dumps(given, default=str))
    options = checker.options("", component.options, plain)
    if options is None:
        raise Unbuilt(f"give it valid options ({'; '.join(checker.problems)})")
    # Defaults are first validated when a run's experiment.toml is read back.
    if checker.options("", component.options, dump(options)) is None:
        raise ValueError(f"its options refuse their own defaults: {'; '.join(checker.problems)}")
    return options


def most_telling(errors: Sequence[Exception]) -> Exception:
    """Picks the error to report after several tries: a real fault before an Unbuilt."""
    for error in errors:
        if not isinstance(error, Unbuilt):
            return error
    return errors[0]


def build_part(part: Part, *arguments: Any, seed: int = 1, **offered: Any) -> Any:
    """Builds the part, and checks the type of the result and that the seed still holds."""
    GENERATORS.seed(seed)
    try:
        built = part.build(*arguments, **offered)
    except (Error, FileNotFoundError) as error:
        raise Unbuilt(error) from error
    wanted = _BUILT_TYPES.get(part.entry.kind, Callable)
    if not isinstance(built, wanted):
        raise TypeError(f"its build returned {built!r:.60}, not a {wanted.__name__}")
    if torch.initial_seed() != seed:
        raise ValueError("its build reseeds torch, which overrides the run's seed")
    return built
