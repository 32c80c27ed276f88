"""Proves from its code that a model does the same on every step. Tracing alone cannot."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpurun.engines import Declined

_STOCK = """Sequential ModuleList Identity Flatten Unflatten Linear Conv1d Conv2d Conv3d
ConvTranspose2d BatchNorm1d BatchNorm2d BatchNorm3d LayerNorm GroupNorm Dropout Dropout2d
MaxPool1d MaxPool2d AvgPool1d AvgPool2d AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveMaxPool2d
ZeroPad2d Upsample ReLU ReLU6 LeakyReLU PReLU ELU SELU GELU SiLU Mish Softplus Hardswish Tanh
Sigmoid Softmax LogSoftmax"""
_OPERATIONS = """relu relu_ relu6 leaky_relu elu selu gelu silu mish softplus tanh sigmoid softmax
log_softmax flatten reshape view size squeeze unsqueeze permute transpose contiguous mean sum cat
add mul matmul linear conv2d max_pool1d max_pool2d avg_pool2d adaptive_avg_pool2d dropout dropout2d
layer_norm pad"""

STOCK_MODULES = frozenset(getattr(nn, name) for name in _STOCK.split())
_METHODS = frozenset(_OPERATIONS.split())
_FUNCTIONS = [len, *(getattr(o, n) for o in (torch, F) for n in _METHODS if hasattr(o, n))]
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_PLAIN_SYNTAX = (
    ast.Constant,
    ast.Tuple,
    ast.List,
    ast.BinOp,
    ast.UnaryOp,
    ast.Slice,
    ast.Subscript,
)


def is_static(model: nn.Module) -> bool:
    try:
        check_static(model)
    except Declined:
        return False
    return True


def check_static(model: nn.Module) -> None:
    """Raises Declined unless it is stock modules, joined by straight-line calls."""
    if any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS):
        raise Declined("a global module hook is set")
    for parameter in model.parameters():
        if type(parameter) is not nn.Parameter:
            raise Declined(f"a parameter is a {type(parameter).__name__}")
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise Declined("a parameter has a hook")
    for module in model.modules():
        kind = type(module)
        if any(getattr(module, hooks) for hooks in _HOOKS):
            raise Declined(f"{kind.__name__} has a hook")
        if any(callable(value) for name, value in vars(module).items() if hasattr(kind, name)):
            raise Declined(f"a method of {kind.__name__} was replaced")
        if getattr(module, "momentum", 0) is None:
            raise Declined(f"{kind.__name__} with momentum=None counts its steps in Python")
        if kind not in STOCK_MODULES:
            _check_own_class(module)


def _check_own_class(module: nn.Module) -> None:
    kind = type(module)
    if kind.__module__.startswith("torch."):
        raise Declined(f"{kind.__name__} is not among the modules known to be static")
    if base := next((b for b in kind.__mro__ if b in STOCK_MODULES - {nn.Sequential}), None):
        raise Declined(f"{kind.__name__} is a subclass of {base.__name__}")
    for name in ("__call__", "__getattr__", "__getattribute__", "train", "eval", "__iter__"):
        if getattr(kind, name, None) not in (
            getattr(c, name, None) for c in (nn.Module, nn.Sequential)
        ):
            raise Declined(f"{kind.__name__} overrides {name}")
    if kind.forward is not nn.Sequential.forward:
        _ForwardCheck(module).run()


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


class _ForwardCheck:
    def __init__(self, module: nn.Module) -> None:
        self.module, self.function = module, type(module).forward
        self.title = f"{type(module).__name__}.forward"
        self.locals: set[str] = set()
        self.self_name = ""

    def run(self) -> None:
        definition = _definition(self.function)
        if definition is None:
            raise Declined(f"{self.title} is decorated, or its source cannot be read")
        names = [argument.arg for argument in definition.args.args]
        if not names or definition.args.defaults or definition.args.kw_defaults:
            raise Declined(f"{self.title} has default arguments")
        self.self_name, self.locals = names[0], set(names[1:])
        for statement in definition.body:
            match statement:
                case ast.Expr(value=ast.Constant()):
                    pass
                case ast.Return(value=ast.expr() as value):
                    self.value(value)
                case ast.Assign(targets=[ast.Name(id=name)], value=value) if name != self.self_name:
                    self.value(value)
                    self.locals.add(name)
                case _:
                    raise self.declined(statement)

    def declined(self, node: ast.AST) -> Declined:
        line = ast.unparse(node).splitlines()[0]
        return Declined(
            f"{self.title} is not straight-line calls of known operations: `{line:.50}`"
        )

    def value(self, node: ast.expr) -> None:
        match node:
            case ast.Name(id=name) if name in self.locals:
                pass
            case ast.Call(func=callee, args=positional, keywords=keywords):
                self.callee(callee)
                given = [*enumerate(positional), *((k.arg, k.value) for k in keywords)]
                drops = self.lookup(callee) in (F.dropout, F.dropout2d)
                for place, argument in given:
                    if not (
                        drops
                        and place in (2, "training")
                        and ast.unparse(argument) == f"{self.self_name}.training"
                    ):
                        self.value(argument)
            case ast.Attribute(attr="training"):
                raise self.declined(node)
            case ast.Attribute(value=tensor, attr="shape"):
                self.value(tensor)
            case ast.Name() | ast.Attribute():
                found = self.lookup(node)
                if type(found) not in (int, float, bool) and not isinstance(found, Tensor):
                    raise self.declined(node)
            case _ if isinstance(node, _PLAIN_SYNTAX):
                for child in ast.iter_child_nodes(node):
                    if isinstance(child, ast.expr):
                        self.value(child)
            case _:
                raise self.declined(node)

    def callee(self, node: ast.expr) -> None:
        found = self.lookup(node)
        if any(found is known for known in (*_FUNCTIONS, *self.module.modules())):
            if found is self.module:
                raise self.declined(node)
        elif found is None and isinstance(node, ast.Attribute) and node.attr in _METHODS:
            self.value(node.value)
        else:
            raise self.declined(node)

    def lookup(self, node: ast.expr) -> Any:
        """What a dotted name outside the function stands for, without running any property."""
        if isinstance(node, ast.Name) and node.id not in self.locals:
            if node.id == self.self_name:
                return self.module
            if node.id in self.function.__code__.co_freevars:
                return inspect.getclosurevars(self.function).nonlocals[node.id]
            return self.function.__globals__.get(node.id, len if node.id == "len" else None)
        if isinstance(node, ast.Attribute):
            owner = self.lookup(node.value)
            if isinstance(owner, nn.Module) and hasattr(type(owner), node.attr):
                return inspect.getattr_static(type(owner), node.attr)
            if isinstance(owner, nn.Module | ModuleType):
                return getattr(owner, node.attr, None)
        return None
