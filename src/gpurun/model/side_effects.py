"""Undoes what a trial call changes in a model, so that the training goes on as if without it."""

import argparse
import functools
import operator
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpurun.usercode.libraries import is_users

# For the tensors besides the buffers. A forward pass seldom writes to them, and they may be large.
_MOST_COPIED_BYTES = 64 << 20
_MOST_ITEMS_SEARCHED = 1000
_PLAIN = {bool, int, float, str, bytes, type(None)}
_COLLECTIONS = (dict, list, deque, set)
_WITH_ATTRIBUTES = (nn.Module, SimpleNamespace, argparse.Namespace)
_MISSING = object()


def has_own_attributes(value: object) -> bool:
    """Whether it is a module, a namespace or an object of the user's, and no other library's."""
    if isinstance(value, type | ModuleType) or not hasattr(value, "__dict__"):
        return False
    return isinstance(value, _WITH_ATTRIBUTES) or is_users(type(value).__module__)


class Snapshot:
    """The state that a model and some functions can reach: attributes, closures and globals."""

    def __init__(self, model: nn.Module) -> None:
        self.is_whole = True
        """False once it has met an iterator or a file, which cannot be put back."""
        self._undo_changes: list[Callable[[], object]] = []
        self._undo_last: list[Callable[[], object]] = []
        self._empty: list[Any] = []
        """The collections that are empty, as most of a layer's are."""
        self._waiting: deque[Any] = deque()
        self._seen: dict[int, Any] = {}
        """With the values, so that no later one gets the same id."""
        buffers = [buffer for buffer in model.buffers() if _is_dense(buffer)]
        self._bytes_left = _MOST_COPIED_BYTES + sum(buffer.nbytes for buffer in buffers)
        self.extend(*buffers, model)

    def extend(self, *values: Any) -> None:
        """Adds all that these can reach."""
        self._waiting += values
        while self._waiting:
            value = self._waiting.popleft()
            if type(value) not in _PLAIN and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._add(value)

    def undo_changes(self) -> None:
        """Puts everything back, apart from gradients and the code's own random generators."""
        for undo in self._undo_changes:
            undo()
        for collection in filter(None, self._empty):
            collection.clear()

    def undo_all(self) -> None:
        self.undo_changes()
        for undo in self._undo_last:
            undo()

    def _add(self, value: Any) -> None:
        if isinstance(value, _COLLECTIONS):
            self._add_collection(value)
        elif isinstance(value, Tensor):
            self._add_tensor(value)
        elif isinstance(value, np.ndarray):
            self._add_array(value)
        elif isinstance(value, Iterator):
            self.is_whole = False
        elif isinstance(value, tuple):
            self._waiting += value[:_MOST_ITEMS_SEARCHED]
        elif isinstance(value, torch.Generator | random.Random | np.random.Generator):
            self._add_generator(value)
        elif isinstance(value, np.random.RandomState):
            self._undo_last.append(functools.partial(value.set_state, value.get_state()))
        elif isinstance(value, functools.partial):
            self._waiting += (value.func, value.args, value.keywords)
        elif isinstance(value, MethodType):
            self._waiting += (value.__self__, value.__func__)
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, ModuleType):
            if is_users(value.__name__):
                self._add_collection(vars(value))
        elif has_own_attributes(value):
            # A lazy layer changes its class in its first call.
            self._undo_changes.append(functools.partial(_restore_class, value, type(value)))
            self._waiting += (type(value), vars(value))

    def _add_tensor(self, tensor: Tensor) -> None:
        if tensor.is_leaf and tensor.requires_grad:
            # Taken away, or a backward pass inside the call would add to it.
            self._undo_last.append(functools.partial(setattr, tensor, "grad", tensor.grad))
            tensor.grad = None
        if _is_dense(tensor) and tensor.nbytes <= self._bytes_left:
            self._bytes_left -= tensor.nbytes
            memory = tensor.data
            self._undo_changes.append(functools.partial(_refill, tensor, memory, memory.clone()))

    def _add_array(self, array: Any) -> None:
        if array.flags.writeable and type(array) is np.ndarray and array.nbytes <= self._bytes_left:
            self._bytes_left -= array.nbytes
            self._undo_changes.append(functools.partial(np.copyto, array, array.copy()))

    def _add_collection(self, collection: Any) -> None:
        if not collection:
            self._empty.append(collection)
            return
        if isinstance(collection, dict):
            items = dict(collection)
            self._undo_changes.append(functools.partial(_restore_dict, collection, items))
            values = list(items.values())
        else:
            values = list(collection)
            self._undo_changes.append(functools.partial(_restore_items, collection, values))
        self._waiting += values[:_MOST_ITEMS_SEARCHED]

    def _add_generator(self, generator: Any) -> None:
        undo: Callable[[], object]
        if isinstance(generator, torch.Generator):
            undo = functools.partial(generator.set_state, generator.get_state())
        elif isinstance(generator, np.random.Generator):
            bits = generator.bit_generator
            undo = functools.partial(setattr, bits, "state", bits.state)
        elif isinstance(generator, random.SystemRandom):
            return
        else:
            undo = functools.partial(generator.setstate, generator.getstate())
        self._undo_last.append(undo)

    def _add_function(self, function: FunctionType) -> None:
        namespace = function.__globals__
        self._waiting.append(getattr(function, "__wrapped__", None))
        if not is_users(namespace.get("__name__")):
            return
        self._waiting.append(function.__defaults__)
        for name in _names_in(function.__code__) & namespace.keys():
            value = namespace[name]
            self._undo_changes.append(functools.partial(namespace.__setitem__, name, value))
            self._waiting.append(value)
        for cell in function.__closure__ or ():
            # An empty cell has no contents.
            with suppress(ValueError):
                value = cell.cell_contents
                self._undo_changes.append(functools.partial(setattr, cell, "cell_contents", value))
                self._waiting.append(value)

    def _add_class(self, kind: type) -> None:
        if not is_users(kind.__module__):
            return
        self._waiting += kind.__bases__
        for name, value in vars(kind).items():
            if name == "__call__" or not name.startswith("__"):
                self._undo_changes.append(functools.partial(_restore_member, kind, name, value))
                self._waiting.append(getattr(value, "__func__", value))


@contextmanager
def undone(model: nn.Module) -> Iterator[Snapshot]:
    """Undoes what the block does to the model, and to whatever the snapshot is extended by."""
    snapshot = Snapshot(model)
    try:
        yield snapshot
    finally:
        snapshot.undo_all()


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_nested or tensor.is_inference())


def _refill(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    """Gives a tensor its memory and its values again. An expanded view cannot have changed."""
    if tensor.data_ptr() != memory.data_ptr() or tensor.shape != memory.shape:
        tensor.data = memory
    if memory.is_contiguous() or 0 not in memory.stride():
        memory.copy_(values)


def _restore_dict(mapping: dict[Any, Any], items: dict[Any, Any]) -> None:
    if list(mapping) == list(items) and all(map(operator.is_, mapping.values(), items.values())):
        return
    for key in mapping.keys() - items.keys():
        del mapping[key]
    for key, value in items.items():
        if mapping.get(key, _MISSING) is not value:
            mapping[key] = value
    if list(mapping) != list(items):
        for key in items:
            mapping[key] = mapping.pop(key)


def _restore_items(collection: Any, items: list[Any]) -> None:
    if list(map(id, collection)) == list(map(id, items)):
        return
    collection.clear()
    if isinstance(collection, set):
        collection.update(items)
    else:
        collection.extend(items)


def _restore_class(value: object, kind: type) -> None:
    if type(value) is not kind:
        value.__class__ = kind


def _restore_member(kind: type, name: str, value: Any) -> None:
    if vars(kind).get(name, _MISSING) is not value:
        setattr(kind, name, value)


def _names_in(code: CodeType) -> set[str]:
    """Returns the names that the code and its inner functions may read or set."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
    return names
