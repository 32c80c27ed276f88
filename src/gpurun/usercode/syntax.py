"""Parses the user's files, adapts them to the guard, and finds the names that they use."""

import ast
import dis
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

from gpurun.contract.errors import InputError

READS_A_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_OWN_SCOPES = ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def parse(file: Path, content: bytes) -> ast.Module:
    """Parses a file, or raises an error that shows the line at fault."""
    try:
        return ast.parse(content, str(file))
    except SyntaxError as error:
        line = (error.text or "").strip()
        problem = f"{error.msg}\n  {line}"
        if line.startswith(("%", "!")):
            problem += "\nThat is a notebook command: remove it."
        raise InputError(problem).at(f"{file}, line {error.lineno or 1}") from error
    except ValueError as error:
        raise InputError(f"cannot be read as Python: {error}").at(str(file)) from error


def pass_main_tests(tree: ast.Module) -> None:
    """Has `__name__` compare as "__main__" does.

    The module keeps a name of its own, by which other processes can find its classes.
    """
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            node.left, *node.comparators = map(_as_in_main, [node.left, *node.comparators])


def _as_in_main(operand: ast.expr) -> ast.expr:
    if isinstance(operand, ast.Name) and operand.id == "__name__":
        return ast.copy_location(ast.Constant("__main__"), operand)
    return operand


def let_through(tree: ast.Module, name: str) -> None:
    """Has each `except` that catches everything pass on the exception of this global name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Try) and any(map(_catches_everything, node.handlers)):
            handler = ast.ExceptHandler(ast.Name(name, ast.Load()), name=None, body=[ast.Raise()])
            node.handlers.insert(0, ast.fix_missing_locations(ast.copy_location(handler, node)))


def _catches_everything(handler: ast.ExceptHandler) -> bool:
    return not handler.type or "BaseException" in ast.unparse(handler.type)


def bindings(scope: ast.AST) -> Iterator[tuple[str, int]]:
    """Yields each name that the code binds in its own scope, with the line where it does."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, _DEFINITIONS):
            yield node.name, node.lineno
        elif isinstance(node, ast.alias):
            yield (node.asname or node.name).partition(".")[0], node.lineno
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, node.lineno
        elif not isinstance(node, _OWN_SCOPES):
            yield from bindings(node)


def words_in(code: CodeType) -> Iterator[tuple[str, str]]:
    """Yields each name and string in the code and its inner functions, after its operation."""
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from words_in(instruction.argval)
        elif isinstance(instruction.argval, str):
            yield instruction.opname, instruction.argval
