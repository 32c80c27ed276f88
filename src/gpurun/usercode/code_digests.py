"""Digests of the user's classes and functions as they are in memory, and of what those read."""

import dis
import functools
import hashlib
import math
import re
import sys
import sysconfig
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

VALUE = "the value of "
"""Starts the key of something that the code may itself change, such as a list or an attribute."""

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# How a method is called depends on whether its module was imported in the same cell.
_CALL_SET_UP = ("NOP", "PUSH_NULL", "PRECALL", "EXTENDED_ARG")
_DEVICE = re.compile(r"cpu|mps|cuda(:\d+)?")
_APPENDS = ([("LOAD_ATTR", "append")], [("LOAD_ATTR", "extend")])
_ASSIGNS_INTO = ([("STORE_SUBSCR", None)], [("COPY", 2)], [("DUP_TOP_TWO", None)])
_LOADS_A_KEY = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF")
_BAGS = ("Namespace", "SimpleNamespace")
_MOST_ITEMS = 1000
_MOST_NUMBERS = 10**5
_MOST_LEVELS = 4


def is_editable(module: str | None) -> bool:
    """Whether the module is a notebook, a script, or a file outside the installed libraries."""
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    is_installed = not file or file.startswith(_INSTALLED) or "site-packages" in file
    return module == "__main__" or not is_installed


def is_users(module: str | None) -> bool:
    """Whether the module is editable, and no part of gpurun."""
    return is_editable(module) and str(module).partition(".")[0] != "gpurun"


def installed_name(value: Any) -> str | None:
    """Returns the shortest name, such as torch.optim:SGD, of what an installed library defines."""
    module = getattr(value, "__module__", None)
    name = getattr(value, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str)):
        return None
    if is_users(module):
        return None
    parts = module.split(".")
    for end in range(1, len(parts) + 1):
        package = ".".join(parts[:end])
        if getattr(sys.modules.get(package), name, None) is value:
            return f"{package}:{name}"
    return None


def instructions_of(code: CodeType) -> list[tuple[str, Any]]:
    """Returns what a function does, without its lines, comments and docstring."""
    kept = [each for each in dis.get_instructions(code) if each.opname not in _CALL_SET_UP]
    offsets = [each.offset for each in kept]
    found = []
    for each in kept:
        value = each.argval
        if isinstance(value, CodeType):
            found += instructions_of(value)
            continue
        if each.opcode in dis.hasjrel:
            value = bisect_left(offsets, value)
        elif type(value) is frozenset:
            value = sorted(map(repr, value))
        elif each.opname == "KW_NAMES":
            value = code.co_consts[each.arg or 0]
        found.append((each.opname.replace("LOAD_METHOD", "LOAD_ATTR"), value))
    return found


def function_behind(member: Any) -> Any:
    """Returns the function of a static method, a class method or a property; else the member."""
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, property):
        return member.fget
    return member


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def digests_of(name: str, value: Any) -> dict[str, str]:
    """Returns the digests of a value and of all that its code reads, by name."""
    found = Digests()
    found.add(name, value)
    return found.by_name


def written_by(instructions: list[tuple[str, Any]], *places: str) -> Iterator[str]:
    """Yields the names that a function sets or fills itself, such as a counter or a log.

    Those do not define it. `places` are the ends of the operations' names, such as GLOBAL or ATTR.
    """
    for at, (operation, name) in enumerate(instructions):
        is_appended_to = instructions[at + 1 : at + 2] in _APPENDS
        # With anything but a whole key in between, it may be part of the index itself.
        is_assigned_into = instructions[at + 2 : at + 3] in _ASSIGNS_INTO and (
            instructions[at + 1][0].startswith(_LOADS_A_KEY)
        )
        verb, _, place = operation.partition("_")
        is_filled = verb == "LOAD" and (is_appended_to or is_assigned_into)
        if place in places and (is_filled or verb == "STORE"):
            yield name


class Digests:
    """Collects digests in `by_name`, following the user's code into whatever it reads."""

    def __init__(self, made: Iterable[object] = ()) -> None:
        """For objects that are `made` already, what their `__init__` would do now is no matter."""
        # By name, since a cell that is run again makes its classes anew.
        self._made = {base.__name__ for each in made for base in type(each).__mro__}
        self.by_name: dict[str, str] = {}
        self._seen: set[int] = set()

    def put(self, name: str, value: Any) -> None:
        """Records the digest of the value as it is."""
        # Two things may go by one name, as when a cell has been run again.
        while self.by_name.setdefault(name, digest(value)) != digest(value):
            name += "'"

    def add(self, name: str, value: Any) -> None:
        """Records the digests of a value, and of the user's code that it holds."""
        if isinstance(value, functools.partial):
            self.add(name, value.func)
            for key, argument in (*enumerate(value.args), *sorted(value.keywords.items())):
                self.add(f"{name}({key})", argument)
        elif isinstance(value, type | FunctionType) and not installed_name(value):
            if id(value) in self._seen:
                return
            self._seen.add(id(value))
            if isinstance(value, type):
                self._add_class(name, value)
            else:
                self._add_function(name, value)
        elif isinstance(value, int | float | str | None) or installed_name(value):
            self.put(name, self.outline(name, value))
        else:
            self.put(VALUE + name, self.outline(name, value))

    def _add_class(self, name: str, kind: Any) -> None:
        """Adds each member under the name that is called.

        So a subclass's new `forward` counts as a change.
        """
        users_bases = [base for base in kind.__mro__ if is_users(base.__module__)]
        library_bases = [base.__name__ for base in kind.__mro__ if base not in users_bases]
        self.put(name, library_bases[:1])
        members: set[str] = set()
        for base in users_bases:
            members.update(vars(base))
        if kind.__name__ in self._made:
            members.discard("__init__")
        for member in sorted(members):
            owners = [base for base in users_bases if member in vars(base)]
            defined = [function_behind(vars(base)[member]) for base in owners]
            for depth, each in enumerate(defined):
                key = f"{name}.{member}{'^' * depth}"
                if isinstance(each, FunctionType):
                    self.add(key, each)
                elif not member.startswith(("__", "_abc_")):
                    self.put(VALUE + key, self.outline(key, each))

    def _add_function(self, name: str, function: Any) -> None:
        code = function.__code__
        namespace = function.__globals__
        if not is_users(namespace.get("__name__")):
            # A library's decorator, or a method that dataclasses has written.
            self.add(name, getattr(function, "__wrapped__", function.__name__))
            return
        instructions = instructions_of(code)
        self.put(name, instructions)
        defaults = list(function.__defaults__ or ())
        defaults += (function.__kwdefaults__ or {}).values()
        for place, default in enumerate(defaults, 1):
            self.add(f"default {place} of {name}", default)
        written = set(written_by(instructions, "GLOBAL", "DEREF"))
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                if variable not in (*written, "__class__"):
                    self.add(variable, cell.cell_contents)
        read = [argument for operation, argument in instructions if operation == "LOAD_GLOBAL"]
        for used in dict.fromkeys(read):
            if used in namespace and used not in written:
                self.add(used, namespace[used])

    def outline(self, name: str, value: Any, levels: int = _MOST_LEVELS) -> Any:
        """Returns what a digest of the value covers. A device does not count, as a run may move."""
        kind = type(value)
        if isinstance(value, str) or f"{kind.__module__}.{kind.__name__}" == "torch.device":
            if _DEVICE.fullmatch(str(value)):
                return "a device"
            return str(value)
        if isinstance(value, int | float | None):
            return value
        if isinstance(value, ModuleType) or installed_name(value):
            return value.__name__
        if isinstance(value, type | FunctionType | functools.partial):
            self.add(getattr(value, "__name__", name), value)
            return getattr(value, "__name__", "")
        if hasattr(kind, "tolist") and hasattr(kind, "shape"):
            # A lazy or a sparse tensor has no such list.
            with suppress(Exception):
                if math.prod(value.shape) > _MOST_NUMBERS:
                    return tuple(value.shape), False
                return tuple(value.shape), digest(value.tolist())
        if is_users(kind.__module__):
            if self._made:
                self._made.add(kind.__name__)
            self.add(kind.__name__, kind)
        is_long = isinstance(value, list | tuple | set | dict) and len(value) > _MOST_ITEMS
        if is_long or not levels:
            return kind.__name__
        return self._outline_contents(name, value, levels - 1)

    def _outline_contents(self, name: str, value: Any, levels: int) -> Any:
        """Outlines what a module, a collection or an object of settings holds."""
        inner = functools.partial(self.outline, name, levels=levels)
        kind = type(value)
        if hasattr(kind, "named_parameters"):
            # Any other weights may be among those that the run trains.
            frozen = [each for each in value.parameters() if not each.requires_grad]
            return repr(value), inner(frozen)
        if isinstance(value, Mapping):
            return sorted((repr(inner(key)), repr(inner(item))) for key, item in value.items())
        if isinstance(value, list | tuple):
            return [repr(inner(item)) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(inner(item)) for item in value)
        if is_users(kind.__module__) or kind.__name__ in _BAGS:
            public = {}
            for attribute, item in getattr(value, "__dict__", {}).items():
                if not attribute.startswith("_") and attribute != "training":
                    public[attribute] = item
            return kind.__name__, inner(public)
        return kind.__name__
