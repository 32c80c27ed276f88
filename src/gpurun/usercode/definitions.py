"""Turns the classes and functions of a notebook into a file that defines them again."""

import ast
import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from gpurun.contract import secrets
from gpurun.usercode import syntax
from gpurun.usercode.layers_as_code import expression_for
from gpurun.usercode.libraries import function_behind, installed_name, is_users

Statements = dict[str, str]
"""By the global name that each defines, in an order in which they can run."""

DEVICE = "__device__"
"""The global that gives the file the name of the device that its model will be on."""

DEVICE_NAME = re.compile(r"cpu|mps|cuda(:\d+)?")
_LITERAL_TYPES = (bool, int, float, str, bytes, tuple, list, dict, set, type(None))
_LONGEST_LITERAL = 10_000
_DEEPEST_OUTLINE = 6


class _Incomplete(Exception):
    """A definition uses something that has no source, such as a tensor."""


def statements_for(value: Any) -> Statements | None:
    """Returns the statements that define a class or a function, with all that it uses.

    Returns None unless running them gives the same code again: a cell may have changed a base
    class or a default since.
    """
    collector = _Collector()
    namespace = {"__name__": "__main__", DEVICE: "cpu"}
    try:
        collector.add(value.__name__, value)
        text = as_file(collector.statements)
        exec(compile(text, "definitions", "exec", dont_inherit=True), namespace)
        for name, original in collector.values.items():
            if not _is_literal(original) and _outline(original) != _outline(namespace[name]):
                return None
    except Exception:
        # A definition is the user's code, and may fail in any way.
        return None
    return collector.statements | collector.masked


def statements_for_layers(module: Any) -> Statements | None:
    """Returns a function that makes a module of torch's layers again, under its class's name."""
    expression = expression_for(module)
    if not expression:
        return None
    statements = {"nn": "import torch.nn as nn"}
    if "OrderedDict" in expression:
        statements["OrderedDict"] = "from collections import OrderedDict"
    name = type(module).__name__
    return statements | {name: f"def {name}():\n    return {expression}"}


def _outline(value: Any, depth: int = _DEEPEST_OUTLINE) -> Any:
    """Returns what a class or a function took from outside its text when it was defined."""
    if isinstance(value, ModuleType) or installed_name(value):
        return value.__name__
    if _is_device(value):
        return DEVICE
    if _is_literal(value):
        return value
    inner: list[Any] = []
    if isinstance(value, type):
        members = vars(value).items()
        inner = [*value.__bases__, *(each for name, each in members if _is_written(name, each))]
    elif isinstance(value, FunctionType):
        code = value.__code__
        cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
        inner = [cell.cell_contents for name, cell in cells if name != "__class__"]
        inner += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        inner += [code.co_name, code.co_names, tuple(filter(_is_literal, code.co_consts))]
    if not depth:
        inner = []
    return type(value).__name__, [_outline(function_behind(each), depth - 1) for each in inner]


def _is_written(name: str, member: Any) -> bool:
    """Whether a class has the member from its text, and not from Python or a library."""
    return isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))


def _is_device(value: Any) -> bool:
    if isinstance(value, str):
        return bool(DEVICE_NAME.fullmatch(value))
    return (type(value).__module__, type(value).__name__) == ("torch", "device")


def as_file(statements: Statements) -> str:
    """Joins the statements into a module's text, with the imports first."""
    imports = sorted(each for each in statements.values() if each.startswith(("import ", "from ")))
    others = [each for each in statements.values() if each not in imports]
    blocks = ["\n".join(imports), *others]
    return "\n\n\n".join(filter(None, blocks)) + "\n"


def source_of(value: Any) -> str | None:
    """Returns the text of a class or a function alone, if that can be found."""
    try:
        text, _ = _find_source(value)
    except _Incomplete:
        return None
    return text


def with_constants_as_set(content: bytes, module: ModuleType) -> bytes:
    """Adds a line to a module's source for each constant that has another value by now."""
    changed = {}
    with suppress(SyntaxError, ValueError):
        for node in ast.parse(content).body:
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                    now = vars(module).get(name)
                    is_changed = name in vars(module) and _is_another_constant(now, value)
                    if is_changed and secrets.masked(now, name) == now:
                        changed[name] = f"\n{name} = {now!a}  # As it was when the run began.\n"
    return content + "".join(changed.values()).encode()


def _is_another_constant(now: Any, written: ast.expr | None) -> bool:
    with suppress(ValueError, TypeError):
        is_plain = _is_literal(now) and not _is_device(now)
        return bool(written and is_plain and ast.literal_eval(written) != now)
    return False


def users_sources(value: Any) -> Statements:
    """Returns the text of the user's class or function and, if possible, of what it uses."""
    if not isinstance(value, type | FunctionType) or not is_users(value.__module__):
        return {}
    return statements_for(value) or {value.__name__: source_of(value) or ""}


def sources_in_main() -> list[str]:
    """Returns the text of the script that is running, or of the notebook's cells."""
    main = sys.modules["__main__"]
    files = [getattr(main, "__file__", None), *_cells()]
    return ["".join(linecache.getlines(file)) for file in files if file]


def _cells() -> list[str]:
    # A cell's entry has None for the time of its last change.
    return [name for name, entry in linecache.cache.items() if entry[1:2] == (None,)]


class _Collector:
    """Gathers a statement for a global, after those for the globals that it uses."""

    def __init__(self) -> None:
        self.statements: Statements = {}
        self.masked: Statements = {}
        """What is to be stored in place of those statements that hold a secret."""
        self.values: dict[str, Any] = {}

    def add(self, name: str, value: Any, used_in: str = "") -> None:
        """Adds the statement that defines a name, and those that it needs.

        `used_in` is the text that mentions the name.
        """
        if isinstance(value, ModuleType):
            self._add_import(name, module=value.__name__, used_in=used_in)
        if name in self.values:
            if self.values[name] is not value:
                raise _Incomplete
            return
        self.values[name] = value
        if not isinstance(value, ModuleType):
            self.statements[name] = self._statement_for(name, value)

    def _statement_for(self, name: str, value: Any) -> str:
        """Returns the statement that gives the name this value, and adds those that it needs."""
        if _is_device(value) and isinstance(value, str):
            return f"{name} = {DEVICE}"
        if _is_device(value):
            self.statements["torch"] = "import torch"
            return f"{name} = torch.device({DEVICE})"
        if _is_literal(value):
            masked = secrets.masked(value, name, suspects_all_variables=True)
            self.masked[name] = f"{name} = {masked!r}"
            return f"{name} = {value!r}"
        installed = installed_name(value)
        if installed:
            module, _, attribute = installed.partition(":")
            return f"from {module} import {_aliased(attribute, alias=name)}"
        if not isinstance(value, type | FunctionType):
            raise _Incomplete
        if name != value.__name__:
            self.add(value.__name__, value)
            return f"{name} = {value.__name__}"
        text, namespace = _find_source(value)
        code = compile(text, name, "exec", dont_inherit=True)
        read = [word for action, word in syntax.words_in(code) if action in syntax.READS_A_GLOBAL]
        for used in dict.fromkeys(read):
            if used in namespace and used != "__name__":
                self.add(used, namespace[used], used_in=text)
        return text

    def _add_import(self, name: str, *, module: str, used_in: str) -> None:
        """Imports the module, and the submodules that the text reaches through it."""
        if is_users(module):
            raise _Incomplete
        self.statements[name] = f"import {_aliased(module, alias=name)}"
        if name != module:
            return
        for node in ast.walk(ast.parse(used_in)):
            if not isinstance(node, ast.Attribute):
                continue
            dotted = ast.unparse(node)
            if dotted.startswith(f"{name}.") and dotted in sys.modules:
                self.statements[dotted] = f"import {dotted}"


def _aliased(name: str, *, alias: str) -> str:
    if name == alias:
        return name
    return f"{name} as {alias}"


def _is_literal(value: Any) -> bool:
    if type(value) not in _LITERAL_TYPES:
        return False
    with suppress(Exception):
        text = repr(value)
        return len(text) < _LONGEST_LITERAL and ast.literal_eval(text) == value
    return False


def _find_source(value: Any) -> tuple[str, dict[str, Any]]:
    """Returns a definition's text and its globals. `inspect` cannot find the class of a cell."""
    for file, line, namespace in _likely_files(value):
        lines = linecache.getlines(file, namespace)
        with suppress(SyntaxError, ValueError):
            text = _definition_in(lines, value.__name__, line)
            if text:
                return text, namespace
    raise _Incomplete


def _likely_files(value: Any) -> Iterator[tuple[str, int | None, dict[str, Any]]]:
    """Yields files that may define it, each with a line of the definition and the globals there."""
    members = [value]
    if isinstance(value, type):
        members = list(vars(value).values())
    for member in map(function_behind, members):
        if not isinstance(member, FunctionType):
            continue
        function = inspect.unwrap(member)
        if hasattr(function, "__code__"):
            code = function.__code__
            yield code.co_filename, code.co_firstlineno, function.__globals__
    # A class with no methods, such as a dataclass of settings: its file, or else the latest cell.
    module = sys.modules.get(value.__module__)
    if isinstance(value, type) and module:
        for file in (getattr(module, "__file__", None), *reversed(_cells())):
            if file:
                yield file, None, vars(module)


def _definition_in(lines: list[str], name: str, line: int | None) -> str | None:
    """Returns the text of the class or function of this name that covers the line, unindented."""
    for node in ast.walk(ast.parse("".join(lines))):
        if not isinstance(node, ast.ClassDef | ast.FunctionDef) or node.name != name:
            continue
        first = min(each.lineno for each in (node, *node.decorator_list))
        last = node.end_lineno or 0
        if line is not None and not first <= line <= last:
            continue
        if node.col_offset:
            return ast.unparse(node)
        return "".join(lines[first - 1 : last]).rstrip()
    return None
