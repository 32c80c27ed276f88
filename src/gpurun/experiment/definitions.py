"""Turns the classes and functions of a notebook into a file that defines them again."""

import ast
import dis
import inspect
import linecache
import sys
import sysconfig
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from operator import eq
from types import CodeType, FunctionType, ModuleType
from typing import Any

Statements = dict[str, str]
"""By the global name that each defines, in an order in which they can run."""

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_LONGEST_LITERAL = 10_000
# How a method is called depends on whether its module was imported in the same cell.
_CALL_SET_UP = ("NOP", "PUSH_NULL", "PRECALL", "EXTENDED_ARG")
# What Python, dataclasses and copying put into a class by themselves.
_AUTOMATIC = ("__", "_abc_")


class _Incomplete(Exception):
    """It uses something that has no source, such as a tensor."""


def is_editable(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    is_installed = not file or file.startswith(_INSTALLED) or "site-packages" in file
    return module == "__main__" or not is_installed


def installed_name(value: Any) -> str | None:
    """Such as torch.optim:SGD, for what an installed library defines."""
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str)):
        return None
    if is_editable(module) and module.partition(".")[0] != "gpurun":
        return None
    parts = module.split(".")
    homes = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
    found = (home for home in homes if getattr(sys.modules.get(home), name, None) is value)
    return next((f"{home}:{name}" for home in found), None)


def instructions_of(code: CodeType) -> list[tuple[str, Any]]:
    """What a function does, without its lines, comments and docstring."""
    kept = [each for each in dis.get_instructions(code) if each.opname not in _CALL_SET_UP]
    offsets, found = [each.offset for each in kept], []
    for each in kept:
        if isinstance(value := each.argval, CodeType):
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


def _functions(value: Any) -> list[FunctionType]:
    members = vars(value).values() if isinstance(value, type) else [value]
    inner = (getattr(each, "__func__", None) or getattr(each, "fget", each) for each in members)
    unwrapped = (inspect.unwrap(each) for each in inner if isinstance(each, FunctionType))
    return [each for each in unwrapped if isinstance(each, FunctionType)]


def _located(value: Any) -> tuple[str, dict[str, Any]]:
    """Its text and its globals. `inspect.getsource` cannot find the class of a cell."""
    for function in _functions(value):
        code = function.__code__
        with suppress(SyntaxError, ValueError):
            lines = linecache.getlines(code.co_filename, function.__globals__)
            for node in ast.walk(ast.parse("".join(lines))):
                if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == value.__name__:
                    first = min(each.lineno for each in (node, *node.decorator_list))
                    if first <= code.co_firstlineno <= (node.end_lineno or 0):
                        text = "".join(lines[first - 1 : node.end_lineno])
                        text = ast.unparse(node) if node.col_offset else text.rstrip()
                        return text, function.__globals__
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
        self.defined: list[str] = []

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
        if is_editable(module) and module != "gpurun":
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
        self.defined.append(name)


def _alias(own: str, name: str) -> str:
    return "" if own == name else f" as {name}"


def statements_for(value: Any) -> Statements | None:
    """None unless they are shown to define the same class or function."""
    collector, namespace = _Collector(), {"__name__": "__main__"}
    try:
        collector.add(value.__name__, value)
        text = as_file(collector.statements)
        exec(compile(text, "definitions", "exec", dont_inherit=True), namespace)
        are_same = all(_is_same(collector.values[n], namespace[n]) for n in collector.defined)
    except Exception:
        # A definition is the user's code, and may fail in any way.
        return None
    return collector.statements if are_same else None


def _is_same(live: Any, again: Any) -> bool:
    """A default or a member may have been set otherwise than the text now says."""
    if live is again or type(live) is not type(again):
        return live is again
    if isinstance(live, type):
        bases = ([each.__name__ for each in kind.__mro__] for kind in (live, again))
        own = [n for n, m in vars(live).items() if _functions(m) or not n.startswith(_AUTOMATIC)]
        return eq(*bases) and all(_is_same(vars(live)[n], vars(again).get(n)) for n in own)
    if not (functions := _functions(live)):
        return _is_literal(live) and bool(live == again)
    first, second = functions[0], _functions(again)[0]
    # A variable of an enclosing function is read by another instruction than a global.
    defaults = (
        [*(each.__defaults__ or ()), *(each.__kwdefaults__ or {}).values()]
        for each in (first, second)
    )
    return instructions_of(first.__code__) == instructions_of(second.__code__) and all(
        _is_same(*pair) for pair in zip(*defaults, strict=True)
    )


def as_file(statements: Statements) -> str:
    imports = sorted(each for each in statements.values() if each.startswith(("import ", "from ")))
    rest = [each for each in statements.values() if each not in imports]
    return "\n\n\n".join(filter(None, ("\n".join(imports), *rest))) + "\n"
