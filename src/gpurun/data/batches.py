"""Batches: tuples, dicts or objects. Finds their inputs and target, and maps their tensors.

To find a batch's tensors, use `all_tensors`. `leaves` is for a model's outputs and for graphs,
where an object must stay closed. Stored runs count on what each opens, and on its order.
"""

import copy
import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from gpurun.contract.errors import InputError
from gpurun.devices.active import ActiveDevice

TARGET_KEYS = ("target", "targets", "label", "labels", "y")
_ROW_KEYS = ("id", "index")
# Its batch_sizes are left out, since they must stay on the CPU.
_PACKED_FIELDS = ("data", "sorted_indices", "unsorted_indices")


class Batch(NamedTuple):
    data: Any
    rows: int
    """0 for the stand-in that a rank gets when a short batch leaves it no row."""
    numbers: Tensor | None = None
    """Of its rows in the data set's split, for an objective that takes them."""


class Features(NamedTuple):
    """What a frozen body makes of a batch's inputs. It takes their place in the batch."""

    values: Tensor
    head: nn.Module


class Batching(NamedTuple):
    """How an epoch's rows are cut into batches, and its batches into steps."""

    size: int
    accumulate: int = 1
    drop_last: bool = False
    smallest: int = 1
    """A last batch below this joins the one before: BatchNorm needs two rows."""

    def starts(self, rows: int) -> list[int]:
        """Returns where each batch begins, and where the last one ends."""
        full, rest = divmod(rows, self.size)
        if self.drop_last and not full:
            raise InputError(
                f"it leaves no batch of {self.size:,} from {rows:,} rows. Lower the batch size.",
                key="train.drop_last",
            )
        if self.drop_last:
            return list(range(0, full * self.size + 1, self.size))
        batches = full
        if rest >= self.smallest or not full:
            batches += 1
        return [*range(0, batches * self.size, self.size), rows]

    def steps(self, batches: int) -> int:
        return math.ceil(batches / self.accumulate)


# Inputs, target and rows


def split_batch(data: Any) -> tuple[Any, Any]:
    """Returns (inputs, target).

    The inputs are one tensor where there is only one. An object is its own input.
    """
    if isinstance(data, (tuple, list)):
        if len(data) == 1:
            return data[0], None
        if len(data) == 2:
            return data[0], data[1]
        return tuple(data[:-1]), data[-1]
    if isinstance(data, Mapping):
        key = _target_key(data)
        inputs = {name: value for name, value in data.items() if name != key}
        if len(inputs) == 1:
            return next(iter(inputs.values())), data.get(key)
        return inputs, data.get(key)
    attribute = _target_attribute(data)
    if attribute:
        return data, getattr(data, attribute)
    return data, None


def join_batch(data: Any, inputs: Any, target: Any) -> Any:
    """Returns a batch of the same form as `data`, with other inputs and another target."""
    if isinstance(data, (tuple, list)):
        if len(data) > 2:
            items = (*inputs, target)
        else:
            items = (inputs, target)[: len(data)]
        is_named = hasattr(data, "_fields")
        return type(data)(*items) if is_named else items
    if isinstance(data, Mapping):
        key = _target_key(data)
        names = [name for name in data if name != key]
        joined = {names[0]: inputs} if len(names) == 1 else dict(inputs)
        if key:
            joined[key] = target
        return joined
    attribute = _target_attribute(data)
    if attribute and getattr(inputs, attribute) is not target:
        return _with_tensors(inputs, {id(getattr(inputs, attribute)): target})
    return inputs


def _target_key(data: Mapping[str, Any]) -> str | None:
    return next((key for key in TARGET_KEYS if key in data), None)


def _target_attribute(data: Any) -> str | None:
    if not is_object(data):
        return None
    names = (name for name in TARGET_KEYS if isinstance(getattr(data, name, None), Tensor))
    return next(names, None)


def _extra_keys(inputs: Mapping[str, Any]) -> list[str]:
    """Returns the keys that only describe the rows, such as their names or numbers."""
    return [key for key, value in inputs.items() if key in _ROW_KEYS or not all_tensors(value)]


def without_extras(inputs: Any) -> Any:
    """Leaves out a dict's keys that only describe the rows. A lone value that is left is bare."""
    if not isinstance(inputs, Mapping):
        return inputs
    extra = _extra_keys(inputs)
    kept = {key: value for key, value in inputs.items() if key not in extra}
    if len(kept) == 1:
        return next(iter(kept.values()))
    return kept or inputs


def beside_extras(function: Callable[[Tensor], Tensor], inputs: Any) -> Any:
    """Applies a function to the inputs if they are one tensor, but for a dict's extra keys."""
    tensor = without_extras(inputs)
    if not isinstance(tensor, Tensor):
        return inputs
    if tensor is inputs:
        return function(tensor)
    return {key: function(value) if value is tensor else value for key, value in inputs.items()}


def count_rows(data: Any) -> int:
    """Counts the rows of a batch that came whole: a detector's targets, or its first tensor's."""
    _, target = split_batch(data)
    if is_list_of_dicts(target):
        return len(target)
    tensors = leaves(data) or leaves(target) or all_tensors(data)
    return next((len(tensor) for tensor in tensors if tensor.ndim), 1)


def is_list_of_dicts(value: Any) -> bool:
    """Whether a value has a dict for each row, as a detector's targets and outputs do."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(item, Mapping) for item in value)


# Finding the tensors


def leaves(data: Any) -> list[Tensor]:
    """Returns the tensors of tuples, lists and dicts, in order. Objects stay closed."""
    if type(data) is tuple and all(isinstance(item, Tensor) for item in data):
        return list(data)
    tensors = []
    for leaf in pytree.tree_iter(data, is_leaf=_is_packed):
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
            continue
        contents = _contents(leaf)
        if contents is not None:
            tensors += leaves(contents)
    return tensors


def all_tensors(data: Any) -> list[Tensor]:
    """Returns a batch's tensors, with those that its objects hold."""
    if isinstance(data, Tensor):
        return [data]
    contents = _attributes(data) if is_object(data) else _contents(data)
    if isinstance(contents, dict):
        contents = contents.values()
    return [tensor for item in contents or () for tensor in all_tensors(item)]


def identifying_tensors(batch: Any) -> list[Tensor]:
    """Returns the tensors that a batch is recognised by.

    Objects are opened only where no input lies outside them, as stored fingerprints need.
    """
    inputs, _ = split_batch(batch)
    return leaves(batch) if leaves(inputs) else all_tensors(batch)


def is_object(value: Any) -> bool:
    """Whether a value is a dataclass or has `.to(device)`, and is no tensor or container."""
    if isinstance(value, (Tensor, tuple, list, str, Mapping, type, nn.Module)):
        return False
    return hasattr(type(value), "to") or dataclasses.is_dataclass(value)


def _attributes(value: Any) -> dict[str, Any]:
    """Returns an object's attributes, whether it has a __dict__ or slots."""
    state = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    attributes: dict[str, Any] = {}
    for part in parts:
        attributes |= part or {}
    return attributes


def _is_packed(value: Any) -> bool:
    return isinstance(value, PackedSequence)


def _contents(leaf: Any) -> Any:
    """Opens a container that pytree takes for a leaf, such as a tokenizer's UserDict."""
    if _is_packed(leaf):
        return {name: getattr(leaf, name) for name in _PACKED_FIELDS}
    if isinstance(leaf, Mapping):
        return dict(leaf)
    if isinstance(leaf, list):
        return list(leaf)
    if isinstance(leaf, tuple):
        return tuple(leaf)
    return None


# Changing the tensors


def mapped(function: Callable[[Tensor], Any], data: Any) -> Any:
    """Applies a function to each tensor in a batch, and keeps its form."""
    if isinstance(data, Tensor):
        return function(data)
    if type(data) is tuple:
        # The usual batch, for which pytree takes as long as a small model's step on a GPU.
        return tuple([mapped(function, item) for item in data])

    def map_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        contents = _contents(leaf)
        if contents is None:
            return _mapped_object(function, leaf) if is_object(leaf) else leaf
        if _is_packed(leaf):
            return leaf._replace(**mapped(function, contents))
        return mapped(function, contents)

    return pytree.tree_map(map_leaf, data, is_leaf=_is_packed)


def sent(data: Any, device: ActiveDevice) -> Any:
    """Moves a batch from the host to the device. An object that has a `to` moves itself."""
    if isinstance(data, Tensor):
        return device.send(data)
    if type(data) is tuple:
        return tuple([sent(item, device) for item in data])

    def move(leaf: Any) -> Any:
        if not (is_object(leaf) and hasattr(leaf, "to")):
            return mapped(device.send, leaf)
        leaf = mapped(device.conform, leaf)
        moved = leaf.to(device.torch_device)
        # It may have moved in place.
        return leaf if moved is None else moved

    return pytree.tree_map(move, data, is_leaf=_is_packed)


def _mapped_object(function: Callable[[Tensor], Any], value: Any) -> Any:
    tensors = all_tensors(value)
    results = {id(tensor): function(tensor) for tensor in tensors}
    if all(results[id(tensor)] is tensor for tensor in tensors):
        return value
    return _with_tensors(value, results)


def _with_tensors(value: Any, by_id: dict[int, Any]) -> Any:
    """Copies an object, with these values in place of the tensors that have those ids."""
    shared = {id(tensor): tensor for tensor in all_tensors(value)}
    return copy.deepcopy(value, shared | by_id)


# Calling the model


def forward(model: nn.Module, inputs: Any) -> Any:
    """Calls the model on a batch's inputs."""
    if isinstance(inputs, (Tensor, PackedSequence)):
        return model(inputs)
    if isinstance(inputs, Features):
        return inputs.head(inputs.values)
    if isinstance(inputs, Mapping):
        return _call_with_keys(model, inputs)
    if isinstance(inputs, (tuple, list)):
        return model(*inputs)
    return model(inputs)


def _call_with_keys(model: nn.Module, inputs: Mapping[str, Any]) -> Any:
    """Calls the model on a dict, without the extra keys that it does not take."""
    extra = _extra_keys(inputs)
    if not extra:
        return model(**inputs)
    parameters = forward_parameters(model)
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return model(**inputs)
    taken = {key: value for key, value in inputs.items() if key in parameters or key not in extra}
    if len(taken) == 1 and not taken.keys() & parameters.keys():
        return model(*taken.values())
    return model(**taken)


def forward_parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(model.forward).parameters
    except ValueError:
        # A compiled function has no signature.
        return {}
