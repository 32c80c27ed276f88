"""Looks in a script's loops for what could make a later step differ from the first three.

No proof on those steps can show that. What is found here is only ever a reason to mark the draft.
"""

import ast
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpurun.drafting.loops import (
    Condition,
    Loop,
    Loops,
    Scope,
    called_name,
    may_have_effects,
    parsed,
    without_wrappers,
)
from gpurun.usercode import syntax

_NUMBERS = (int, float, bool)
_CHANGING_CALLS = ("requires_grad_", "clamp_", "clip_", "clip_grad_value_", "add_param_group")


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
        return _place(self.scope.file, self.node)


class LaterSteps:
    """The code that the running loops repeat, apart from what a setting switches off."""

    def __init__(self, loops: Loops, files: Sequence[Path]) -> None:
        self._loops = loops
        self._files = files
        self._counters: dict[Scope, set[str]] = {}
        """The variables that tell one round from another, such as `epoch`."""
        self._sites: list[Site] = []
        for scope in loops.scopes:
            self._read(scope)

    def _read(self, scope: Scope) -> None:
        repeated = []
        for node, conditions in scope.walk():
            loop = self._loops.around(scope, node.lineno)
            if loop:
                repeated.append((node, conditions, loop))
        self._counters[scope] = self._find_counters(scope, [node for node, _, _ in repeated])
        changing = set(self._counters[scope])
        for loop in self._loops.running:
            if loop.scope is scope:
                changing |= _stored_names(loop.node)
        # A word, such as the phase "train", is the same at each step.
        changing -= {name for name, value in scope.variables.items() if isinstance(value, str)}
        for node, conditions, loop in repeated:
            settled = [each for each in conditions if _is_settled(each, changing)]
            if all(bool(scope.value_of(each.test)) == each.outcome for each in settled):
                self._sites.append(Site(scope, node, loop, is_occasional=settled != conditions))

    def _find_counters(self, scope: Scope, repeated: Sequence[ast.AST]) -> set[str]:
        """Finds the numbers that count rounds, and those that are computed from them."""
        numbers = {name for name, value in scope.variables.items() if type(value) in _NUMBERS}
        counters = self._passed_counters(scope)
        for node in repeated:
            if isinstance(node, ast.For | ast.AugAssign):
                counters |= _names(node.target) & numbers
            elif isinstance(node, ast.Assign) and _read_names(node.value) & counters:
                counters |= _stored_names(node) & numbers
        return counters

    def _passed_counters(self, scope: Scope) -> set[str]:
        """Returns the parameters that have the value of a caller's counter."""
        if not isinstance(scope.node, ast.FunctionDef):
            return set()
        passed = [
            caller.variables[name]
            for caller, counters in self._counters.items()
            for node, _ in caller.walk()
            if isinstance(node, ast.Call) and caller.is_at(node)
            for name in _names(node) & counters
        ]
        parameters = (node.arg for node in ast.walk(scope.node.args) if isinstance(node, ast.arg))
        return {name for name in parameters if _is_among(scope.variables.get(name), passed)}

    def steps_of(self, scheduler: Any) -> list[Site]:
        """Returns the calls of a scheduler's `step`."""
        calls = [site for site in self._sites if isinstance(site.node, ast.Call)]
        return [site for site in calls if site.scope.value_of(site.node.func) == scheduler.step]

    def exit_from(self, loop: Loop) -> str | None:
        """Returns a place that may end the loop early."""
        for site in self._sites:
            is_own = site.loop is loop and site.scope is loop.scope
            if is_own and isinstance(site.node, ast.Break | ast.Return):
                return site.place
        return None

    def varying_input(self, objects: Collection[object]) -> str | None:
        """Returns a place that at some round changes the step's inputs, or one of these."""
        ids = set(map(id, objects))
        for scope in self._loops.scopes:
            sites = [site for site in self._sites if site.scope is scope]
            read = (site.node for site in sites if not _is_stored(site.node))
            used = {node.id for node in read if isinstance(node, ast.Name)}
            held = {name for name in used if id(scope.variables.get(name)) in ids}
            statements = [site for site in reversed(sites) if isinstance(site.node, ast.stmt)]
            # Backward from the step, and then from the end of the round before.
            statements.sort(key=lambda site: site.node.lineno > site.scope.line)
            found = self._follow_back(statements, held)
            if found:
                return found.place
        return None

    def _follow_back(self, statements: Sequence[Site], held: set[str]) -> Site | None:
        """Follows the step's inputs through these statements, to one that depends on the round."""
        needed = set(held)
        for site in statements:
            node = site.node
            scope = site.scope
            is_running = scope.is_at(node)
            if isinstance(node, ast.Continue) and site.is_occasional and node.lineno < scope.line:
                return site
            if isinstance(node, ast.For) and is_running:
                source = without_wrappers(node.iter)
                if site.loop is self._loops.innermost and self._reads_a_counter(source, scope):
                    return site
                needed = needed - _names(node.target) | _read_names(source) - self._counters[scope]
            if not isinstance(node, ast.Assign | ast.AugAssign | ast.Expr):
                continue
            stored = _stored_names(node)
            value = without_wrappers(node.value)
            if not is_running and not stored & needed:
                continue
            is_the_step = is_running and scope is self._loops.scopes[-1]
            is_made_anew = stored & held and not stored & _names(node.value)
            if (is_the_step or not is_running) and self._reads_a_counter(value, scope):
                return site
            if site.is_occasional or (is_made_anew and not is_running):
                return site
            if isinstance(node, ast.Assign):
                needed -= stored - held
            needed |= _read_names(value) - self._counters[scope]
        return None

    def _reads_a_counter(self, expression: ast.expr, scope: Scope) -> bool:
        """Whether it reads one, itself or as a global of a function or a module that it calls."""
        names = _read_names(expression)
        top = self._loops.scopes[0]
        for name in list(names):
            callee = scope.variables.get(name)
            code = getattr(getattr(callee, "forward", callee), "__code__", None)
            if (
                code
                and Path(code.co_filename) == top.file
                and self._counters[top] & set(code.co_names)
            ):
                return True
        return bool(names & self._counters[scope])

    def change_by_hand(self, attributes: Collection[str]) -> str | None:
        """Returns a place that sets one of these attributes, or changes weights in place."""
        for file, node in self._reachable():
            is_set = (
                isinstance(node, ast.Attribute) and _is_stored(node) and node.attr in attributes
            )
            if is_set or (isinstance(node, ast.Call) and called_name(node) in _CHANGING_CALLS):
                return _place(file, node)
        return None

    def rate_by_hand(self) -> str | None:
        """Returns a place that writes to an optimizer's groups, or makes a scheduler."""
        for file, node in self._reachable():
            if (
                isinstance(node, ast.Call)
                and "lr_scheduler" in ast.unparse(node.func)
                and node.args
            ):
                if called_name(node) != "step":
                    return _place(file, node)
            elif isinstance(node, ast.For) and "param_groups" in ast.unparse(node.iter):
                if any(map(_written_table, ast.walk(node))):
                    return _place(file, node)
            elif "param_groups" in _written_table(node):
                return _place(file, node)
        return None

    def _reachable(self) -> Iterator[tuple[Path, ast.AST]]:
        """Yields the loops' code, and that of the project's functions which it calls by name."""
        running = {scope.name for scope in self._loops.scopes}
        functions = [
            (file, node)
            for file in self._files
            for node in ast.walk(parsed(file))
            if isinstance(node, ast.FunctionDef) and node.name not in (*running, "forward", "step")
        ]
        found: list[tuple[Path, ast.AST]] = [(site.scope.file, site.node) for site in self._sites]
        # The list grows as calls are found.
        for file, node in found:
            yield file, node
            if isinstance(node, ast.Call):
                called = [each for each in functions if each[1].name == called_name(node)]
                functions = [each for each in functions if each not in called]
                found += [
                    (own_file, part) for own_file, function in called for part in ast.walk(function)
                ]

    def second_training(self, model: object) -> str | None:
        """Returns another place that may train the model, before its variable is bound again."""
        scopes = self._loops.scopes
        trainers = {"backward"}
        if not _has_condition(scopes[-1]):
            trainers |= {scope.name for scope in scopes[1:]}
        for scope in scopes:
            rebuilt = [
                line
                for name, line in syntax.bindings(scope.node)
                if line > scope.line
                and scope.variables.get(name) is model
                and not self._loops.around(scope, line)
            ]
            last_line = min(rebuilt, default=None)
            for node, conditions in scope.walk():
                is_training = isinstance(node, ast.Call) and _function_name(node) in trainers
                if (
                    is_training
                    and not conditions
                    and scope.line < node.lineno < (last_line or node.lineno + 1)
                ):
                    return _place(scope.file, node)
        return None


def _has_condition(scope: Scope) -> bool:
    """Whether the running line is under an `if`, as in a function that also evaluates."""
    return any(isinstance(node, ast.If) and scope.is_at(node) for node, _ in scope.walk())


def _function_name(call: ast.Call) -> str:
    """Returns the called name, but not a method's such as `model.train`."""
    if called_name(call) == "backward":
        return "backward"
    return ast.unparse(call.func)


def _is_settled(condition: Condition, changing: set[str]) -> bool:
    """Whether a test comes out alike in every round, as `args.dry_run` does."""
    return not may_have_effects(condition.test) and not _names(condition.test) & changing


def _written_table(node: ast.AST) -> str:
    """Returns the code of the dict that this node writes to, or nothing."""
    if isinstance(node, ast.Subscript) and _is_stored(node):
        return ast.unparse(node.value)
    if isinstance(node, ast.Call) and called_name(node) == "update":
        return ast.unparse(node.func)
    return ""


def _names(code: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(code) if isinstance(node, ast.Name)}


def _stored_names(code: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(code) if isinstance(node, ast.Name) and _is_stored(node)}


def _read_names(code: ast.AST) -> set[str]:
    """Returns the variables in an expression, but not those of an index, which only pick rows."""
    if isinstance(code, ast.Name):
        return {code.id}
    parts: Iterable[ast.AST] = (
        [code.value] if isinstance(code, ast.Subscript) else ast.iter_child_nodes(code)
    )
    return {name for part in parts for name in _read_names(part)}


def _is_among(value: object, counters: Sequence[object]) -> bool:
    return any(type(value) is type(each) and value == each for each in counters)


def _is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _place(file: Path, node: Any) -> str:
    return f"{file.name}, line {node.lineno}"
