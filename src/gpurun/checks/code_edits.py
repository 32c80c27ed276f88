"""Digests of the code that a run cannot copy, such as a notebook's, to notice when it is edited."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

from torch import ScriptMethod, nn

from gpurun.config.experiment import Experiment
from gpurun.config.parts import Code, Part
from gpurun.contract.errors import InputError
from gpurun.contract.messages import warn
from gpurun.data.batches import leaves
from gpurun.store.folder import RunFolder
from gpurun.store.records import Json
from gpurun.store.tensors import sha256
from gpurun.usercode import live
from gpurun.usercode.code_digests import (
    VALUE,
    Digests,
    digest,
    function_behind,
    instructions_of,
    is_editable,
    written_by,
)

# A lazy layer learns these from its first batch. The weights' shapes show them anyway.
_SIZES = ("in_features", "in_channels", "num_features")
_LAYERS = "its layers"


def digests(experiment: Experiment, model: nn.Module, parts: bool = True) -> Json | None:
    """Digests the model's code, and with `parts` that of what trains it.

    Returns None if the run has a copy of it all.
    """
    named = {"model": experiment.model}
    if parts:
        others = {
            "loss": experiment.loss,
            "objective": experiment.objective,
            "step function": experiment.step_function,
            "scheduler": experiment.scheduler,
        }
        named |= {key: part for key, part in others.items() if part}
        named["optimizer"] = experiment.optimizer
    found = {}
    for key, part in named.items():
        if key == "model":
            found[key] = _of_part(part, model)
        else:
            found[key] = _of_part(part, None)
    for key, part in named.items():
        if part.code:
            found[f"{key}'s option"] = _of_options(part.code)
    kept = {key: each for key, each in found.items() if each}
    if not kept:
        return None
    return {"python": sys.implementation.cache_tag, "parts": kept}


def note_the_end(folder: RunFolder, experiment: Experiment, model: nn.Module) -> None:
    """Stores the digests at the end of a run, if they have changed.

    The training may have changed a setting itself, as when a callback lowers a temperature.
    """
    now = None
    # Whatever the training has left in the model, the run has done its work.
    with suppress(Exception):
        now = digests(experiment, model)
    if not now:
        return
    data = folder.data()
    stored = data.get("live_code")
    if stored and stored.get("at_the_end", stored["parts"]) != now["parts"]:
        updated = stored | {"at_the_end": now["parts"]}
        folder.write_part("data", data | {"live_code": updated})


def check(stored: Json | None, now: Json | None, experiment: Experiment) -> None:
    """Warns of code that has changed since the run, and refuses an edited live model.

    What was added since, such as a method, changes nothing that the run used.
    """
    if not (stored and now):
        return
    if stored["python"] != now["python"]:
        warn("The run was made by another Python, so an edit of its code would go unnoticed.")
        return
    code = experiment.model.code
    for key, current in now["parts"].items():
        at_start = stored["parts"].get(key, {})
        at_end = stored.get("at_the_end", {}).get(key, {})
        changed = []
        stale = []
        for name, first in at_start.items():
            today = current.get(name)
            if today not in (first, at_end.get(name, first)):
                changed.append(name)
            # Of the layers' settings, schedules change dropout and momentum, which alter no answer.
            if name != _LAYERS and today != at_end.get(name, today):
                stale.append(name)
        edited = [name for name in changed if not name.startswith(VALUE)]
        if edited and key == "model" and code and code.is_live:
            raise InputError(
                f"{experiment.model.name} has changed since this run, in {edited[0]}, so its "
                "answers would be wrong. Define it again as it was. To put the weights into "
                "today's model, begin a new run with start_from."
            )
        if edited:
            warn(f"The code of the {key} has changed since this run began, in {edited[0]}.")
        elif changed:
            warn(
                f"The {key} may not be the run's: {changed[0]} has changed since the run began. "
                "Unless the training changed that itself, put it back."
            )
        elif stale:
            warn(
                f"The {key} is not as the run left it: {stale[0]} changed during the training, and "
                "is now as at its start. Set it as it was at the end, or train with it in a buffer."
            )


def _of_part(part: Part, model: nn.Module | None) -> dict[str, str]:
    code = part.code
    if not (code and isinstance(code.place, str) and (code.is_live or is_editable(code.place))):
        return {}
    return _of_value(code.attribute, code.load(), model)


def _of_options(code: Code) -> dict[str, str]:
    """Digests the live objects among the options, but for modules, which are trained."""
    found = Digests()
    for key, name in live.names_in(code.arguments):
        value = code.loader.objects.by_name.get(name)
        if not isinstance(value, nn.Module):
            found.add(key, value)
    return found.by_name


def digest_of(value: Any) -> str:
    """Returns one digest of an object's code, and of a module's layers and weights."""
    if not isinstance(value, nn.Module):
        return digest(_of_value("", value, None))
    weights = {k: v for k, v in value.state_dict().items() if not nn.parameter.is_lazy(v)}
    return digest([_of_value("", value, value), sha256(weights)])


def _of_value(name: str, value: Any, model: nn.Module | None) -> dict[str, str]:
    if isinstance(value, nn.Module):
        if model is None:
            model = value
        found = Digests(made=model.modules())
    else:
        found = Digests()
        found.add(name, value)
    if model is not None:
        written = _written_attributes(model)
        # The code first, so that what it covers does not depend on what the layers hold today.
        for layer in model.modules():
            if is_editable(type(layer).__module__):
                found.add(type(layer).__name__, type(layer))
        for path, layer in model.named_modules(prefix=name):
            for key, setting in _settings(layer, written[type(layer)]):
                found.put(f"{VALUE}{path}.{key}", found.outline(key, setting))
        found.put(_LAYERS, [(path, _outline(layer)) for path, layer in model.named_modules()])
    return found.by_name


def _settings(layer: nn.Module, written: set[str]) -> Iterator[tuple[str, Any]]:
    """Yields a layer's attributes, but for those in which it or a hook may keep a result."""
    skipped = {*_SIZES, "training", *getattr(layer, "__constants__", ()), *written}
    for name, value in vars(layer).items():
        if not (name.startswith("_") or name in skipped or _is_result(value)):
            yield name, value


def _written_attributes(model: nn.Module) -> dict[type, set[str]]:
    """Finds, for each class, the attributes that hold results.

    They are those that `forward` writes, and those that only other methods write and read.
    """
    kinds = {type(layer) for layer in model.modules()}
    in_forward = {kind: _reached(kind, ["forward", "__call__"]) for kind in kinds}
    read_in_forward: set[str] = set()
    for instructions in in_forward.values():
        read_in_forward |= _loaded_attributes(instructions)
    found = {}
    for kind in kinds:
        anywhere = _reached(kind, [name for name in dir(kind) if name != "__init__"])
        written_in_forward = set(written_by(in_forward[kind], "ATTR"))
        written_anywhere = set(written_by(anywhere, "ATTR"))
        found[kind] = written_in_forward | (written_anywhere - read_in_forward)
    return found


def _loaded_attributes(instructions: list[tuple[str, Any]]) -> set[str]:
    return {argument for operation, argument in instructions if operation == "LOAD_ATTR"}


def _reached(kind: type, names: list[str]) -> list[tuple[str, Any]]:
    """Returns the instructions of these methods, and of those that they call."""
    namespaces = [vars(base) for base in kind.__mro__ if is_editable(base.__module__)]
    found: list[tuple[str, Any]] = []
    # The list of names grows as calls are found.
    for name in names:
        methods = [function_behind(members[name]) for members in namespaces if name in members]
        for method in methods:
            if not isinstance(method, FunctionType):
                continue
            function = inspect.unwrap(method)
            if isinstance(function, FunctionType):
                instructions = instructions_of(function.__code__)
                found += instructions
                names += _loaded_attributes(instructions) - {*names, "__init__"}
    return found


def _is_result(value: Any) -> bool:
    if isinstance(value, list | ScriptMethod | None) or (isinstance(value, dict) and not value):
        return True
    # A dict may hold itself.
    with suppress(RecursionError):
        return bool(leaves(value))
    return False


def _outline(layer: nn.Module) -> list[Any]:
    """Returns a layer's kind, and the settings that no weight shows, such as a stride."""
    kind = getattr(layer, "cls_to_become", None) or type(layer)
    settings = [name for name in getattr(kind, "__constants__", ()) if name not in _SIZES]
    values = (getattr(layer, name, None) for name in settings)
    return [kind.__name__, *(v for v in values if isinstance(v, int | float | str | tuple))]
