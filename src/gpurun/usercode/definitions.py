"""Turns the classes and functions of a notebook into a file that defines them again."""

import ast
import dis
import inspect
import linecache
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from gpurun.usercode.code_digests import digests_of, function_behind, installed_name, is_users

Statements = dict[str, str]
"""By the global name that each defines, in an order in which they can run."""

_LONGEST_LITERAL = 10_000


class _Incomplete(Exception):
    """It uses something that has no source, such as a tensor."""


def _places(value: Any) -> Iterator[tuple[str, int | None, dict[str, Any]]]:
    """Files that may define it, each with a line within it and the globals there."""
    members = vars(value).values() if isinstance(value, type) else [value]
    for member in map(function_behind, members):
        if isinstance(member, FunctionType) and hasattr(own := inspect.unwrap(member), "__code__"):
            yield own.__code__.co_filename, own.__code__.co_firstlineno, own.__globals__
    # A class with no methods, such as a dataclass of settings: its file, or else the latest cell.
    if isinstance(value, type) and (module := sys.modules.get(value.__module__)):
        cells = [name for name, kept in linecache.cache.items() if kept[1:2] == (None,)]
        for file in filter(None, (getattr(module, "__file__", None), *reversed(cells))):
            yield file, None, vars(module)


def _located(value: Any) -> tuple[str, dict[str, Any]]:
    """Its text and its globals. `inspect.getsource` cannot find the class of a cell."""
    for file, line, namespace in _places(value):
        lines = linecache.getlines(file, namespace)
        with suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse("".join(lines))):
                if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == value.__name__:
                    first = min(each.lineno for each in (node, *node.decorator_list))
                    if line is None or first <= line <= (node.end_lineno or 0):
                        text = "".join(lines[first - 1 : node.end_lineno]).rstrip()
                        return ast.unparse(node) if node.col_offset else text, namespace
    raise _Incomplete


def source_of(value: Any) -> str | None:
    try:
        return _located(value)[0]
    except _Incomplete:
        return None


def _globals_in(code: CodeType) -> Iterator[str]:
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield each.argval
        elif isinstance(each.argval, CodeType):
            yield from _globals_in(each.argval)


def _is_literal(value: Any) -> bool:
    if type(value) not in (bool, int, float, str, bytes, tuple, list, dict, set, type(None)):
        return False
    with suppress(Exception):
        return len(text := repr(value)) < _LONGEST_LITERAL and ast.literal_eval(text) == value
    return False


class _Collector:
    def __init__(self) -> None:
        self.statements: Statements = {}
        self.values: dict[str, Any] = {}

    def add(self, name: str, value: Any, user: str = "") -> None:
        """`user` is the text that mentions it."""
        if isinstance(value, ModuleType):
            self._import(name, value.__name__, user)
        if name in self.values:
            if self.values[name] is not value:
                raise _Incomplete
            return
        self.values[name] = value
        if isinstance(value, ModuleType):
            return
        if _is_literal(value):
            self.statements[name] = f"{name} = {value!r}"
        elif place := installed_name(value):
            module, _, own = place.partition(":")
            self.statements[name] = f"from {module} import {own}{_alias(own, name)}"
        elif isinstance(value, type | FunctionType) and name != value.__name__:
            self.add(value.__name__, value)
            self.statements[name] = f"{name} = {value.__name__}"
        else:
            self._define(name, value)

    def _import(self, name: str, module: str, user: str) -> None:
        if is_users(module):
            raise _Incomplete
        self.statements[name] = f"import {module}{_alias(module, name)}"
        for node in ast.walk(ast.parse(user)) if name == module else ():
            is_dotted = isinstance(node, ast.Attribute) and ast.unparse(node).startswith(f"{name}.")
            if is_dotted and (inner := ast.unparse(node)) in sys.modules:
                self.statements[inner] = f"import {inner}"

    def _define(self, name: str, value: Any) -> None:
        if not isinstance(value, type | FunctionType):
            raise _Incomplete
        text, namespace = _located(value)
        for used in dict.fromkeys(_globals_in(compile(text, name, "exec", dont_inherit=True))):
            if used in namespace and used != "__name__":
                self.add(used, namespace[used], text)
        self.statements[name] = text


def _alias(own: str, name: str) -> str:
    return "" if own == name else f" as {name}"


def statements_for(value: Any) -> Statements | None:
    """None unless they define the same again: a cell may have changed a base class or a default."""
    collector, namespace = _Collector(), {"__name__": "__main__"}
    try:
        collector.add(value.__name__, value)
        text = as_file(collector.statements)
        exec(compile(text, "definitions", "exec", dont_inherit=True), namespace)
        are_same = digests_of("", value) == digests_of("", namespace[value.__name__])
    except Exception:
        # A definition is the user's code, and may fail in any way.
        return None
    return collector.statements if are_same else None


def as_file(statements: Statements) -> str:
    imports = sorted(each for each in statements.values() if each.startswith(("import ", "from ")))
    rest = [each for each in statements.values() if each not in imports]
    return "\n\n\n".join(filter(None, ("\n".join(imports), *rest))) + "\n"
