"""Reads the loops round a script's training step, for what its first steps cannot show.

That is how long it trains, and whether it does anything else at some later step.
"""

import ast
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from gpurun.usercode import syntax

_LOOPS = ast.For | ast.While | ast.ListComp | ast.GeneratorExp
# Each passes on the items of its first argument.
_WRAPPERS = re.compile(r"enumerate|iter|tqdm\w*|track")
_WITHOUT_EFFECTS = re.compile(r"range|len|int|min|max|ceil|floor|size|split|chunk|DataLoader")


class Scope:
    """One of the script's running functions, or its top level, as it is at the first step."""

    def __init__(self, frame: FrameType) -> None:
        self.frame = frame
        self.line = frame.f_lineno
        self.variables = frame.f_globals | dict(frame.f_locals)
        self._file = Path(frame.f_code.co_filename)
        self.node: ast.AST = _parsed(self._file)
        for node in ast.walk(self.node):
            is_running = getattr(node, "name", None) == frame.f_code.co_name
            if isinstance(node, ast.FunctionDef) and is_running and _spans(node, self.line):
                self.node = node
        self.loops = [
            node
            for node, _ in _walk(self.node)
            if isinstance(node, _LOOPS) and _spans(node, self.line)
        ]

    def place(self, node: Any) -> str:
        return f"{self._file.name}, line {node.lineno}"

    def value_of(self, expression: ast.expr) -> Any:
        """Evaluates an expression that has no effects. Any other gives None."""
        calls = (node for node in ast.walk(expression) if isinstance(node, ast.Call))
        if not all(_WITHOUT_EFFECTS.fullmatch(_last_name(call)) for call in calls):
            return None
        try:
            return eval(ast.unparse(expression), self.variables)
        except Exception:
            return None

    def runs(self, conditions: Sequence[tuple[ast.expr, bool]]) -> bool | None:
        """Whether code under these conditions always runs or never does. None if it may change."""
        outcomes: set[bool | None] = set()
        for test, wanted in conditions:
            if self._is_a_switch(test):
                outcomes.add(bool(self.value_of(test)) == wanted)
            else:
                outcomes.add(None)
        if False in outcomes:
            return False
        return None if None in outcomes else True

    def _is_a_switch(self, test: ast.expr) -> bool:
        """Whether the test is of a setting, as `args.dry_run` and `phase == "train"` are."""
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return self._is_a_switch(operand)
            case ast.Compare(comparators=[ast.Constant(str() | None)]):
                return self.value_of(test) is not None
            case ast.Name() | ast.Attribute():
                assigned = (
                    ast.unparse(node)
                    for loop in self.loops
                    for node in ast.walk(loop)
                    if _is_stored(node)
                )
                return ast.unparse(test) not in assigned and type(self.value_of(test)) is not int
        return False


class Loop(NamedTuple):
    scope: Scope
    node: Any
    items: Any
    """What it goes through, or None if that is not known."""

    @property
    def length(self) -> int | None:
        return length_of(self.items)


def length_of(items: Any) -> int | None:
    try:
        return len(items)
    except TypeError:
        return None


class Site(NamedTuple):
    """A piece of code that may run in the course of the training."""

    scope: Scope
    node: Any
    runs: bool | None
    """True at each round of its loop, False never, and None only at some."""
    loop: Loop
    """The innermost of the training's loops that it is in."""

    @property
    def place(self) -> str:
        return self.scope.place(self.node)


class Loops:
    """The loops that are running at the first step, from the outermost on."""

    def __init__(self, frames: Sequence[FrameType]) -> None:
        self.scopes = [Scope(frame) for frame in frames]
        self.running: list[Loop] = []
        self.sites: list[Site] = []
        for scope in self.scopes:
            self._read(scope)

    @property
    def innermost(self) -> Loop | None:
        return self.running[-1] if self.running else None

    def _read(self, scope: Scope) -> None:
        outer = self.innermost
        own = [Loop(scope, node, _items_of(node, scope)) for node in scope.loops]
        own = [loop for loop in own if not _is_over_phases(loop)]
        self.running += own
        for node, conditions in _walk(scope.node):
            if not isinstance(node, ast.stmt | ast.expr):
                continue
            around = [loop for loop in own if _spans(loop.node, node.lineno)]
            loop = around[-1] if around else outer
            # What holds for the step itself holds for its neighbours.
            others = [
                (test, wanted) for test, wanted, block in conditions if not _has(block, scope.line)
            ]
            if loop:
                self.sites.append(Site(scope, node, scope.runs(others), loop))

    def binds_inside(self, name: str) -> bool:
        """Whether a variable of this name is bound within the loops."""
        stores = (site.node for site in self.sites if _is_stored(site.node))
        return any(isinstance(node, ast.Name) and node.id == name for node in stores)

    def binds_later(self, name: str) -> bool:
        """Whether a variable of this name is bound within the loops, or after them."""
        bound = ((scope, each) for scope in self.scopes for each in syntax.bindings(scope.node))
        is_after = any(own == name and line >= scope.line for scope, (own, line) in bound)
        return is_after or self.binds_inside(name)

    def steps_of(self, scheduler: object) -> list[Site]:
        """Returns the calls of a scheduler's `step`."""
        return [
            site
            for site in self.sites
            if isinstance(site.node, ast.Call)
            and isinstance(site.node.func, ast.Attribute)
            and site.node.func.attr == "step"
            and site.runs is not False
            and site.scope.value_of(site.node.func.value) is scheduler
        ]

    def exit_from(self, loop: Loop) -> Site | None:
        """Returns a statement that may end the loop early."""
        for site in self.sites:
            is_own = site.loop is loop and site.scope is loop.scope and site.runs is not False
            if is_own and isinstance(site.node, ast.Break | ast.Return):
                return site
        return None

    def later_change_to(self, objects: Sequence[object]) -> Site | None:
        """Returns an assignment that only some steps make: to one of these, or to requires_grad."""
        watched = set(map(id, objects))
        for site in self.sites:
            if site.runs is not None:
                continue
            if isinstance(site.node, ast.Attribute) and site.node.attr == "requires_grad_":
                return site
            if not _is_stored(site.node):
                continue
            parts = [part for part in ast.walk(site.node) if isinstance(part, ast.Name)]
            is_watched = any(id(site.scope.variables.get(part.id)) in watched for part in parts[:1])
            if is_watched or getattr(site.node, "attr", None) == "requires_grad":
                return site
        return None

    def second_training(self, model: object) -> str | None:
        """Returns a place after the loops where the same model may be trained further."""
        functions = {scope.frame.f_code.co_name for scope in self.scopes[1:]} | {"backward"}
        for scope in self.scopes:
            end = max([scope.line, *(loop.end_lineno or 0 for loop in scope.loops)])
            rebuilt = [
                line
                for name, line in syntax.bindings(scope.node)
                if line > end and scope.variables.get(name) is model
            ]
            for node, conditions in _walk(scope.node):
                if not (isinstance(node, ast.Call) and _last_name(node) in functions):
                    continue
                is_a_method = (
                    isinstance(node.func, ast.Attribute) and _last_name(node) != "backward"
                )
                is_between = end < node.lineno < min(rebuilt, default=node.lineno + 1)
                runs = scope.runs([(test, wanted) for test, wanted, _ in conditions])
                if is_between and not is_a_method and runs is not False:
                    return scope.place(node)
        return None


def setting_by_hand(file: Path) -> str | None:
    """Returns a place where the file writes to an optimizer's groups."""
    for node in ast.walk(_parsed(file)):
        if isinstance(node, ast.For):
            groups: ast.AST = node.iter
        elif isinstance(node, ast.Subscript):
            groups = node.value
        else:
            continue
        stores = (part for part in ast.walk(node) if isinstance(part, ast.Subscript))
        if "param_groups" in ast.unparse(groups) and any(map(_is_stored, stores)):
            return f"{file.name}, line {node.lineno}"
    return None


_Condition = tuple[ast.expr, bool, list[ast.stmt]]
"""A test, the outcome that leads into a block, and that block."""


def _walk(
    scope: ast.AST, conditions: tuple[_Condition, ...] = ()
) -> Iterator[tuple[ast.AST, tuple[_Condition, ...]]]:
    """Yields the nodes of a scope, each with the conditions that it is under."""
    for node in ast.iter_child_nodes(scope):
        own = conditions
        if isinstance(scope, ast.If) and node is not scope.test:
            holds = node in scope.body
            own += ((scope.test, holds, scope.body if holds else scope.orelse),)
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node, own
            yield from _walk(node, own)


def _items_of(loop: ast.AST, scope: Scope) -> Any:
    if not isinstance(loop, ast.For):
        return None
    items = loop.iter
    while isinstance(items, ast.Call) and items.args and _WRAPPERS.fullmatch(_last_name(items)):
        items = items.args[0]
    if isinstance(items, ast.Call) and _last_name(items) == "trange":
        items = ast.Call(ast.Name("range"), items.args, keywords=[])
    return scope.value_of(items)


def _is_over_phases(loop: Loop) -> bool:
    """Whether it is a loop such as `for phase in ["train", "val"]`, which trains once."""
    is_listed = isinstance(loop.items, list | tuple | dict)
    return is_listed and all(isinstance(item, str) for item in loop.items) and "train" in loop.items


@functools.cache
def _parsed(file: Path) -> ast.Module:
    return syntax.parse(file, file.read_bytes())


def _spans(node: Any, line: int) -> bool:
    return bool(node.lineno <= line <= node.end_lineno)


def _has(block: list[ast.stmt], line: int) -> bool:
    return any(_spans(statement, line) for statement in block)


def _is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _last_name(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]
