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

from gpurun.usercode.code_digests import is_users


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle's, which also gathers the source of the notebook's cells in `cells`."""

    def __init__(self, file: io.BytesIO, to_a_new_child: bool = False) -> None:
        if to_a_new_child:
            # Tensors then stay in shared memory, and locks and queues can be inherited.
            shared = ForkingPickler(io.BytesIO()).dispatch_table
            self.dispatch_table = ChainMap(dict(shared), cloudpickle.Pickler.dispatch_table)
        super().__init__(file)
        self.cells: dict[str, Any] = {}
        self._singletons: Callable[[type], dict[int, str]] = functools.cache(_singletons_of)

    def reducer_override(self, value: Any) -> Any:
        if name := self._singletons(type(value)).get(id(value)):
            return pkgutil.resolve_name, (name,)
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        if len(cell := linecache.cache.get(value.co_filename, ())) > 1:
            self.cells[value.co_filename] = cell
        # cloudpickle may drop the file's name, by which the source is found.
        return marshal.loads, (marshal.dumps(value),)


def _singletons_of(kind: type) -> dict[int, str]:
    """Names the objects of this class that its library keeps, by their ids.

    A copy would not do for these: no seed would reach the generator behind `random.choice`.
    """
    home = kind.__module__
    if home == "builtins" or home not in sys.modules or is_users(home):
        return {}
    kept = vars(sys.modules[home]).items()
    return {id(each): f"{home}:{name}" for name, each in kept if type(each) is kind}


class _Pickled:
    def __init__(self, content: bytes, cells: dict[str, Any]) -> None:
        self._parts = content, cells

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, self._parts


def _load(content: bytes, cells: dict[str, Any]) -> Any:
    # The fast engines read a model's source, and so do tracebacks.
    linecache.cache.update(cells)
    return pickle.loads(content)


def dumps(value: Any, to_a_new_child: bool = False) -> bytes:
    """For `pickle.loads`."""
    pickler = Pickler(file := io.BytesIO(), to_a_new_child)
    pickler.dump(value)
    content = file.getvalue()
    return pickle.dumps(_Pickled(content, pickler.cells)) if pickler.cells else content


@contextmanager
def main_hidden() -> Iterator[None]:
    """A process that is spawned meanwhile does not run the caller's script again."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
