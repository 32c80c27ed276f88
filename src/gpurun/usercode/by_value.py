"""Sends what a notebook or a script defines to a process that cannot import it."""

import functools
import io
import linecache
import marshal
import pickle
import pkgutil
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from gpurun.usercode.libraries import is_users


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle's pickler, which also gathers the source of the notebook's cells in `cells`."""

    def __init__(self, file: io.BytesIO, to_a_new_child: bool = False) -> None:
        if to_a_new_child:
            # Tensors then stay in shared memory, and locks and queues can be inherited.
            shared = ForkingPickler(io.BytesIO()).dispatch_table
            self.dispatch_table = ChainMap(dict(shared), cloudpickle.Pickler.dispatch_table)
        super().__init__(file)
        self.cells: dict[str, Any] = {}
        self._singletons: Callable[[type], dict[int, str]] = functools.cache(_singletons_of)

    def reducer_override(self, value: Any) -> Any:
        singleton = self._singletons(type(value)).get(id(value))
        if singleton:
            return pkgutil.resolve_name, (singleton,)
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        cell = linecache.cache.get(value.co_filename, ())
        # An entry of one item holds no lines yet.
        if len(cell) > 1:
            self.cells[value.co_filename] = cell
        # cloudpickle may drop the file's name, by which the source is found.
        return marshal.loads, (marshal.dumps(value),)


def _singletons_of(kind: type) -> dict[int, str]:
    """Names the objects of this class that its library keeps, by their ids.

    A copy would not do for these: no seed would reach the generator behind `random.choice`.
    """
    module = kind.__module__
    if module == "builtins" or module not in sys.modules or is_users(module):
        return {}
    members = vars(sys.modules[module]).items()
    return {id(each): f"{module}:{name}" for name, each in members if type(each) is kind}


class _WithCells:
    """Unpickles as the value in `content`, after the cells' source has been put in place."""

    def __init__(self, content: bytes, cells: dict[str, Any]) -> None:
        self._content = content
        self._cells = cells

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self._content, self._cells)


def _load(content: bytes, cells: dict[str, Any]) -> Any:
    # The fast engines read a model's source, and so do tracebacks.
    linecache.cache.update(cells)
    return pickle.loads(content)


def dumps(value: Any, to_a_new_child: bool = False) -> bytes:
    """Pickles the value for `pickle.loads`, with the code that a notebook or a script defines."""
    file = io.BytesIO()
    pickler = Pickler(file, to_a_new_child)
    pickler.dump(value)
    content = file.getvalue()
    if not pickler.cells:
        return content
    return pickle.dumps(_WithCells(content, pickler.cells))


@contextmanager
def main_hidden() -> Iterator[None]:
    """Hides the caller's script, so that a process spawned meanwhile does not run it again."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
