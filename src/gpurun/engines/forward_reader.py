"""Reads a `forward`, to show that its path through the code never depends on a tensor or a step."""

import ast
import functools
import inspect
import linecache
import operator
import re
import textwrap
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType, ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpurun.engines import Declined

_OPERATIONS = """relu relu_ relu6 leaky_relu elu selu gelu silu mish softplus tanh sigmoid softmax
log_softmax flatten reshape view size squeeze unsqueeze permute transpose contiguous mean sum cat
add mul matmul linear conv2d max_pool1d max_pool2d avg_pool2d adaptive_avg_pool2d dropout dropout2d
layer_norm pad"""
_METHODS = frozenset(_OPERATIONS.split())
_FUNCTIONS = [len, *(getattr(o, n) for o in (torch, F) for n in _METHODS if hasattr(o, n))]
_PLAIN_SYNTAX = (
    ast.Constant,
    ast.Tuple,
    ast.List,
    ast.BinOp,
    ast.UnaryOp,
    ast.Slice,
    ast.Subscript,
)
_BUILT_INS: dict[str, Any] = {f.__name__: f for f in (len, range, enumerate, zip, reversed)}
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_NUMBERS = (int, float, bool)
_MOST_TURNS = 1000
_UNKNOWN = object()


def check_forward(module: nn.Module) -> None:
    _Reader(module, type(module).forward, ()).run()


@functools.lru_cache(maxsize=64)
def _definition(function: Callable[..., Any]) -> ast.FunctionDef | None:
    if type(function) is not FunctionType or hasattr(function, "__wrapped__"):
        return None
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError, IndexError):
        return None
    if not isinstance(node, ast.FunctionDef) or node.decorator_list:
        return None
    # The file may have been edited since it was imported.
    written = {
        n.attr if isinstance(n, ast.Attribute) else getattr(n, "id", "") for n in ast.walk(node)
    }
    return node if written >= set(function.__code__.co_names) else None


class _Reader:
    """Follows the one path that a method takes: loops are unrolled, and each `if` is decided."""

    def __init__(self, module: nn.Module, function: Any, callers: tuple[Any, ...]) -> None:
        self.module, self.function, self.callers = module, function, callers
        self.title = f"{type(module).__name__}.{getattr(function, '__name__', 'forward')}"
        self.locals: dict[str, Any] = {}
        """What each stands for, or _UNKNOWN where it is computed from the inputs."""

    def run(self) -> None:
        definition = _definition(self.function)
        if definition is None:
            raise Declined(f"{self.title} is decorated, or its source cannot be read")
        names = [argument.arg for argument in definition.args.args]
        if not names or definition.args.defaults or definition.args.kw_defaults:
            raise Declined(f"{self.title} has default arguments")
        self.locals = dict.fromkeys(names, _UNKNOWN) | {names[0]: self.module}
        self.block(definition.body)

    def declined(self, node: ast.AST) -> Declined:
        line = ast.unparse(node).splitlines()[0]
        return Declined(f"{self.title} is not a fixed series of known operations: `{line:.50}`")

    def block(self, statements: list[ast.stmt]) -> bool:
        """Whether it returns."""
        for statement in statements:
            match statement:
                case ast.Expr(value=ast.Constant()):
                    pass
                case ast.Return(value=ast.expr() as value):
                    self.value(value)
                    return True
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=value)
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                ):
                    found = self.fixed_or_unknown(value)
                    if type(found) not in _NUMBERS and not isinstance(found, nn.Module):
                        self.value(value)
                        found = _UNKNOWN
                    self.locals[name] = found
                case ast.AugAssign(target=ast.Name(id=name) as target, value=value):
                    self.value(target)
                    self.value(value)
                    self.locals[name] = _UNKNOWN
                case ast.If(test=test, body=body, orelse=other):
                    if self.block(body if self.fixed(test) else other):
                        return True
                case ast.For(target=target, iter=items, body=body, orelse=[]):
                    if not isinstance(found := self.fixed(items), Iterable):
                        raise self.declined(statement)
                    for turn, item in enumerate(found):
                        if turn == _MOST_TURNS:
                            raise self.declined(statement)
                        self.bind(target, item)
                        if self.block(body):
                            return True
                case _:
                    raise self.declined(statement)
        return False

    def bind(self, target: ast.expr, item: Any) -> None:
        match target:
            case ast.Name(id=name):
                self.locals[name] = item
            case ast.Tuple(elts=parts) if type(item) is tuple and len(item) == len(parts):
                for part, each in zip(parts, item, strict=True):
                    self.bind(part, each)
            case _:
                raise self.declined(target)

    def value(self, node: ast.expr) -> None:
        """Passes a tensor or a number that is computed alike at every step."""
        if type(self.fixed_or_unknown(node)) in _NUMBERS:
            return
        match node:
            case ast.Name(id=name) if self.locals.get(name) is _UNKNOWN:
                pass
            case ast.Call(func=callee, args=positional, keywords=keywords):
                self.callee(callee)
                given = [*enumerate(positional), *((k.arg, k.value) for k in keywords)]
                drops = any(self.lookup(callee) is each for each in (F.dropout, F.dropout2d))
                for place, argument in given:
                    if not (drops and place in (2, "training") and self.is_the_mode(argument)):
                        self.value(argument)
            case ast.Attribute(value=tensor, attr="shape"):
                self.value(tensor)
            case ast.Name() | ast.Attribute():
                found = self.lookup(node)
                if type(found) not in _NUMBERS and not isinstance(found, Tensor | NoneType):
                    raise self.declined(node)
            case ast.IfExp(test=test, body=body, orelse=other):
                self.value(body if self.fixed(test) else other)
            case _ if isinstance(node, _PLAIN_SYNTAX):
                for child in ast.iter_child_nodes(node):
                    if isinstance(child, ast.expr):
                        self.value(child)
            case _:
                raise self.declined(node)

    def is_the_mode(self, node: ast.expr) -> bool:
        match node:
            case ast.Attribute(value=owner, attr="training"):
                return self.lookup(owner) is self.module
        return False

    def callee(self, node: ast.expr) -> None:
        found = self.lookup(node)
        owner = self.lookup(node.value) if isinstance(node, ast.Attribute) else None
        if found is self.module or any(found is f for f in (self.function, *self.callers)):
            raise self.declined(node)
        if any(found is known for known in (*_FUNCTIONS, *self.module.modules())):
            return
        if not isinstance(node, ast.Attribute):
            raise self.declined(node)
        if owner is self.module and type(found) is FunctionType and node.attr not in vars(owner):
            _Reader(self.module, found, (*self.callers, self.function)).run()
        elif found is _UNKNOWN and node.attr in _METHODS:
            self.value(node.value)
        else:
            raise self.declined(node)

    def fixed_or_unknown(self, node: ast.expr) -> Any:
        with suppress(Declined):
            return self.fixed(node)
        return _UNKNOWN

    def fixed(self, node: ast.expr) -> Any:
        """The value of what is made only of the model's layers and settings."""
        try:
            return self.computed(node)
        except (TypeError, ValueError, LookupError, ArithmeticError):
            raise self.declined(node) from None

    def computed(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            # A global is no setting: any of the user's code may change it as the run goes on.
            case ast.Name() | ast.Attribute() if (
                re.split(r"\W", ast.unparse(node))[0] in self.locals
            ):
                found = self.lookup(node)
                if type(found) in (*_NUMBERS, str, NoneType) or _is_plain_module(found):
                    return found
            case ast.Subscript(value=layers, slice=index):
                return self.computed(layers)[self.computed(index)]
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(each and self.computed(each) for each in (lower, upper, step)))
            case ast.Call(func=callee, args=arguments, keywords=[]):
                function = self.lookup(callee)
                if any(function is known for known in _BUILT_INS.values()):
                    return function(*map(self.computed, arguments))
            case ast.Compare(
                left=left, ops=[ast.Is() | ast.IsNot() as test], comparators=[ast.Constant(None)]
            ) if isinstance(self.lookup(left), nn.Parameter):
                return isinstance(test, ast.IsNot)
            case ast.BoolOp(op=sign, values=[*tests, last]):
                ends = (v for v in map(self.computed, tests) if bool(v) == isinstance(sign, ast.Or))
                found = next(ends, _UNKNOWN)
                return self.computed(last) if found is _UNKNOWN else found
            case ast.UnaryOp(op=sign, operand=operand):
                return _OPERATORS[type(sign)](self.computed(operand))
            case (
                ast.BinOp(left=left, op=sign, right=right)
                | ast.Compare(left=left, ops=[sign], comparators=[right])
            ):
                return _OPERATORS[type(sign)](self.computed(left), self.computed(right))
        raise self.declined(node)

    def lookup(self, node: ast.expr) -> Any:
        """What a name stands for, without running any property."""
        match node:
            case ast.Name(id=name) if name in self.locals:
                return self.locals[name]
            case ast.Name(id=name) if _is_reassigned(name, self.function.__code__.co_filename):
                pass
            case ast.Name(id=name) if name in self.function.__code__.co_freevars:
                return inspect.getclosurevars(self.function).nonlocals[name]
            case ast.Name(id=name):
                return self.function.__globals__.get(name, _BUILT_INS.get(name, _UNKNOWN))
            case ast.Attribute(value=value, attr=name) if name != "training":
                owner = self.lookup(value)
                if isinstance(owner, nn.Module) and hasattr(type(owner), name):
                    return inspect.getattr_static(owner, name)
                if isinstance(owner, nn.Module | ModuleType):
                    found, file = getattr(owner, name, _UNKNOWN), vars(owner).get("__file__")
                    varies = type(found) in _NUMBERS and file and _is_reassigned(name, file)
                    return _UNKNOWN if varies else found
            case ast.Subscript():
                return self.fixed_or_unknown(node)
        return _UNKNOWN


def _is_reassigned(name: str, file: str) -> bool:
    text = "".join(linecache.getlines(file))
    return bool(re.search(rf"^\s*(global|nonlocal) [\w, ]*\b{name}\b", text, re.MULTILINE))


def _is_plain_module(found: Any) -> bool:
    """Counting it, or taking its layers, runs none of the user's code."""
    kinds = (nn.Module, nn.Sequential, nn.ModuleList)
    return isinstance(found, nn.Module) and all(
        any(getattr(type(found), name, None) is getattr(kind, name, None) for kind in kinds)
        for name in ("__len__", "__getitem__", "__iter__", "__bool__", "__reversed__")
    )
