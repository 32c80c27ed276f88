"""Finds the names and the options that stand for a script's objects in an experiment's file."""

import inspect
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from gpurun.config.layers import Table
from gpurun.drafting.watching import Construction
from gpurun.usercode.libraries import is_users
from gpurun.usercode.running import MAIN

_DEEPEST = 2
_MOST_ITEMS = 20


class Names:
    """The script's variables at its first step, and what they hold, by dotted names."""

    def __init__(
        self, script: str, variables: Mapping[str, Any], plain_names: Collection[str]
    ) -> None:
        """Looks into the variables. `plain_names` are those that an import gives too."""
        self.script = script
        self._plain_names = plain_names
        self.values: dict[str, Any] = {}
        level = dict(_members("", variables))
        for _ in range(_DEEPEST + 1):
            self.values |= level
            level = {name: value for outer in level for name, value in _inside(outer, level[outer])}

    def variable_of(self, wanted: object) -> str | None:
        """Returns the shortest name of an object. One that says "train" tells a reader more."""
        found = [name for name, value in self.values.items() if value is wanted]
        return min(found, key=lambda name: "train" not in name.rpartition(".")[2], default=None)

    def spelled(self, variable: str) -> str:
        """Returns a variable's name as an experiment's file has it."""
        if variable.partition(".")[0] in self._plain_names:
            return f"{self.script}:{variable}"
        return f"{self.script}:{MAIN}.{variable}"

    def of(self, wanted: object) -> str | None:
        variable = self.variable_of(wanted)
        return variable and self.spelled(variable)


def _inside(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields what a small dict or list holds, or an object of one of the script's own classes."""
    if isinstance(value, dict | list | tuple) and len(value) > _MOST_ITEMS:
        return iter(())
    contents: Mapping[Any, Any] = {}
    if isinstance(value, dict):
        contents = value
    elif isinstance(value, list | tuple):
        contents = {str(index): item for index, item in enumerate(value)}
    elif is_users(type(value).__module__):
        contents = getattr(value, "__dict__", {})
    return _members(f"{name}.", contents)


def _members(prefix: str, contents: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in contents.items():
        is_public = isinstance(key, str) and re.fullmatch(r"(?!_)\w+", key)
        if is_public and not isinstance(value, ModuleType):
            yield prefix + key, value


def options_of(function: Callable[..., Any], given: Mapping[str, Any]) -> Table | None:
    """Returns the arguments that differ from their defaults, or None if a file cannot hold one."""
    parameters = inspect.signature(function).parameters
    options = {}
    for name, value in given.items():
        default = parameters[name].default if name in parameters else inspect.Parameter.empty
        written = literal(value)
        if value is default or (written is not None and written == literal(default)):
            continue
        # These two keys have a meaning of their own in a part's table.
        if written is None or name in ("name", "data"):
            return None
        options[name] = written
    return options


def construction_options(construction: Construction, skipped: int = 0) -> Table | None:
    """Returns the options that an object was made with, apart from its first arguments."""
    kind = type(construction.made)
    try:
        bound = inspect.signature(kind.__init__).bind(
            None, *construction.args, **construction.kwargs
        )
    except TypeError:
        return None
    given: dict[str, Any] = {}
    for name, value in list(bound.arguments.items())[1 + skipped :]:
        parameter_kind = bound.signature.parameters[name].kind
        if parameter_kind is inspect.Parameter.VAR_POSITIONAL:
            return None
        if parameter_kind is inspect.Parameter.VAR_KEYWORD:
            given |= value
        else:
            given[name] = value
    return options_of(kind.__init__, given)


def literal(value: Any) -> Any:
    """Returns a value as a file would hold it, or None if none can."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, list | tuple | range):
        items = list(map(literal, value))
        return None if None in items else items
    if type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    return None
