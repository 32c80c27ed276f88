"""Reads a `forward`, to show that its path through the code never depends on a tensor or a step.

An expression is *fixed* if it is made only of the model's layers and settings, so that it can be
evaluated here. Each `if` and each loop must go by a fixed expression. Any other expression must be
built from known operations.
"""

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
_KNOWN_METHODS = frozenset(_OPERATIONS.split())
_KNOWN_FUNCTIONS = [
    len,
    *(getattr(torch, name) for name in _KNOWN_METHODS if hasattr(torch, name)),
    *(getattr(F, name) for name in _KNOWN_METHODS if hasattr(F, name)),
]
_PLAIN_SYNTAX = (
    ast.Constant,
    ast.Tuple,
    ast.List,
    ast.BinOp,
    ast.UnaryOp,
    ast.Slice,
    ast.Subscript,
)
_BUILT_INS: dict[str, Any] = {
    function.__name__: function for function in (len, range, enumerate, zip, reversed)
}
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
_CONTAINER_METHODS = ("__len__", "__getitem__", "__iter__", "__bool__", "__reversed__")
_NUMBERS = (int, float, bool)
_MOST_ITERATIONS = 1000
_UNKNOWN = object()


def check_forward(module: nn.Module) -> None:
    """Raises Declined unless the module's `forward` is a fixed series of known operations."""
    _Reader(module, type(module).forward, callers=()).read()


@functools.lru_cache(maxsize=64)
def _parse(function: Callable[..., Any]) -> ast.FunctionDef | None:
    """Returns a function's syntax tree, or None if that may not be what a call would run."""
    if type(function) is not FunctionType or hasattr(function, "__wrapped__"):
        return None
    try:
        source = textwrap.dedent(inspect.getsource(function))
        definition = ast.parse(source).body[0]
    except (OSError, SyntaxError, IndexError):
        return None
    if not isinstance(definition, ast.FunctionDef) or definition.decorator_list:
        return None
    # The file may have been edited since it was imported.
    if not _names_in(definition).issuperset(function.__code__.co_names):
        return None
    return definition


def _names_in(definition: ast.FunctionDef) -> set[str]:
    """Returns the names of the variables and the attributes that a function mentions."""
    names = set()
    for node in ast.walk(definition):
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.Name):
            names.add(node.id)
    return names


class _Reader:
    """Follows the one path that a method takes: loops are unrolled, and each `if` is decided."""

    def __init__(self, module: nn.Module, function: Any, callers: tuple[Any, ...]) -> None:
        self.module = module
        self.function = function
        self.callers = callers
        self.title = f"{type(module).__name__}.{getattr(function, '__name__', 'forward')}"
        self.locals: dict[str, Any] = {}
        """What each variable stands for, or _UNKNOWN where it is computed from the inputs."""

    def read(self) -> None:
        definition = _parse(self.function)
        if definition is None:
            raise Declined(f"{self.title} is decorated, or its source cannot be read")
        names = [argument.arg for argument in definition.args.args]
        if not names or definition.args.defaults or definition.args.kw_defaults:
            raise Declined(f"{self.title} has default arguments")
        self.locals = dict.fromkeys(names, _UNKNOWN)
        self.locals[names[0]] = self.module
        self.read_block(definition.body)

    def declined(self, node: ast.AST) -> Declined:
        line = ast.unparse(node).splitlines()[0]
        return Declined(f"{self.title} is not a fixed series of known operations: `{line:.50}`")

    # Statements. The methods that give a bool tell whether the path has reached a `return`.

    def read_block(self, statements: list[ast.stmt]) -> bool:
        """Reads the statements in order, up to the first that returns."""
        return any(self.read_statement(statement) for statement in statements)

    def read_statement(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Expr(value=ast.Constant()):
                pass
            case ast.Return(value=ast.expr() as value):
                self.check_value(value)
                return True
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                self.assign(name, value)
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
                self.assign(name, value)
            case ast.AugAssign(target=ast.Name(id=name) as target, value=value):
                self.check_value(target)
                self.check_value(value)
                self.locals[name] = _UNKNOWN
            case ast.If():
                if self.fixed(statement.test):
                    return self.read_block(statement.body)
                return self.read_block(statement.orelse)
            case ast.For(orelse=[]):
                return self.read_loop(statement)
            case _:
                raise self.declined(statement)
        return False

    def read_loop(self, loop: ast.For) -> bool:
        items = self.fixed(loop.iter)
        if not isinstance(items, Iterable):
            raise self.declined(loop)
        for iteration, item in enumerate(items):
            if iteration == _MOST_ITERATIONS:
                raise self.declined(loop)
            self.bind(loop.target, item)
            if self.read_block(loop.body):
                return True
        return False

    def assign(self, name: str, expression: ast.expr) -> None:
        """Remembers a fixed number or layer. Anything else is checked, and is then unknown."""
        value = self.fixed_or_unknown(expression)
        if type(value) in _NUMBERS or isinstance(value, nn.Module):
            self.locals[name] = value
        else:
            self.check_value(expression)
            self.locals[name] = _UNKNOWN

    def bind(self, target: ast.expr, item: Any) -> None:
        """Gives a loop's variables their values."""
        match target:
            case ast.Name(id=name):
                self.locals[name] = item
            case ast.Tuple(elts=targets) if type(item) is tuple and len(item) == len(targets):
                for inner_target, inner_item in zip(targets, item, strict=True):
                    self.bind(inner_target, inner_item)
            case _:
                raise self.declined(target)

    # Expressions that may depend on the inputs.

    def check_value(self, node: ast.expr) -> None:
        """Declines all but a tensor or a number that is computed alike at every step."""
        if type(self.fixed_or_unknown(node)) in _NUMBERS:
            return
        match node:
            case ast.Name(id=name) if self.locals.get(name) is _UNKNOWN:
                pass
            case ast.Call():
                self.check_callee(node.func)
                self.check_arguments(node)
            case ast.Attribute(value=tensor, attr="shape"):
                self.check_value(tensor)
            case ast.Name() | ast.Attribute():
                value = self.lookup(node)
                if type(value) not in _NUMBERS and not isinstance(value, Tensor | NoneType):
                    raise self.declined(node)
            case ast.IfExp():
                if self.fixed(node.test):
                    self.check_value(node.body)
                else:
                    self.check_value(node.orelse)
            case _ if isinstance(node, _PLAIN_SYNTAX):
                for child in ast.iter_child_nodes(node):
                    if isinstance(child, ast.expr):
                        self.check_value(child)
            case _:
                raise self.declined(node)

    def check_callee(self, node: ast.expr) -> None:
        """Declines all but a known operation, a submodule, or a method that passes a reading."""
        callee = self.lookup(node)
        owner = None
        if isinstance(node, ast.Attribute):
            owner = self.lookup(node.value)
        is_recursive = _is_among(callee, (self.module, self.function, *self.callers))
        if is_recursive:
            raise self.declined(node)
        if _is_among(callee, (*_KNOWN_FUNCTIONS, *self.module.modules())):
            return
        if not isinstance(node, ast.Attribute):
            raise self.declined(node)
        if owner is self.module and type(callee) is FunctionType and node.attr not in vars(owner):
            _Reader(self.module, callee, callers=(*self.callers, self.function)).read()
        elif callee is _UNKNOWN and node.attr in _KNOWN_METHODS:
            self.check_value(node.value)
        else:
            raise self.declined(node)

    def check_arguments(self, call: ast.Call) -> None:
        """Checks each argument. `self.training` may only be a dropout's `training`."""
        is_dropout = _is_among(self.lookup(call.func), (F.dropout, F.dropout2d))
        arguments: list[tuple[int | str | None, ast.expr]] = list(enumerate(call.args))
        arguments += [(keyword.arg, keyword.value) for keyword in call.keywords]
        for place, argument in arguments:
            if is_dropout and place in (2, "training") and self.is_training_flag(argument):
                continue
            self.check_value(argument)

    def is_training_flag(self, node: ast.expr) -> bool:
        match node:
            case ast.Attribute(value=owner, attr="training"):
                return self.lookup(owner) is self.module
        return False

    # Fixed expressions.

    def fixed_or_unknown(self, node: ast.expr) -> Any:
        with suppress(Declined):
            return self.fixed(node)
        return _UNKNOWN

    def fixed(self, node: ast.expr) -> Any:
        """Returns the value of what is made only of the model's layers and settings."""
        try:
            return self.evaluate(node)
        except (TypeError, ValueError, LookupError, ArithmeticError):
            raise self.declined(node) from None

    def evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=constant):
                return constant
            # A global is no setting: any of the user's code may change it as the run goes on.
            case ast.Name() | ast.Attribute() if self.starts_with_a_local(node):
                value = self.lookup(node)
                if type(value) in (*_NUMBERS, str, NoneType) or _is_plain_module(value):
                    return value
            case ast.Subscript(value=layers, slice=index):
                return self.evaluate(layers)[self.evaluate(index)]
            case ast.Slice():
                return slice(*map(self.evaluate_bound, (node.lower, node.upper, node.step)))
            case ast.Call(func=callee, args=arguments, keywords=[]):
                function = self.lookup(callee)
                if _is_among(function, _BUILT_INS.values()):
                    return function(*map(self.evaluate, arguments))
            case ast.Compare(
                left=left, ops=[ast.Is() | ast.IsNot() as test], comparators=[ast.Constant(None)]
            ) if isinstance(self.lookup(left), nn.Parameter):
                return isinstance(test, ast.IsNot)
            case ast.BoolOp():
                return self.evaluate_and_or(node)
            case ast.UnaryOp(op=sign, operand=operand):
                return _OPERATORS[type(sign)](self.evaluate(operand))
            case (
                ast.BinOp(left=left, op=sign, right=right)
                | ast.Compare(left=left, ops=[sign], comparators=[right])
            ):
                return _OPERATORS[type(sign)](self.evaluate(left), self.evaluate(right))
        raise self.declined(node)

    def evaluate_bound(self, bound: ast.expr | None) -> Any:
        """Evaluates a slice's start, stop or step, which may be left out."""
        if bound is None:
            return None
        return self.evaluate(bound)

    def evaluate_and_or(self, node: ast.BoolOp) -> Any:
        """Evaluates `and` or `or`. Like Python, it stops at the operand that decides."""
        stops_at = isinstance(node.op, ast.Or)
        for operand in node.values[:-1]:
            value = self.evaluate(operand)
            if bool(value) == stops_at:
                return value
        return self.evaluate(node.values[-1])

    # Names.

    def starts_with_a_local(self, node: ast.expr) -> bool:
        first_word = re.split(r"\W", ast.unparse(node))[0]
        return first_word in self.locals

    def lookup(self, node: ast.expr) -> Any:
        """Returns what a name stands for, or _UNKNOWN. It runs no property."""
        match node:
            case ast.Name(id=name):
                return self.lookup_variable(name)
            case ast.Attribute(value=owner, attr=name) if name != "training":
                return _lookup_attribute(self.lookup(owner), name)
            case ast.Subscript():
                return self.fixed_or_unknown(node)
        return _UNKNOWN

    def lookup_variable(self, name: str) -> Any:
        if name in self.locals:
            return self.locals[name]
        code = self.function.__code__
        if _is_reassigned(name, code.co_filename):
            return _UNKNOWN
        if name in code.co_freevars:
            return inspect.getclosurevars(self.function).nonlocals[name]
        return self.function.__globals__.get(name, _BUILT_INS.get(name, _UNKNOWN))


def _lookup_attribute(owner: Any, name: str) -> Any:
    """Returns an attribute of a layer or of a Python module, or _UNKNOWN."""
    if isinstance(owner, nn.Module) and hasattr(type(owner), name):
        return inspect.getattr_static(owner, name)
    if not isinstance(owner, nn.Module | ModuleType):
        return _UNKNOWN
    value = getattr(owner, name, _UNKNOWN)
    file = vars(owner).get("__file__")
    if type(value) in _NUMBERS and file and _is_reassigned(name, file):
        return _UNKNOWN
    return value


def _is_among(value: Any, candidates: Iterable[Any]) -> bool:
    """Compares by identity, since `==` may run a tensor's or the user's code."""
    return any(value is candidate for candidate in candidates)


def _is_reassigned(name: str, file: str) -> bool:
    """Whether the file declares this name `global` or `nonlocal` anywhere."""
    text = "".join(linecache.getlines(file))
    return bool(re.search(rf"^\s*(global|nonlocal) [\w, ]*\b{name}\b", text, re.MULTILINE))


def _is_plain_module(value: Any) -> bool:
    """Whether it is a module that can be counted, indexed and iterated without the user's code."""
    if not isinstance(value, nn.Module):
        return False
    for name in _CONTAINER_METHODS:
        stock = [getattr(kind, name, None) for kind in (nn.Module, nn.Sequential, nn.ModuleList)]
        if not _is_among(getattr(type(value), name, None), stock):
            return False
    return True
