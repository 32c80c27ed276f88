"""A module's state that is neither a parameter nor a buffer.

That is its plain tensors, and its numbers that have changed since it was built. They are stored as
tensors, under names such as `layer.scale@number`, so that they go wherever the weights go.
"""

import json
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gpurun.store import tensor_format
from gpurun.store.tensors import sha256

_TENSOR = "@tensor"
_HOST_TENSOR = "@host"
"""A tensor on the CPU, in a model that is on another device."""
_NUMBER = "@number"
_FIRST_DIGEST = "@built"
_MARKS = (_TENSOR, _HOST_TENSOR, _NUMBER, _FIRST_DIGEST)
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
# A longer list or dict is data, such as a vocabulary.
_MOST_ITEMS = 1000


class _Slot(NamedTuple):
    """Where a value lies: in a layer's attributes, or in a list, tuple or dict among them."""

    holder: Any
    key: Any

    @property
    def value(self) -> Any:
        return self.holder[self.key]


class _First(NamedTuple):
    """A value as the module was built with it."""

    value: Any
    digest: str


_as_built: WeakKeyDictionary[nn.Module, dict[str, _First]] = WeakKeyDictionary()


def note_as_built(model: nn.Module) -> None:
    """Remembers the attributes of a module that gpurun has not seen before."""
    if model not in _as_built:
        values = {name: slot.value for name, slot in _slots(model).items()}
        _as_built[model] = {name: _First(each, _digest(each)) for name, each in values.items()}


def is_attribute(stored_name: str) -> bool:
    return stored_name.endswith(_MARKS)


def names_in(saved: Mapping[str, Tensor]) -> list[str]:
    """Returns the names of the attributes among these weights, without their marks."""
    marked = [name for name in saved if name.endswith((_TENSOR, _HOST_TENSOR, _NUMBER))]
    return [name.rpartition("@")[0] for name in marked]


def attributes_of(model: nn.Module) -> dict[str, Tensor]:
    """Returns the plain tensors and the changed numbers, each with a digest of its first value."""
    note_as_built(model)
    as_built = _as_built[model]
    found = {}
    for name, slot in _slots(model).items():
        value = slot.value
        first = as_built.get(name)
        if not first and _is_item(name):
            # A list that grows is a log.
            continue
        if isinstance(value, Tensor):
            is_apart = value.is_cpu and _device_of(model).type != "cpu"
            found[name + (_HOST_TENSOR if is_apart else _TENSOR)] = value.detach()
        elif first and first.digest == _digest(value):
            continue
        else:
            found[name + _NUMBER] = _encoded(_digest(value))
        found[name + _FIRST_DIGEST] = _encoded(first.digest if first else "unset")
    return found


def load_attributes(model: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """Sets the attributes among these weights, on those layers that the model has."""
    marked = {name: tensor for name, tensor in saved.items() if is_attribute(name)}
    if not marked:
        return
    note_as_built(model)
    slots = _slots(model)
    for stored_name, tensor in marked.items():
        name = stored_name.rpartition("@")[0]
        slot = slots.get(name) or _new_slot(model, name)
        if not slot or stored_name.endswith(_FIRST_DIGEST):
            continue
        if stored_name.endswith(_NUMBER):
            _assign(slot, json.loads(_decoded(tensor)))
            continue
        first = _as_built[model].get(name)
        if first and name in slots and slot.value is first.value and _fits(first.value, tensor):
            # In place, since another layer or a captured graph may hold it too.
            first.value.data.copy_(tensor)
        elif first and isinstance(first.value, Tensor):
            _assign(slot, tensor.to(first.value.device, copy=True))
        elif stored_name.endswith(_HOST_TENSOR):
            _assign(slot, tensor.to("cpu", copy=True))
        else:
            _assign(slot, tensor.to(_device_of(model), copy=True))


def reset_attributes(model: nn.Module) -> None:
    """Gives the attributes that were built as numbers their first values again."""
    note_as_built(model)
    for name, slot in _slots(model).items():
        first = _as_built[model].get(name)
        if first and not isinstance(first.value, Tensor):
            _assign(slot, first.value)


def make_buffers(model: nn.Module) -> None:
    """Turns the tensors that the model was not built with into non-persistent buffers.

    They then move with the model, as one that `forward` makes and keeps would have.
    """
    note_as_built(model)
    for name, slot in _slots(model).items():
        first = _as_built[model].get(name)
        was_a_tensor = first and isinstance(first.value, Tensor)
        if isinstance(slot.value, Tensor) and not was_a_tensor and not _is_item(name):
            layer = model.get_submodule(name.rpartition(".")[0])
            layer.register_buffer(slot.key, slot.holder.pop(slot.key), persistent=False)


def built_otherwise(model: nn.Module, saved: Mapping[str, Tensor]) -> list[str]:
    """Names the saved attributes that this model was built with another value for."""
    note_as_built(model)
    different = []
    for name in names_in(saved):
        first = _as_built[model].get(name)
        if first and first.digest != _decoded(saved[name + _FIRST_DIGEST]):
            different.append(name)
    return different


def is_number(saved: Mapping[str, Tensor], name: str) -> bool:
    return name + _NUMBER in saved


def without(saved: Mapping[str, Tensor], names: list[str]) -> dict[str, Tensor]:
    """Returns the weights without these attributes."""
    dropped = {name + mark for name in names for mark in _MARKS}
    return {name: tensor for name, tensor in saved.items() if name not in dropped}


def _slots(model: nn.Module) -> dict[str, _Slot]:
    """Finds each plain tensor, number and None, by a name such as `layer.scale` or `masks[0]`."""
    slots = {}
    for path, layer in model.named_modules():
        attributes = vars(layer)
        for key in sorted(attributes.keys() - _TORCH_ATTRIBUTES):
            name = f"{path}.{key}".lstrip(".")
            slots[name] = _Slot(attributes, key)
            for index in _indices_of(attributes[key]):
                slots[f"{name}[{index}]"] = _Slot(attributes[key], index)
    return {name: slot for name, slot in slots.items() if _can_be_saved(slot.value)}


def _indices_of(value: Any) -> list[Any]:
    if type(value) not in (list, tuple, dict) or len(value) > _MOST_ITEMS:
        return []
    if isinstance(value, dict):
        return [key for key in value if isinstance(key, str | int)]
    return list(range(len(value)))


def _is_item(name: str) -> bool:
    return name.endswith("]")


def _can_be_saved(value: Any) -> bool:
    if type(value) is Tensor:
        return tensor_format.can_hold(value)
    # An enum's member or a fraction would come back as a bare number.
    is_numpys = type(value).__module__ == "numpy" and isinstance(value, numbers.Real)
    return type(value) in (bool, int, float, type(None)) or is_numpys


def _new_slot(model: nn.Module, name: str) -> _Slot | None:
    """Returns the place for an attribute that a layer of the model does not have yet."""
    path, _, key = name.rpartition(".")
    layer = dict(model.named_modules()).get(path)
    if layer is None or _is_item(name) or hasattr(layer, key):
        return None
    return _Slot(vars(layer), key)


def _assign(slot: _Slot, value: Any) -> None:
    if not isinstance(slot.holder, tuple):
        slot.holder[slot.key] = value


def _fits(tensor: Any, saved: Tensor) -> bool:
    """Whether `saved` can be copied into the value. An expanded view cannot be written to."""
    if not isinstance(tensor, Tensor):
        return False
    return (tensor.shape, tensor.dtype) == (saved.shape, saved.dtype) and 0 not in tensor.stride()


def _device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.zeros(())).device


def _digest(value: Any) -> str:
    """Returns a tensor's hash, or a number as JSON."""
    if isinstance(value, Tensor):
        return sha256({"": value})
    return json.dumps(value, default=lambda number: number.item())


def _encoded(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def _decoded(tensor: Tensor) -> str:
    return bytes(tensor.tolist()).decode()
