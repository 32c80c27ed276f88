"""Digests of the code that a run cannot copy, such as a notebook's, to notice when it is edited."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from gpurun.contract.errors import InputError
from gpurun.experiment.code_digests import VALUE, Digests, digest, is_editable
from gpurun.experiment.experiment import Experiment
from gpurun.experiment.parts import Part
from gpurun.store.records import Json
from gpurun.store.tensors import sha256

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
        code, edited = experiment.model.code, [n for n in changed if not n.startswith(VALUE)]
        if edited and key == "model" and code and (code.is_live or code.place == "__main__"):
            raise InputError(
                f"{experiment.model.name} has changed since this run, in {edited[0]}, so its "
                "answers would be wrong. Define it again as it was. To put the weights into "
                "today's model, begin a new run with start_from."
            )
        if edited:
            warn(f"The {key}'s code has changed since this run began, in {edited[0]}.")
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


def digest_of(value: Any) -> str:
    """Of an object's code, and of a module's layers and weights."""
    if not isinstance(value, nn.Module):
        return digest(_of_value("", value, None))
    weights = {k: v for k, v in value.state_dict().items() if not nn.parameter.is_lazy(v)}
    return digest([_of_value("", value, value), sha256(weights)])


def _of_value(name: str, value: Any, model: nn.Module | None) -> dict[str, str]:
    found = Digests()
    if not isinstance(value, nn.Module):
        found.add(name, value)
    elif model is None:
        model = value
    if model is not None:
        for path, layer in model.named_modules():
            if is_editable(type(layer).__module__):
                found.add(type(layer).__name__, type(layer))
            attributes = sorted(filter(_is_a_setting, vars(layer).items()))
            found.put(f"{VALUE}an attribute of {path or name}", found.outline(path, attributes))
        found.put("its layers", [(path, _outline(layer)) for path, layer in model.named_modules()])
    return found.by_name


def _is_a_setting(attribute: tuple[str, Any]) -> bool:
    """Not a tensor or None, under which `forward` may keep its latest result."""
    name, value = attribute
    is_fixed = not isinstance(value, Tensor | list | dict | None)
    return is_fixed and not name.startswith("_") and name not in (*_SIZES, "training")


def _outline(layer: nn.Module) -> list[Any]:
    """Its kind, and the settings that no weight shows, such as a stride."""
    kind = getattr(layer, "cls_to_become", None) or type(layer)
    settings = [name for name in getattr(kind, "__constants__", ()) if name not in _SIZES]
    values = (getattr(layer, name, None) for name in settings)
    return [kind.__name__, *(v for v in values if isinstance(v, int | float | str | tuple))]
