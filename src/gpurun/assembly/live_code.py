"""Digests of the code that a run cannot copy, such as a notebook's, to notice when it is edited."""

import hashlib
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

from gpurun.contract.errors import InputError
from gpurun.experiment.definitions import instructions_of, is_editable
from gpurun.experiment.experiment import Experiment
from gpurun.experiment.parts import Part
from gpurun.store.records import Json
from gpurun.store.tensors import sha256

_MODULES_OWN = set(dir(nn.Module)) - {"forward", "__init__"}
# A lazy layer learns these from its first batch. The weights' shapes show them anyway.
_SIZES = ("in_features", "in_channels", "num_features")


def digests(experiment: Experiment, model: nn.Module, parts: bool = True) -> Json | None:
    """Of the model, and with `parts` of what trains it. None if the run has a copy of it all."""
    named = {"model": experiment.model}
    if parts:
        others = {"loss": experiment.loss, "objective": experiment.objective}
        others |= {"step function": experiment.step_function, "scheduler": experiment.scheduler}
        named |= {key: part for key, part in others.items() if part}
        named["optimizer"] = experiment.optimizer
    found = {key: _of_part(p, model if key == "model" else None) for key, p in named.items()}
    kept = {key: each for key, each in found.items() if each}
    return {"python": sys.implementation.cache_tag, "parts": kept} if kept else None


def check(
    then: Json | None, now: Json | None, experiment: Experiment, warn: Callable[[str], None]
) -> None:
    """What was added since, such as a method, changes nothing that the run used."""
    if not (then and now):
        return
    if then["python"] != now["python"]:
        warn("The run was made by another Python, so an edit of its code would go unnoticed.")
        return
    for key, own in now["parts"].items():
        changed = [name for name, was in then["parts"].get(key, {}).items() if own.get(name) != was]
        code = experiment.model.code
        if changed and key == "model" and code and (code.is_live or code.place == "__main__"):
            raise InputError(
                f"{experiment.model.name} has changed since this run, in {changed[0]}, so its "
                "answers would be wrong. Define it again as it was. To put the weights into "
                "today's model, begin a new run with start_from."
            )
        if changed:
            warn(f"The {key}'s code has changed since this run began, in {changed[0]}.")


def _of_part(part: Part, model: nn.Module | None) -> dict[str, str]:
    code = part.code
    if not (code and isinstance(code.place, str) and (code.is_live or is_editable(code.place))):
        return {}
    return _of_value(code.attribute, code.load(), model)


def digest_of(value: Any) -> str:
    """Of an object's code, and of a module's layers and weights."""
    if not isinstance(value, nn.Module):
        return _digest(_of_value("", value if callable(value) else type(value), None))
    weights = {k: v for k, v in value.state_dict().items() if not nn.parameter.is_lazy(v)}
    return _digest([_of_value("", value, value), sha256(weights)])


def _of_value(name: str, value: Any, model: nn.Module | None) -> dict[str, str]:
    found: dict[str, str] = {}
    seen: set[int] = set()
    _add(name, value, found, seen)
    if model is not None:
        for layer in model.modules():
            _add(type(layer).__name__, type(layer), found, seen)
        found["its layers"] = _digest([(n, _outline(m)) for n, m in model.named_modules()])
    return found


def _outline(layer: nn.Module) -> list[Any]:
    """Its kind, and the settings that no weight shows, such as a stride."""
    kind = getattr(layer, "cls_to_become", None) or type(layer)
    settings = [name for name in getattr(kind, "__constants__", ()) if name not in _SIZES]
    values = (getattr(layer, name, None) for name in settings)
    return [kind.__name__, *(v for v in values if isinstance(v, int | float | str | tuple))]


def _add(name: str, value: Any, found: dict[str, str], seen: set[int]) -> None:
    """The value's functions, and the classes, functions and numbers that those name."""
    if isinstance(value, nn.Module):
        value = type(value)
    value = inspect.unwrap(value) if isinstance(value, FunctionType) else value
    if not isinstance(value, type | FunctionType) or id(value) in seen:
        return
    seen.add(id(value))
    if not is_editable(value.__module__) or value.__module__.partition(".")[0] == "gpurun":
        return
    if isinstance(value, type):
        # By the name that is called, so that a subclass's new `forward` counts as a change.
        for member in sorted({m for base in value.__mro__[:-1] for m in vars(base)} - _MODULES_OWN):
            defined = [vars(base)[member] for base in value.__mro__ if member in vars(base)]
            for depth, each in enumerate(defined):
                function = getattr(each, "__func__", None) or getattr(each, "fget", each)
                _add(f"{name}.{member}{'^' * depth}", function, found, seen)
        return
    instructions = instructions_of(value.__code__)
    numbers = [each for each in value.__defaults__ or () if isinstance(each, int | float)]
    found[name] = _digest([instructions, numbers])
    # A number that the function sets itself, such as a counter, is no part of its definition.
    written = {argument for operation, argument in instructions if operation == "STORE_GLOBAL"}
    for operation, argument in instructions:
        if operation == "LOAD_GLOBAL" and argument not in written:
            if isinstance(used := value.__globals__.get(argument), int | float):
                found[argument] = _digest(used)
            _add(argument, used, found, seen)


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
