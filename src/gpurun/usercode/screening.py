"""Reads the user's files without running them, to see whether importing them is safe."""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gpurun.contract.errors import InputError

_FILES_REMEMBERED = 256
_TRAINS = "start training"
_SAVES = "overwrite a saved file"
_PARSES = "parse gpurun's command line"
_OPTIMIZER = re.compile(r"(.*_)?opt(im(i[sz]er)?)?(_?[a-z]|_?\d+|_gen|_disc|_ft)?")
_MODEL = re.compile(r"(.*_)?(model|net|checkpoint|ckpt)")
_RUNS_LATER = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.GeneratorExp
_YIELDS = (ast.Yield, ast.YieldFrom)
_Found = Iterator[tuple[ast.Call, str]]
"""Calls, each with the work that it does."""


def _parse(file: Path, content: bytes) -> ast.Module:
    try:
        return ast.parse(content, str(file))
    except SyntaxError as error:
        line = (error.text or "").strip()
        problem = f"{error.msg}\n  {line}"
        if line.startswith(("%", "!")):
            problem += "\nThat is a notebook command: remove it."
        raise InputError(problem).at(f"{file}, line {error.lineno}") from error
    except ValueError as error:
        raise InputError(f"cannot be read as Python: {error}").at(str(file)) from error


# By content, since a sweep reads the same files several times for each trial.
@functools.lru_cache(maxsize=_FILES_REMEMBERED)
def refuse_work_on_import(file: Path, content: bytes) -> None:
    """Refuses a file whose import is sure to train, save its model or parse the command line."""
    tree = _parse(file, content)
    for call, work in _Script(tree).find_work(tree.body, in_loop=False):
        raise InputError(
            f"importing this file would {work}:\n"
            f"  {ast.unparse(call):.100}\n"
            'Move that part under `if __name__ == "__main__":`, or delete it.'
        ).at(f"{file}, line {call.lineno}")


class _Script:
    """Follows the code that an import is sure to run, into the file's own functions."""

    def __init__(self, tree: ast.Module) -> None:
        self._definitions = {
            node.name: node
            for node in tree.body
            if isinstance(node, ast.FunctionDef | ast.ClassDef)
        }
        self._values = _assigned_values(tree)
        self._tests_of_parameters: set[ast.expr] = set()
        for definition in self._definitions.values():
            if isinstance(definition, ast.FunctionDef):
                self._tests_of_parameters.update(_tests_of_parameters(definition))
        self._followed: dict[tuple[str, bool], str | None] = {}

    def find_work(self, nodes: Sequence[ast.AST], in_loop: bool) -> _Found:
        """Yields the calls among these statements that train, save or parse the command line."""
        exits: tuple[type[ast.AST], ...] = (ast.Return,)
        if in_loop:
            exits = (ast.Return, ast.Continue)
        for place, node in enumerate(nodes):
            yield from self._in_node(node, in_loop)
            if _contains([node], exits):
                yield from _despite_guard(self.find_work(nodes[place + 1 :], in_loop), in_loop)
                return

    def _in_node(self, node: ast.AST, in_loop: bool) -> _Found:
        match node:
            case ast.If(test, body, orelse):
                yield from self._in_branches(test, body, orelse, in_loop)
            case ast.IfExp(test, then, otherwise):
                yield from self._in_branches(test, [then], [otherwise], in_loop)
            case ast.BoolOp(values=[first, *_]) | ast.Match(subject=first):
                yield from self._in_node(first, in_loop)
            case ast.While(test) if self._truth(test) is False:
                return
            case ast.For(iter=head, body=body) | ast.While(test=head, body=body):
                yield from self._in_node(head, in_loop)
                yield from self.find_work(body, in_loop=True)
            case ast.Try(body, handlers, _, finalbody):
                catches_exit = any(map(_catches_exit, handlers))
                for call, work in self.find_work([*body, *finalbody], in_loop):
                    if work != _PARSES or not catches_exit:
                        yield call, work
            case _ if not isinstance(node, _RUNS_LATER):
                if isinstance(node, ast.Call):
                    own_work = self._work_of(node, in_loop)
                    if own_work:
                        yield node, own_work
                yield from self.find_work(list(ast.iter_child_nodes(node)), in_loop)

    def _in_branches(
        self, test: ast.expr, body: Sequence[ast.AST], orelse: Sequence[ast.AST], in_loop: bool
    ) -> _Found:
        yield from self._in_node(test, in_loop)
        truth = self._truth(test)
        if truth is not None:
            branch = body if truth else orelse
            yield from self.find_work(branch, in_loop)
            return
        first = list(self.find_work(body, in_loop))
        second = list(self.find_work(orelse, in_loop))
        if first and second:
            yield from first
        elif test not in self._tests_of_parameters:
            yield from _despite_guard([*first, *second], in_loop)

    def _truth(self, test: ast.expr) -> bool | None:
        """Returns what a condition comes to on import, where the file itself settles that."""
        match test:
            case ast.Constant(value):
                return bool(value)
            case ast.Name(name):
                values = self._values.get(name, [])
                if len(values) == 1 and isinstance(values[0], ast.Constant):
                    return bool(values[0].value)
        if ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__"):
            return False
        return None

    def _work_of(self, call: ast.Call, in_loop: bool) -> str | None:
        match call.func:
            case ast.Name(name):
                return self._work_of_function(name, in_loop)
            case ast.Attribute(attr="backward") if in_loop:  # Once, it only tries the model out.
                return _TRAINS
            case ast.Attribute(owner, "step") if _OPTIMIZER.fullmatch(_last_name(owner).lower()):
                return _TRAINS
            case ast.Attribute(owner, "fit" | "train"):
                # On a class itself, as in SentencePieceTrainer.train, it trains no torch model.
                name = _last_name(owner)
                is_instance = isinstance(owner, ast.Call) or not name[:1].isupper()
                if is_instance and name.lower().endswith("trainer"):
                    return _TRAINS
            case ast.Attribute(ast.Name("torch"), "save"):
                saved = _argument(call, 0, "obj")
                file = _argument(call, 1, "f")
                if self._is_model(saved) and not self._is_scratch(file):
                    return _SAVES
            case ast.Attribute(attr="parse_args"):
                given = _argument(call, 0, "args")
                replaced = any(name.startswith("sys.argv") for name in self._values)
                if ast.unparse(given) in ("None", "sys.argv", "sys.argv[1:]") and not replaced:
                    return _PARSES
        return None

    def _work_of_function(self, name: str, in_loop: bool) -> str | None:
        if (name, in_loop) not in self._followed:
            self._followed[name, in_loop] = None  # The answer for a call to itself.
            function = self._definitions.get(name)
            if isinstance(function, ast.FunctionDef) and not _contains(function.body, _YIELDS):
                found = self.find_work(function.body, in_loop)
                self._followed[name, in_loop] = next((work for _, work in found), None)
        return self._followed[name, in_loop]

    def _is_model(self, saved: ast.expr) -> bool:
        """Whether it is a model or its weights, rather than data to cache."""
        if isinstance(saved, ast.Name) and _MODEL.fullmatch(saved.id.lower()):
            return True
        for value in self._with_values(saved):
            match value:
                case ast.Call(ast.Attribute(moved, "to" | "cuda")):
                    value = moved
            made_by = self._definitions.get(_last_name(value))
            bases = [value]
            if isinstance(made_by, ast.ClassDef):
                bases = made_by.bases
            if {"Module", "Sequential"} & set(map(_last_name, bases)):
                return True
            if ".state_dict()" in ast.unparse(value):
                return True
        return False

    def _is_scratch(self, file: ast.expr) -> bool:
        """Whether it is a buffer or a temporary file, where saving overwrites nothing."""
        parts = [part for part in ast.walk(file) if isinstance(part, ast.expr)]
        for part in parts:
            for value in self._with_values(part):
                if re.search("BytesIO|tempfile|Temporary|devnull", ast.unparse(value)):
                    return True
        return False

    def _with_values(self, node: ast.expr) -> list[ast.expr]:
        return [node, *self._values.get(ast.unparse(node), ())]


def _catches_exit(handler: ast.ExceptHandler) -> bool:
    return not handler.type or _last_name(handler.type) in ("SystemExit", "BaseException")


def _despite_guard(found: Iterable[tuple[ast.Call, str]], in_loop: bool) -> _Found:
    """Of work that may be skipped, yields only a training loop's step, which some pass takes."""
    for call, work in found:
        if in_loop and work == _TRAINS and isinstance(call.func, ast.Attribute):
            yield call, work


def _tests_of_parameters(function: ast.FunctionDef) -> Iterator[ast.expr]:
    """Yields the conditions that the function's caller may decide, as `if train and step % 2:`."""
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    for node in ast.walk(function):
        if not isinstance(node, ast.If | ast.IfExp):
            continue
        parts = [node.test]
        if isinstance(node.test, ast.BoolOp):
            parts = node.test.values
        if any(_names_in(part) <= parameters for part in parts):
            yield node.test


def _names_in(expression: ast.expr) -> set[str]:
    return {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}


def _assigned_values(tree: ast.Module) -> dict[str, list[ast.expr]]:
    """Returns all that each variable is set to. Where that is unknown, its own name stands in."""
    known: dict[ast.AST, ast.expr] = {}
    values: dict[str, list[ast.expr]] = defaultdict(list)
    for node in ast.walk(tree):  # A statement comes before its targets.
        match node:
            case ast.Assign(targets, value):
                known |= dict.fromkeys(targets, value)
            case ast.withitem(value, ast.expr() as target):
                known[target] = value
            case ast.arg(name):
                values[name].append(ast.Name(name))
            case ast.expr() if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
                values[ast.unparse(node)].append(known.get(node, node))
    return dict(values)


def _argument(call: ast.Call, place: int, name: str) -> ast.expr:
    """Returns the argument at this position or of this name, or else the constant None."""
    if place < len(call.args):
        return call.args[place]
    by_name = (keyword.value for keyword in call.keywords if keyword.arg in (name, None))
    return next(by_name, ast.Constant(None))


def _last_name(node: ast.expr) -> str:
    """Gives Trainer for `Trainer`, `lightning.Trainer` and `lightning.Trainer(...)`."""
    if isinstance(node, ast.Call):
        node = node.func
    return ast.unparse(node).rpartition(".")[2]


def _contains(nodes: Iterable[ast.AST], kinds: tuple[type[ast.AST], ...]) -> bool:
    """Whether the nodes hold one of these kinds, outside the functions that they define."""
    return any(
        isinstance(node, kinds) or _contains(ast.iter_child_nodes(node), kinds)
        for node in nodes
        if not isinstance(node, _RUNS_LATER)
    )
