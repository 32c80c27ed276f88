"""A module's state that is neither a parameter nor a buffer.

That is its plain tensors, and whatever else a checkpoint can hold that has changed since it was
built: numbers, text, arrays, and collections of these. All is stored as tensors, under names such
as `layer.scale@value`, so that it goes wherever the weights go.
"""

import copy
import json
import re
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gpurun.contract import secrets
from gpurun.model.side_effects import has_own_attributes
from gpurun.store import checkpoints, tensor_format
from gpurun.usercode.definitions import DEVICE_NAME

_MARK = re.compile(r"(?P<name>.+?)@(value|tensor.*)")
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
_SCALARS = (bool, int, float, str, type(None))
# Beyond these, a collection is data or a log.
_MOST_ITEMS = 1000
_MOST_NESTED_BYTES = 64 << 20
_DEEPEST = 3


class _Slot(NamedTuple):
    """Where an attribute lies."""

    owner: Any
    key: str

    @property
    def value(self) -> Any:
        return vars(self.owner)[self.key]


class _First(NamedTuple):
    """An attribute as the module was built with it."""

    value: Any
    """The very object if it holds tensors, and otherwise a copy."""
    digest: str
    has_tensors: bool


_as_built: dict[int, dict[str, _First]] = {}
"""By the id of a model or a loss, for as long as that lives."""


def note_as_built(root: object) -> dict[str, _First]:
    """Returns the attributes that a model or a loss had when gpurun first saw it."""
    if id(root) not in _as_built:
        weakref.finalize(root, _as_built.pop, id(root))
        _as_built[id(root)] = {name: _first(slot.value) for name, slot in _slots(root).items()}
    return _as_built[id(root)]


def is_attribute(stored_name: str) -> bool:
    return "@" in stored_name and bool(_MARK.fullmatch(stored_name))


def names_in(saved: Mapping[str, Tensor]) -> list[str]:
    """Returns the names of the attributes among these weights."""
    return [name.removesuffix("@value") for name in saved if name.endswith("@value")]


def attributes_of(root: object, device: torch.device | None = None) -> dict[str, Tensor]:
    """Returns the layers' plain tensors, and all that has changed, as a run stores them.

    `device` is the run's, for a loss that has no parameter to show it.
    """
    device = device or _device_of(root)
    as_built = note_as_built(root)
    found = {}
    for name, slot in _slots(root).items():
        first = as_built.get(name)
        is_a_layers_tensor = isinstance(slot.owner, nn.Module) and _has_tensors(slot.value)
        if first and not is_a_layers_tensor and first.digest == _digest(slot.value):
            continue
        tensors, rest = checkpoints.pack({"tensor": slot.value})
        description = {"value": rest, "first": first.digest if first else None, "on_host": []}
        if device.type != "cpu":
            description["on_host"] = [path for path in tensors if tensors[path].is_cpu]
        found[f"{name}@value"] = _encoded(description)
        found |= {f"{name}@{path}": tensor.detach() for path, tensor in tensors.items()}
    return found


def load_attributes(
    root: object, saved: Mapping[str, Tensor], device: torch.device | None = None
) -> None:
    """Sets the attributes among these weights, on those layers that the model has."""
    names = names_in(saved)
    if not names:
        return
    as_built = note_as_built(root)
    usual_device = device or _device_of(root)
    owners = dict(_owners(root))
    slots = _slots(root)
    for name in names:
        path, _, key = name.rpartition(".")
        if path not in owners or (name not in slots and _is_registered(owners[path], key)):
            continue
        first = as_built.get(name)
        built_tensors = _tensors_in(first.value) if first else []
        own_device = built_tensors[0].device if built_tensors else usual_device
        value = _read(saved, name, own_device)
        if first and name in slots and slots[name].value is first.value and first.has_tensors:
            value = _refilled(first.value, value)
        _assign(_Slot(owners[path], key), value)


def reset_attributes(root: object) -> None:
    """Gives the attributes that were built without tensors their first values again."""
    as_built = note_as_built(root)
    for name, slot in _slots(root).items():
        first = as_built.get(name)
        if first and not first.has_tensors and first.digest != _digest(slot.value):
            _assign(slot, copy.deepcopy(first.value))


def make_buffers(model: nn.Module) -> None:
    """Turns the tensors that the model was not built with into non-persistent buffers.

    They then move with the model, as one that `forward` makes and keeps would have.
    """
    as_built = note_as_built(model)
    for name, slot in _slots(model).items():
        was_built = name in as_built and as_built[name].has_tensors
        if isinstance(slot.value, Tensor) and isinstance(slot.owner, nn.Module) and not was_built:
            slot.owner.register_buffer(slot.key, vars(slot.owner).pop(slot.key), persistent=False)


def built_otherwise(model: nn.Module, saved: Mapping[str, Tensor]) -> dict[str, bool]:
    """Finds the saved attributes that this model was built with another value for.

    With each name comes whether that value holds tensors.
    """
    as_built = note_as_built(model)
    return {
        name: as_built[name].has_tensors
        for name in names_in(saved)
        if name in as_built and as_built[name].digest != _decoded(saved[f"{name}@value"])["first"]
    }


def without(saved: Mapping[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    """Returns the weights without these attributes."""
    prefixes = tuple(f"{name}@" for name in names)
    return {name: tensor for name, tensor in saved.items() if not name.startswith(prefixes)}


def _owners(root: object) -> Iterator[tuple[str, Any]]:
    """Yields the layers by their paths, and the objects of the user's that they hold."""
    layers = root.named_modules() if isinstance(root, nn.Module) else [("", root)]
    seen = set()
    for path, layer in layers:
        yield path, layer
        for key, value in _own_items(layer):
            is_a_helper = has_own_attributes(value) and not isinstance(value, nn.Module)
            if is_a_helper and id(value) not in seen:
                seen.add(id(value))
                yield f"{path}.{key}".lstrip("."), value


def _own_items(owner: object) -> list[tuple[str, Any]]:
    attributes = vars(owner)
    return [(key, attributes[key]) for key in sorted(attributes.keys() - _TORCH_ATTRIBUTES)]


def _slots(root: object) -> dict[str, _Slot]:
    """Finds each attribute that can be saved, by a name such as `layer.scale`."""
    slots = {}
    weights = None
    for path, owner in _owners(root):
        for key, value in _own_items(owner):
            if not _can_be_saved(value, _DEEPEST) or secrets.is_secret(key, value):
                continue
            tensors = _tensors_in(value)
            if tensors and weights is None:
                weights = _storages_of(root)
            # A view of a weight follows that, and writing to it would change the weight.
            is_a_view = any(
                each.untyped_storage().data_ptr() in (weights or ()) for each in tensors
            )
            is_a_layers = isinstance(owner, nn.Module) and isinstance(value, Tensor)
            is_large = not is_a_layers and sum(each.nbytes for each in tensors) > _MOST_NESTED_BYTES
            if not (is_a_view or is_large):
                slots[f"{path}.{key}".lstrip(".")] = _Slot(owner, key)
    return slots


def _can_be_saved(value: Any, depth: int) -> bool:
    kind = type(value)
    if kind is str:
        # A run may go on on another device.
        return not DEVICE_NAME.fullmatch(value)
    if kind is Tensor:
        return tensor_format.can_hold(value)
    if kind is np.ndarray or isinstance(value, np.generic):
        is_plain = value.dtype.kind in "biuf" and value.dtype.isnative and value.itemsize <= 8
        return is_plain and value.nbytes <= _MOST_NESTED_BYTES
    if kind not in (list, tuple, dict):
        return kind in _SCALARS
    if not depth or len(value) > _MOST_ITEMS:
        return False
    items = [*value, *value.values()] if kind is dict else value
    return all(_can_be_saved(item, depth - 1) for item in items)


def _tensors_in(value: Any) -> list[Tensor]:
    """Returns the tensors that a checkpoint would hold for the value, arrays included."""
    if type(value) in _SCALARS:
        return []
    tensors, _ = checkpoints.pack({"tensor": value})
    return list(tensors.values())


def _has_tensors(value: Any) -> bool:
    return bool(_tensors_in(value))


def _storages_of(root: object) -> set[int]:
    if not isinstance(root, nn.Module):
        return set()
    weights = [each for each in (*root.parameters(), *root.buffers()) if not _is_opaque(each)]
    return {weight.untyped_storage().data_ptr() for weight in weights}


def _is_opaque(tensor: Tensor) -> bool:
    return type(tensor) not in (Tensor, nn.Parameter) or not tensor_format.can_hold(tensor)


def _is_registered(owner: object, key: str) -> bool:
    """Whether a layer has a parameter, a buffer or a submodule of this name."""
    return hasattr(owner, key) and key not in vars(owner)


def _first(value: Any) -> _First:
    has_tensors = _has_tensors(value)
    kept = value if has_tensors else copy.deepcopy(value)
    return _First(kept, _digest(value), has_tensors)


def _digest(value: Any) -> str:
    if type(value) in (bool, int, float, type(None)):
        return repr(value)
    return checkpoints.digest({"tensor": value})


def _read(saved: Mapping[str, Tensor], name: str, device: torch.device) -> Any:
    """Returns a saved attribute, with copies of its tensors on the device."""
    description = _decoded(saved[f"{name}@value"])
    tensors = {}
    for stored_name, tensor in saved.items():
        if stored_name.startswith(f"{name}@tensor"):
            path = stored_name.removeprefix(f"{name}@")
            place = "cpu" if path in description["on_host"] else device
            tensors[path] = tensor.to(place, copy=True)
    return checkpoints.unpack(tensors, description["value"])["tensor"]


def _refilled(built: Any, value: Any) -> Any:
    """Copies a tensor in place if it fits, since another layer or a graph may hold that too."""
    if not (isinstance(built, Tensor) and isinstance(value, Tensor)):
        return value
    if (built.shape, built.dtype) != (value.shape, value.dtype) or 0 in built.stride():
        return value
    built.data.copy_(value)
    return built


def _assign(slot: _Slot, value: Any) -> None:
    """Sets an attribute. A list or a dict is refilled, since other code may share it."""
    current = vars(slot.owner).get(slot.key)
    if type(current) is type(value) is list:
        current[:] = value
    elif type(current) is type(value) is dict:
        current.clear()
        current.update(value)
    else:
        vars(slot.owner)[slot.key] = value


def _device_of(root: object) -> torch.device:
    weights = root.parameters() if isinstance(root, nn.Module) else iter(())
    return next(weights, torch.zeros(())).device


def _encoded(description: dict[str, Any]) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(description).encode()), dtype=torch.uint8)


def _decoded(tensor: Tensor) -> Any:
    return json.loads(bytes(tensor.tolist()))
