"""Batches: any tuple or dict of tensors. Finds their inputs and target, and maps their tensors."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from gpurun.contract.errors import InputError

TARGET_KEYS = ("target", "targets", "label", "labels", "y")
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


def split_batch(data: Any) -> tuple[Any, Any]:
    """Returns (inputs, target). The inputs are one tensor where there is only one."""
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
    return inputs


def _target_key(data: Mapping[str, Any]) -> str | None:
    return next((key for key in TARGET_KEYS if key in data), None)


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
            return leaf
        if _is_packed(leaf):
            return leaf._replace(**mapped(function, contents))
        return mapped(function, contents)

    return pytree.tree_map(map_leaf, data, is_leaf=_is_packed)


def leaves(data: Any) -> list[Tensor]:
    """Returns a batch's tensors, in order."""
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


def count_rows(data: Any) -> int:
    """Counts the rows of a batch that came whole, by the length of its first tensor."""
    return next((len(tensor) for tensor in leaves(data) if tensor.ndim), 1)


def forward(model: nn.Module, inputs: Any) -> Any:
    """Calls the model on a batch's inputs."""
    if isinstance(inputs, (Tensor, PackedSequence)):
        return model(inputs)
    if isinstance(inputs, Features):
        return inputs.head(inputs.values)
    if isinstance(inputs, Mapping):
        return model(**inputs)
    if isinstance(inputs, (tuple, list)):
        return model(*inputs)
    return model(inputs)
