"""Traces a model with torch.export, and finds the line that keeps it from being traced rightly."""

import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from gpurun.contract.errors import RunError
from gpurun.inference.examples import BATCH, Example
from gpurun.process.explain import is_out_of_memory

_TRACED_BATCH_SIZE = 3
# Larger numbers in a guard are the limits of torch's own indices.
_LARGEST_SIZE = 2**24
_MOST_FRAMES = 3
_NOT_THE_MODELS = ("gpurun", "torch", "sympy", "contextlib")

Frames = Iterable[tuple[FrameType, int]]


class Assumption(NamedTuple):
    """Something that the trace takes for granted about the size of a free axis."""

    axis: str
    size: int
    """One at which it does not hold."""
    lines: str
    """Those of the model that made it."""


class Trace(NamedTuple):
    program: torch.export.ExportedProgram
    example: Example
    """With the axes that have turned out to be free."""
    assumptions: list[Assumption]


def trace(model: nn.Module, example: Example) -> Trace:
    """Records the model's operations. The record may be wrong where an assumption is broken."""
    traced = example.resized({BATCH: _TRACED_BATCH_SIZE})
    shapes = torch.export.ShapesCollection()
    for name, axes in example.free_axes.items():
        shapes[traced.tensors[name]] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    _name_the_inputs(model, example.tensors)
    guards = _Guards(traced)
    with (
        _symbolic_len(model, traced),
        model.register_forward_pre_hook(guards.watch, with_kwargs=True),
    ):
        try:
            program = torch.export.export(model, *traced.arguments(), dynamic_shapes=shapes)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise RunError(_describe_failure(error)) from error
    # torch would save them in the file, and they may be training rows.
    program.example_inputs = None
    free_axes = guards.free_axes()
    return Trace(program, replace(example, free_axes=free_axes), guards.assumptions(free_axes))


def _name_the_inputs(model: nn.Module, names: Iterable[str]) -> None:
    """Gives `forward` a parameter for each input, by which torch names it in the file."""
    original = model.forward

    def forward(*inputs: Tensor, **named: Tensor) -> Any:
        return original(*inputs, **named)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    forward.__signature__ = signature  # type: ignore[attr-defined]
    model.forward = forward


def _describe_failure(error: Exception) -> str:
    lines = _models_lines(traceback.walk_tb(error.__traceback__))
    if isinstance(error, GuardOnDataDependentSymNode):
        return (
            "Python reads a tensor's values here, and a file holds only tensor operations.\n"
            f"{lines}Keep the values in tensors: use torch.where in place of an `if`, and a mask "
            "or a fixed number of steps in place of a loop that stops by them."
        )
    return (
        f"torch cannot record the model ({first_line(error)}).\n{lines}"
        "Compute with torch's own operations, not with NumPy or another library, "
        "and return tensors."
    )


def first_line(error: BaseException) -> str:
    """Returns the start of one of torch's errors, whose rest is about its insides."""
    return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _models_lines(frames: Frames) -> str:
    """Formats the innermost of the frames that are the model's own code."""
    own = [(frame, line) for frame, line in frames if _package_of(frame) not in _NOT_THE_MODELS]
    return "".join(traceback.StackSummary.extract(iter(own[-_MOST_FRAMES:])).format())


def _frames_in_the_model() -> Frames:
    """Returns the frames between gpurun's call of the model and the caller, outermost first."""
    frames = traceback.walk_stack(sys._getframe(2))
    inside = takewhile(lambda entry: _package_of(entry[0]) != "gpurun", frames)
    return list(inside)[::-1]


@contextmanager
def _symbolic_len(model: nn.Module, example: Example) -> Iterator[None]:
    """Makes `len(x)` mean `x.shape[0]` for a while, in the files where the model calls it.

    Python turns what `__len__` returns into a plain int, which would fix the batch size. The
    built-in itself is left alone, since Dynamo recognises it by its identity.
    """
    try:
        with _LenCallers() as callers:
            example.given_to(model)
    except Exception as error:
        error.add_note("the file would hold model(inputs), which fails on an example:")
        raise
    for namespace in callers.namespaces.values():
        namespace["len"] = _len
    try:
        yield
    finally:
        for namespace in callers.namespaces.values():
            del namespace["len"]


def _len(value: Any) -> int:
    if isinstance(value, Tensor) and value.ndim:
        return value.shape[0]
    return len(value)


class _LenCallers(TorchFunctionMode):
    """Collects the globals of the code that asks for a tensor's length."""

    def __init__(self) -> None:
        super().__init__()
        self.namespaces: dict[int, dict[str, Any]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__len__:
            for frame, _ in _frames_in_the_model():
                if _package_of(frame) not in _NOT_THE_MODELS and "len" not in frame.f_globals:
                    self.namespaces[id(frame.f_globals)] = frame.f_globals
        return func(*args, **kwargs or {})


class _Guards(list[Any]):
    """Stands in for torch's list of the conditions on sizes, to learn which line adds each.

    The sizes are SymInts, and their symbols and the conditions are sympy's expressions.
    """

    def __init__(self, example: Example) -> None:
        super().__init__()
        self._example = example
        self._lines_by_condition: dict[Any, str] = {}
        self._sizes: dict[tuple[str, int], Any] = {}
        """By input and axis."""
        self._symbols: dict[tuple[str, int], Any] = {}
        """Of those sizes, before torch has found any to be fixed or equal."""

    def watch(self, model: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """Takes the list's place. It is the model's forward pre-hook during the trace."""
        inputs = keywords or dict(zip(self._example.tensors, arguments, strict=True))
        for name, tensor in inputs.items():
            for axis, size in enumerate(tensor.shape):
                if isinstance(size, torch.SymInt):
                    self._sizes[name, axis] = size
                    self._symbols[name, axis] = size.node.expr
        shape_env = next(iter(self._sizes.values())).node.shape_env
        self[:] = shape_env.guards
        shape_env.guards = self

    def append(self, guard: Any) -> None:
        super().append(guard)
        self._lines_by_condition.setdefault(guard.expr, _models_lines(_frames_in_the_model()))

    def free_axes(self) -> dict[str, dict[int, str]]:
        """Of several inputs' lengths, drops the fixed ones, and gives equal ones one name."""
        if len(self._example.tensors) == 1:
            return self._example.free_axes
        free_axes = {name: {0: BATCH} for name in self._example.tensors}
        names: dict[Any, str] = {}
        for (name, axis), size in self._sizes.items():
            if axis and size.node.expr.free_symbols:
                own_name = self._example.free_axes[name][axis]
                free_axes[name][axis] = names.setdefault(size.node.expr, own_name)
        return free_axes

    def assumptions(self, free_axes: dict[str, dict[int, str]]) -> list[Assumption]:
        """Returns the conditions that some size of a free axis breaks."""
        traced = {}
        symbols_by_axis: dict[str, list[Any]] = {}
        for (name, axis), symbol in self._symbols.items():
            traced[symbol] = self._example.tensors[name].shape[axis]
            if axis in free_axes[name]:
                symbols_by_axis.setdefault(free_axes[name][axis], []).append(symbol)
        found = []
        for condition, lines in self._lines_by_condition.items():
            for axis_name, symbols in symbols_by_axis.items():
                for size in _sizes_worth_trying(condition):
                    if not condition.subs(traced | dict.fromkeys(symbols, size)):
                        found.append(Assumption(axis_name, size, lines))
                        break
        return found


def _sizes_worth_trying(condition: Any) -> list[int]:
    """Returns a few small sizes, and those round the numbers that the condition names."""
    sizes = {2, 3, 4}
    for atom in condition.atoms():
        if atom.is_Number and abs(atom) < _LARGEST_SIZE:
            number = abs(int(atom))
            sizes |= {number - 1, number, number + 1}
    return sorted(size for size in sizes if size > 1)


def lines_of_failed_operation(error: BaseException | None) -> str:
    """Returns the model's line whose operation the ONNX exporter was translating, if it shows."""
    while error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            node = frame.f_locals.get("node")
            if isinstance(node, torch.fx.Node):
                entries = (node.stack_trace or "").split('File "')[1:]
                own = [entry for entry in entries if not entry.startswith(torch.__path__[0])]
                return "".join(f'  File "{entry.rstrip()}\n' for entry in own[-1:])
        error = error.__cause__
    return ""
