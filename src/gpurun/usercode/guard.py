"""Keeps a file from training, using a GPU or reading gpurun's command line while it is imported.

It catches accidents, and is no sandbox.
"""

import ast
import copy
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from gpurun.contract.errors import InputError
from gpurun.usercode.autograd_graph import nodes_behind, reaches
from gpurun.usercode.overwritten_files import Originals
from gpurun.usercode.patching import wrapping
from gpurun.usercode.rules import Rules, Stop, TrainingStarts, users_frames

_GPU = re.compile(r"(cuda|mps|xpu)(:\d+)?")

# What these of torch.cuda's functions return on a machine that has no GPU.
_CUDA_STAND_INS = {"set_device": None, "synchronize": None, "get_device_name": "cpu"}


class Guard:
    """Is entered round one file's code, and ends that code where it would begin to train."""

    def __init__(self, module_globals: dict[str, Any], tree: ast.Module, rules: Rules) -> None:
        self.stop: Stop | None = None
        self._globals = module_globals
        self._tree = tree
        self._rules = rules
        self._thread = threading.current_thread()
        self._optimized: list[Tensor] = []
        """The weights that an optimizer holds."""
        self._backward_stacks: set[tuple[Any, ...]] = set()
        self._originals = Originals()
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            if _imports_pyplot(self._tree):
                import matplotlib.pyplot

                undo.enter_context(wrapping(matplotlib.pyplot, "show", _show_nothing))
            undo.callback(setattr, sys, "argv", sys.argv)
            sys.argv = [self._globals["__file__"], *self._rules.script_args]
            undo.enter_context(self._originals.kept())
            for name, result in _CUDA_STAND_INS.items():
                stand_in = partial(_unless_there_is_a_gpu, result)
                undo.enter_context(wrapping(torch.cuda, name, stand_in))
            undo.enter_context(wrapping(DataLoader, "_get_iterator", _read_in_this_process))
            undo.enter_context(wrapping(Optimizer, "add_param_group", self._add_group))
            undo.enter_context(register_optimizer_step_pre_hook(self._before_step))
            undo.enter_context(_OnCpu(self._before_backward))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: Any) -> bool:
        self._undo.close()
        self._point_devices_at_the_run()
        if isinstance(error, SystemExit) and _is_from_argparse(trace):
            problem = "the file's argparse has shown its help"
            if error.code:
                problem = f"the file's argparse does not take {list(self._rules.script_args)}"
            raise InputError(problem, key="script_args") from None
        return isinstance(error, TrainingStarts)

    def _add_group(
        self, add: Callable[..., None], optimizer: Optimizer, *group: Any, **named: Any
    ) -> None:
        add(optimizer, *group, **named)
        self._optimized += optimizer.param_groups[-1]["params"]

    def _before_step(self, *call: Any) -> None:
        if self._rules.lets_optimizers_step:
            self._originals.has_begun_training = True
        else:
            self._end()

    def _before_backward(self, losses: Iterable[Tensor]) -> None:
        """Ends the import at a pass that reaches an optimizer's weights, or that is in a loop."""
        if reaches(nodes_behind(losses), self._optimized):
            self._before_step()
            return
        # A loop that updates its weights by hand.
        frames = users_frames(sys._getframe(), self._globals)
        stack = tuple((frame.f_code, frame.f_lineno) for frame in frames)
        if stack in self._backward_stacks:
            self._end()
        self._backward_stacks.add(stack)

    def _end(self) -> None:
        if threading.current_thread() is not self._thread:
            return
        self._originals.has_begun_training = True
        self.stop = self.stop or Stop.at(sys._getframe(), self._globals)
        raise TrainingStarts

    def _point_devices_at_the_run(self) -> None:
        """Gives the run's device to each global that names a GPU, since `forward` may use it."""
        for name, value in self._globals.items():
            if _is_a_gpu(value):
                self._globals[name] = type(value)(self._rules.device)


class _OnCpu(TorchFunctionMode):
    """Leaves on the CPU what is sent to a GPU, and announces each backward pass."""

    def __init__(self, before_backward: Callable[[Iterable[Tensor]], None]) -> None:
        super().__init__()
        self._before_backward = before_backward

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.cuda or func is Tensor.pin_memory:
            return args[0]
        if func is Tensor.to:
            args = tuple(map(_cpu_for_a_gpu, args))
        elif func is Tensor.backward:
            self._before_backward(args[:1])
        elif func is torch.autograd.backward:
            self._before_backward(args[0])
        if "device" in kwargs:
            kwargs = kwargs | {"device": _cpu_for_a_gpu(kwargs["device"])}
        return func(*args, **kwargs)


def _unless_there_is_a_gpu(
    result: Any, function: Callable[..., Any], *args: Any, **named: Any
) -> Any:
    """Calls one of torch.cuda's functions if it can work. Only the run picks the current GPU."""
    if torch.cuda.is_available() and function.__name__ != "set_device":
        return function(*args, **named)
    return result


def _is_a_gpu(value: object) -> bool:
    return type(value) in (str, torch.device) and bool(_GPU.fullmatch(str(value)))


def _cpu_for_a_gpu(device: Any) -> Any:
    is_a_gpus_number = type(device) is int
    if is_a_gpus_number or _is_a_gpu(device):
        return "cpu"
    return device


def _read_in_this_process(get_iterator: Callable[..., Any], loader: DataLoader[Any]) -> Any:
    """Starts no workers for the script's own reading, since they would outlive its stop."""
    alone = copy.copy(loader)
    vars(alone).update(num_workers=0, timeout=0, pin_memory=False)
    return get_iterator(alone)


def _imports_pyplot(tree: ast.Module) -> bool:
    return any(isinstance(node, ast.alias) and "pyplot" in node.name for node in ast.walk(tree))


def _show_nothing(*arguments: Any, **keywords: Any) -> None:
    """Stands in for pyplot's `show`, which would wait until its window is closed."""


def _is_from_argparse(trace: Any) -> bool:
    return any(
        frame.f_globals.get("__name__") == "argparse" for frame, _ in traceback.walk_tb(trace)
    )
