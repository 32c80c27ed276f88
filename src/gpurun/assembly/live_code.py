"""Digests of the code that a run cannot copy, such as a notebook's, to notice when it is edited."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from torch import nn

from gpurun.contract.errors import InputError
from gpurun.experiment import live
from gpurun.experiment.code_digests import VALUE, Digests, digest, instructions_of, is_editable
from gpurun.experiment.experiment import Experiment
from gpurun.experiment.parts import Code, Part
from gpurun.store.folder import RunFolder
from gpurun.store.records import Json
from gpurun.store.tensors import sha256
from gpurun.training.batches import leaves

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
    found |= {f"{key}'s option": _of_options(p.code) for key, p in named.items() if p.code}
    kept = {key: each for key, each in found.items() if each}
    return {"python": sys.implementation.cache_tag, "parts": kept} if kept else None


def note_the_end(folder: RunFolder, experiment: Experiment, model: nn.Module) -> None:
    """The training may have changed a setting itself, as when a callback lowers a temperature."""
    if not (now := digests(experiment, model)):
        return
    then = (data := folder.data()).get("live_code")
    if then and then["parts"] != now["parts"]:
        folder.write_part("data", data | {"live_code": then | {"at_the_end": now["parts"]}})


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
        first, last = then["parts"].get(key, {}), then.get("at_the_end", {}).get(key, {})
        changed = [n for n, was in first.items() if own.get(n) not in (was, last.get(n, was))]
        code, edited = experiment.model.code, [n for n in changed if not n.startswith(VALUE)]
        if edited and key == "model" and code and (code.is_live or code.place == "__main__"):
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


def _of_part(part: Part, model: nn.Module | None) -> dict[str, str]:
    code = part.code
    if not (code and isinstance(code.place, str) and (code.is_live or is_editable(code.place))):
        return {}
    return _of_value(code.attribute, code.load(), model)


def _of_options(code: Code) -> dict[str, str]:
    """A module among them becomes part of what is trained."""
    found = Digests()
    for key, name in live.names_in(code.arguments):
        if not isinstance(value := code.loader.objects.by_name.get(name), nn.Module):
            found.add(key, value)
    return found.by_name


def digest_of(value: Any) -> str:
    """Of an object's code, and of a module's layers and weights."""
    if not isinstance(value, nn.Module):
        return digest(_of_value("", value, None))
    weights = {k: v for k, v in value.state_dict().items() if not nn.parameter.is_lazy(v)}
    return digest([_of_value("", value, value), sha256(weights)])


def _of_value(name: str, value: Any, model: nn.Module | None) -> dict[str, str]:
    found = Digests(are_made=isinstance(value, nn.Module))
    if not isinstance(value, nn.Module):
        found.add(name, value)
    elif model is None:
        model = value
    if model is not None:
        for path, layer in model.named_modules(prefix=name):
            if is_editable(type(layer).__module__):
                found.add(type(layer).__name__, type(layer))
            for key, setting in _settings(layer):
                found.put(f"{VALUE}{path}.{key}", found.outline(key, setting))
        found.put("its layers", [(path, _outline(layer)) for path, layer in model.named_modules()])
    return found.by_name


def _settings(layer: nn.Module) -> Iterator[tuple[str, Any]]:
    """Its attributes, but for those in which it or a hook may keep a result."""
    skipped = {*_SIZES, "training", *getattr(layer, "__constants__", ())}
    for kind in type(layer).__mro__:
        for name, method in vars(kind).items() if is_editable(kind.__module__) else ():
            if isinstance(method, FunctionType) and name != "__init__":
                instructions = instructions_of(inspect.unwrap(method).__code__)
                skipped |= {of for does, of in instructions if does == "STORE_ATTR"}
    for name, value in vars(layer).items():
        is_result = isinstance(value, list | None) or leaves(value) or _is_empty(value)
        if not (name.startswith("_") or name in skipped or is_result):
            yield name, value


def _is_empty(value: Any) -> bool:
    return isinstance(value, dict) and not value


def _outline(layer: nn.Module) -> list[Any]:
    """Its kind, and the settings that no weight shows, such as a stride."""
    kind = getattr(layer, "cls_to_become", None) or type(layer)
    settings = [name for name in getattr(kind, "__constants__", ()) if name not in _SIZES]
    values = (getattr(layer, name, None) for name in settings)
    return [kind.__name__, *(v for v in values if isinstance(v, int | float | str | tuple))]
