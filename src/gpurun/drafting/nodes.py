"""Answers small questions about the nodes of a script's syntax tree."""

import ast
import functools
import re
from pathlib import Path
from typing import Any

from gpurun.usercode import syntax

# Each passes on the items of its first argument.
_WRAPPERS = re.compile(r"enumerate|iter|tqdm\w*|track")
_WITHOUT_EFFECTS = re.compile(
    r"range|len|int|min|max|ceil|floor|size|split|chunk|is_available|DataLoader"
)


@functools.cache
def parsed(file: Path) -> ast.Module:
    return syntax.parse(file, file.read_bytes())


def place_of(file: Path, node: Any) -> str:
    return f"{file.name}, line {node.lineno}"


def spans(node: Any, line: int) -> bool:
    return bool(node.lineno <= line <= node.end_lineno)


def called_name(node: ast.AST) -> str:
    """Returns "step" for `optimizer.step()`, and "" for anything but a call."""
    if not isinstance(node, ast.Call):
        return ""
    return ast.unparse(node.func).rpartition(".")[2]


def may_have_effects(expression: ast.expr) -> bool:
    calls = (node for node in ast.walk(expression) if isinstance(node, ast.Call))
    return not all(_WITHOUT_EFFECTS.fullmatch(called_name(call)) for call in calls)


def without_wrappers(items: ast.expr) -> ast.expr:
    """Returns what `enumerate` or a progress bar goes through."""
    while isinstance(items, ast.Call) and items.args and _WRAPPERS.fullmatch(called_name(items)):
        items = items.args[0]
    return items


def is_assigned(node: ast.AST) -> bool:
    """Whether it is a variable, an attribute or an item that gets a value."""
    return isinstance(getattr(node, "ctx", None), ast.Store)


def all_names(code: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(code) if isinstance(node, ast.Name)}


def assigned_names(code: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(code) if isinstance(node, ast.Name) and is_assigned(node)}


def read_names(code: ast.AST) -> set[str]:
    """Returns the variables in an expression, but not those of an index, which only pick rows."""
    if isinstance(code, ast.Name):
        return {code.id}
    if isinstance(code, ast.Subscript):
        return read_names(code.value)
    return {name for part in ast.iter_child_nodes(code) for name in read_names(part)}
