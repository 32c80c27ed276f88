"""Reads the user's files without running them: what they import, and whether importing is safe."""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpurun.contract.errors import InputError

_Function = ast.FunctionDef | ast.AsyncFunctionDef


def parse(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes(), str(file))
    except SyntaxError as error:
        line = (error.text or "").strip()
        hint = "\nThat is a notebook command: remove it." if line.startswith(("%", "!")) else ""
        raise InputError(f"{file}, line {error.lineno}: {error.msg}\n  {line}{hint}") from error
    except (OSError, ValueError) as error:
        raise InputError(f"{file}: cannot be read as Python: {error}") from error


def local_files(file: Path) -> list[Path]:
    """The file, and every file beside it that it imports, directly or not."""
    found = [file]
    for current in found:
        for node in ast.walk(parse(current)):
            for path in _imported(node, current, file.parent):
                if path not in found and path.is_file() and path.is_relative_to(file.parent):
                    found.append(path)
    return found


def _imported(node: ast.AST, importer: Path, root: Path) -> Iterator[Path]:
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
        if node.level:
            root = importer.parents[min(node.level, len(importer.parents)) - 1]
    else:
        return
    for name in names:
        folder = root
        for part in filter(None, name.split(".")):
            yield folder / f"{part}.py"
            folder /= part
            yield folder / "__init__.py"


def refuse_work_on_import(file: Path) -> None:
    """Tutorial scripts train or parse arguments at the top level, which importing would run."""
    tree = parse(file)
    functions = {node.name: node for node in tree.body if isinstance(node, _Function)}
    for call in _calls(tree.body):
        if work := _work(call, functions, set()):
            raise InputError(
                f"{file}, line {call.lineno}: importing this file would {work}:\n"
                f"  {ast.unparse(call):.100}\n"
                'Move that part under `if __name__ == "__main__":`, or delete it.'
            )


def _work(call: ast.Call, functions: dict[str, _Function], seen: set[str]) -> str | None:
    callee = call.func
    if isinstance(callee, ast.Attribute):
        receiver = ast.unparse(callee.value).lower()
        if callee.attr in ("parse_args", "parse_known_args"):
            given = [*call.args, *(keyword.value for keyword in call.keywords)]
            explicit = any(isinstance(value, ast.List) for value in given)
            return None if explicit else "parse gpurun's command line"
        if callee.attr == "save" and receiver == "torch":
            return "overwrite a saved file"
        trainer = callee.attr in ("fit", "train") and "trainer" in receiver
        if trainer or callee.attr == "backward" or (callee.attr == "step" and "opt" in receiver):
            return "start training"
    elif isinstance(callee, ast.Name) and callee.id in functions and callee.id not in seen:
        seen.add(callee.id)
        for inner in _calls(functions[callee.id].body):
            if work := _work(inner, functions, seen):
                return work
    return None


def _calls(nodes: Iterable[ast.AST]) -> Iterator[ast.Call]:
    """The calls that run when these statements do."""
    for node in nodes:
        if isinstance(node, _Function | ast.Lambda):
            continue
        if isinstance(node, ast.If) and _is_main_guard(node.test):
            yield from _calls(node.orelse)
            continue
        if isinstance(node, ast.Call):
            yield node
        yield from _calls(ast.iter_child_nodes(node))


def _is_main_guard(test: ast.expr) -> bool:
    text = ast.unparse(test)
    return "__name__ == '__main__'" in text or "'__main__' == __name__" in text
