"""Gathers the code that a script's loops repeat, and the variables that count their rounds."""

import ast
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpurun.drafting import nodes
from gpurun.drafting.loops import Condition, Loop, Loops, Scope

_NUMBERS = (int, float, bool)


class Site(NamedTuple):
    """A statement or an expression that the loops repeat."""

    scope: Scope
    node: Any
    loop: Loop
    """The innermost of the running loops that it is in."""
    is_occasional: bool
    """Only some of that loop's rounds run it."""

    @property
    def place(self) -> str:
        return nodes.place_of(self.scope.file, self.node)

    @property
    def is_running(self) -> bool:
        """Whether the first backward pass happens within it."""
        return self.scope.is_at(self.node)


class RepeatedCode:
    """The code in the running loops, apart from what a setting switches off."""

    def __init__(self, loops: Loops, files: Sequence[Path]) -> None:
        self.loops = loops
        self.sites: list[Site] = []
        self.counters: dict[Scope, set[str]] = {}
        """The variables that tell one round from another, such as `epoch`."""
        self._files = files
        for scope in loops.scopes:
            self.counters[scope] = self._find_counters(scope)
            self.sites += self._find_sites(scope)

    def _in_loops(self, scope: Scope) -> Iterator[tuple[Any, list[Condition], Loop]]:
        for node, conditions in scope.walk():
            loop = self.loops.around(scope, node.lineno)
            if loop:
                yield node, conditions, loop

    def _find_counters(self, scope: Scope) -> set[str]:
        """Finds the numbers that count rounds, and those that are computed from them."""
        numbers = {name for name, value in scope.variables.items() if type(value) in _NUMBERS}
        counters = self._passed_counters(scope)
        for node, _, _ in self._in_loops(scope):
            if isinstance(node, ast.For | ast.AugAssign):
                counters |= nodes.all_names(node.target) & numbers
            elif isinstance(node, ast.Assign) and nodes.read_names(node.value) & counters:
                counters |= nodes.assigned_names(node) & numbers
        return counters

    def _passed_counters(self, scope: Scope) -> set[str]:
        """Returns a function's parameters that have the value of a caller's counter."""
        if not isinstance(scope.node, ast.FunctionDef):
            return set()
        passed = []
        for caller, counters in self.counters.items():
            for node, _ in caller.walk():
                if isinstance(node, ast.Call) and caller.is_at(node):
                    passed += [caller.variables[name] for name in nodes.all_names(node) & counters]
        parameters = (node.arg for node in ast.walk(scope.node.args) if isinstance(node, ast.arg))
        return {name for name in parameters if _is_among(scope.variables.get(name), passed)}

    def _find_sites(self, scope: Scope) -> Iterator[Site]:
        """Yields the code in the loops, unless it is under an `if` that no round passes."""
        changing = set(self.counters[scope])
        for loop in self.loops.running:
            if loop.scope is scope:
                changing |= nodes.assigned_names(loop.node)
        # A word, such as the phase "train", is the same at each step.
        changing -= {name for name, value in scope.variables.items() if isinstance(value, str)}
        for node, conditions, loop in self._in_loops(scope):
            constant = [each for each in conditions if _is_constant(each.test, changing)]
            if all(bool(scope.value_of(each.test)) == each.outcome for each in constant):
                yield Site(scope, node, loop, is_occasional=constant != conditions)

    def reads_a_counter(self, expression: ast.expr, scope: Scope) -> bool:
        """Whether it reads one, itself or as a global of a function or a module that it calls."""
        names = nodes.read_names(expression)
        top = self.loops.scopes[0]
        for name in names:
            callee = scope.variables.get(name)
            code = getattr(getattr(callee, "forward", callee), "__code__", None)
            if not code or Path(code.co_filename) != top.file:
                continue
            if self.counters[top] & set(code.co_names):
                return True
        return bool(names & self.counters[scope])

    def with_called_functions(self) -> Iterator[tuple[Path, ast.AST]]:
        """Yields the loops' code, and that of the project's functions which it calls by name."""
        left_out = {"forward", "step", *(scope.name for scope in self.loops.scopes)}
        not_yet_called: dict[str, list[tuple[Path, ast.AST]]] = {}
        for file in self._files:
            for node in ast.walk(nodes.parsed(file)):
                if isinstance(node, ast.FunctionDef) and node.name not in left_out:
                    not_yet_called.setdefault(node.name, []).append((file, node))
        found: list[tuple[Path, ast.AST]] = [(site.scope.file, site.node) for site in self.sites]
        # The list grows as calls are found.
        for file, node in found:
            yield file, node
            for own_file, function in not_yet_called.pop(nodes.called_name(node), []):
                found += [(own_file, part) for part in ast.walk(function)]


def _is_constant(test: ast.expr, changing: set[str]) -> bool:
    """Whether a test comes out alike in every round, as `args.dry_run` does."""
    return not nodes.may_have_effects(test) and not nodes.all_names(test) & changing


def _is_among(value: object, counters: Sequence[object]) -> bool:
    return any(type(value) is type(each) and value == each for each in counters)
