"""Finds the loops round a script's training step, and how many rounds each has."""

import ast
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from gpurun.drafting.nodes import called_name, may_have_effects, parsed, spans, without_wrappers
from gpurun.usercode import syntax

_LOOPS = ast.For | ast.While | ast.ListComp | ast.GeneratorExp


class Condition(NamedTuple):
    """An `if` that a piece of code is under."""

    test: ast.expr
    outcome: bool
    """The one that leads to that code."""
    block: list[ast.stmt]


class Scope:
    """One of the script's running functions, or its top level, as it is at the first step."""

    def __init__(self, frame: FrameType) -> None:
        self.name = frame.f_code.co_name
        self.line = frame.f_lineno
        self.file = Path(frame.f_code.co_filename)
        self.variables = frame.f_globals | dict(frame.f_locals)
        self.node: ast.AST = parsed(self.file)
        for node in ast.walk(self.node):
            if isinstance(node, ast.FunctionDef) and node.name == self.name and self.is_at(node):
                self.node = node

    def is_at(self, node: Any) -> bool:
        """Whether the line that is running lies in this piece of code."""
        return spans(node, self.line)

    def walk(self) -> Iterator[tuple[Any, list[Condition]]]:
        """Yields its code, with the conditions that it is under and the running line is not."""
        for node, conditions in _walk(self.node, []):
            if isinstance(node, ast.stmt | ast.expr):
                yield node, [each for each in conditions if not any(map(self.is_at, each.block))]

    def value_of(self, expression: ast.expr) -> Any:
        """Evaluates an expression that has no effects. Any other gives None."""
        if may_have_effects(expression):
            return None
        try:
            return eval(ast.unparse(expression), self.variables)
        except Exception:
            return None


class Loop(NamedTuple):
    scope: Scope
    node: Any
    items: Any
    """What it goes through, or None if that is not known."""

    @property
    def length(self) -> int | None:
        return length_of(self.items)


class Loops:
    """The functions and the loops that are running at the first step, from the outermost on."""

    def __init__(self, frames: Sequence[FrameType]) -> None:
        self.scopes = [Scope(frame) for frame in frames]
        self.running: list[Loop] = []
        for scope in self.scopes:
            for node, _ in scope.walk():
                if isinstance(node, _LOOPS) and scope.is_at(node):
                    self.running.append(Loop(scope, node, _items_of(node, scope)))
        self.running = [loop for loop in self.running if not _is_over_phases(loop)]

    @property
    def innermost(self) -> Loop | None:
        return self.running[-1] if self.running else None

    def around(self, scope: Scope, line: int) -> Loop | None:
        """Returns the innermost running loop that repeats this line."""
        callers = self.scopes[: self.scopes.index(scope)]
        found = None
        for loop in self.running:
            if loop.scope in callers or (loop.scope is scope and spans(loop.node, line)):
                found = loop
        return found

    def binds_inside(self, name: str) -> bool:
        """Whether a variable of this name is bound within the loops."""
        return any(self.around(scope, line) for scope, line in self._bindings_of(name))

    def binds_later(self, name: str) -> bool:
        """Whether a variable of this name is bound within the loops, or after them."""
        is_after = any(line >= scope.line for scope, line in self._bindings_of(name))
        return is_after or self.binds_inside(name)

    def _bindings_of(self, name: str) -> Iterator[tuple[Scope, int]]:
        for scope in self.scopes:
            for bound_name, line in syntax.bindings(scope.node):
                if bound_name == name:
                    yield scope, line


def _walk(outer: ast.AST, conditions: list[Condition]) -> Iterator[tuple[ast.AST, list[Condition]]]:
    for node in ast.iter_child_nodes(outer):
        own = conditions
        if isinstance(outer, ast.If) and node in outer.body:
            own = [*conditions, Condition(outer.test, True, outer.body)]
        elif isinstance(outer, ast.If) and node in outer.orelse:
            own = [*conditions, Condition(outer.test, False, outer.orelse)]
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node, own
            yield from _walk(node, own)


def _items_of(loop: ast.AST, scope: Scope) -> Any:
    if not isinstance(loop, ast.For):
        return None
    items = without_wrappers(loop.iter)
    if isinstance(items, ast.Call) and called_name(items) == "trange":
        items = ast.Call(ast.Name("range"), items.args, keywords=[])
    return scope.value_of(items)


def _is_over_phases(loop: Loop) -> bool:
    """Whether it is a loop such as `for phase in ["train", "val"]`, which trains once."""
    is_listed = isinstance(loop.items, list | tuple | dict)
    return is_listed and all(isinstance(item, str) for item in loop.items) and "train" in loop.items


def length_of(items: Any) -> int | None:
    try:
        return len(items)
    except TypeError:
        return None
