"""A batch is any tuple or dict of tensors. These functions find the inputs and target in it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

TARGET_KEYS = ("target", "targets", "label", "labels", "y")


class Batch(NamedTuple):
    data: Any
    rows: int
    """0 for the stand-in that a rank gets when a short batch leaves it no row."""
    numbers: Tensor | None = None
    """Of its rows in the data set's split, for an objective that takes them."""


class Features(NamedTuple):
    """In place of a batch's inputs: what the frozen body makes of them."""

    values: Tensor
    head: nn.Module


def split_batch(data: Any) -> tuple[Any, Any]:
    """(inputs, target). The inputs are one tensor where there is only one."""
    if isinstance(data, (tuple, list)):
        if len(data) == 1:
            return data[0], None
        return (data[0] if len(data) == 2 else tuple(data[:-1])), data[-1]
    if isinstance(data, Mapping):
        key = _target_key(data)
        inputs = {name: value for name, value in data.items() if name != key}
        return (next(iter(inputs.values())) if len(inputs) == 1 else inputs), data.get(key)
    return data, None


def join_batch(data: Any, inputs: Any, target: Any) -> Any:
    """`data` in its own form, with other inputs and target."""
    if isinstance(data, (tuple, list)):
        items = (inputs, target)[: len(data)] if len(data) <= 2 else (*inputs, target)
        return _like(data, items)
    if isinstance(data, Mapping):
        key = _target_key(data)
        names = [name for name in data if name != key]
        named = {names[0]: inputs} if len(names) == 1 else inputs
        return {**named, key: target} if key else dict(named)
    return inputs


def _target_key(data: Mapping[str, Any]) -> str | None:
    return next((key for key in TARGET_KEYS if key in data), None)


def _like(original: Any, items: Any) -> Any:
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)


def mapped(function: Callable[[Tensor], Any], data: Any) -> Any:
    # Not torch's pytree, which takes a UserDict, such as a tokenizer's output, for one leaf.
    if isinstance(data, Tensor):
        return function(data)
    if isinstance(data, PackedSequence):
        # Its batch_sizes must stay on the CPU.
        names = ("data", "sorted_indices", "unsorted_indices")
        return data._replace(**{name: mapped(function, getattr(data, name)) for name in names})
    if isinstance(data, Mapping):
        return {name: mapped(function, value) for name, value in data.items()}
    if isinstance(data, (tuple, list)):
        items = [mapped(function, value) for value in data]
        return items if isinstance(data, list) else _like(data, items)
    return data


def leaves(data: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(found.append, data)
    return found


def count_rows(data: Any) -> int:
    """Of a batch that came whole: the length of its first tensor."""
    return next((len(tensor) for tensor in leaves(data) if tensor.ndim), 1)


def forward(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, (Tensor, PackedSequence)):
        return model(inputs)
    if isinstance(inputs, Features):
        return inputs.head(inputs.values)
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, (tuple, list)) else model(inputs)
