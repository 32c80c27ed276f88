"""Builds the parts that are the user's own code, which an experiment names with a colon.

Each kind of part has a function of its name here, which stands in for a component's `build`.
config/parts.py gives it by a string, as a plugin does, so that it is imported only with torch.
"""

import copy
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gpurun.config.parts import Code
from gpurun.contract.callback import Callback
from gpurun.contract.data import Context, DataInfo
from gpurun.data.kinds.split import Split
from gpurun.model.ties import tie_like, tied_views


def _build(code: Code, kind: type, **offered: Any) -> Any:
    """Calls the user's class or function, unless the code names an instance of this kind."""
    found = code.load()
    if isinstance(found, kind):
        return _instance(code, found)
    return found(**code.keywords(**offered))


def _instance(code: Code, instance: Any) -> Any:
    """Copies an instance, so that each run starts from the same one, unless it is lent in place."""
    code.refuse_arguments()
    if code.is_live and code.loader.objects.in_place:
        return instance
    return copy_of(instance)


class _CopyingAnyTensor(TorchFunctionMode):
    """Copies what deepcopy refuses: a result that `forward` has kept, or a lazy layer's buffer."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and nn.parameter.is_lazy(args[0]):
            buffer: Any = args[0]
            kind: Any = type(buffer)
            return kind(device=buffer.device, dtype=buffer.dtype)
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_of(instance: Any) -> Any:
    """Makes a deep copy, in which a module's tied views are still tied."""
    with _CopyingAnyTensor():
        copied = copy.deepcopy(instance)
    if isinstance(instance, nn.Module):
        tie_like(copied, tied_views(instance))
    return copied


def model(code: Code, data: DataInfo) -> Any:
    return _build(code, nn.Module, data=data)


def callback(code: Code) -> Any:
    return _build(code, Callback)


def dataset(code: Code, context: Context) -> Any:
    found = code.load()
    if callable(found):
        return found(**code.keywords(context=context))
    code.refuse_arguments()
    return found


def optimizer(code: Code, parameters: list[Tensor], model: nn.Module) -> Any:
    return code.load()(parameters, **code.keywords(positional=1, model=model))


def scheduler(code: Code, optimizer: torch.optim.Optimizer, offered: dict[str, Any]) -> Any:
    return code.load()(optimizer, **code.keywords(positional=1, **offered))


def sampler(code: Code, split: Split) -> Any:
    """Builds a sampler.

    Its first parameter gets the rows as a Dataset, and one called `targets` or `labels` gets their
    targets.
    """
    found = code.load()
    if not callable(found):
        code.refuse_arguments()
        return found
    parameters = inspect.signature(found).parameters
    offered: dict[str, Any] = {
        name: split.targets for name in ("targets", "labels") if name in parameters
    }
    first = next(iter(parameters.values()), None)
    if first and first.default is first.empty and first.name not in offered:
        offered[first.name] = split.as_dataset()
    return found(**code.keywords(**offered))


def loss(code: Code, data: DataInfo, dtype: torch.dtype = torch.float32) -> Any:
    return _function(code, data, dtype, positional=2)


metric = loss


def objective(code: Code, data: DataInfo, dtype: torch.dtype = torch.float32) -> Any:
    return _function(code, data, dtype, positional=2, per_call=("state", "rows"))


def step_function(code: Code, data: DataInfo, dtype: torch.dtype = torch.float32) -> Any:
    return _function(code, data, dtype, positional=3, per_call=("state",))


def _function(
    code: Code,
    data: DataInfo,
    dtype: torch.dtype,
    *,
    positional: int,
    per_call: tuple[str, ...] = (),
) -> Any:
    """Returns something to call: an instance of the user's class, or a function with its options.

    Each call gives it so many `positional` arguments, and may give the keywords in `per_call`.
    """
    found = code.load()
    if isinstance(found, nn.Module):
        return _instance(code, found)
    if inspect.isclass(found):
        return _construct(code, found, data, dtype)
    # They are offered only so that they do not count as missing options.
    arguments = code.keywords(positional, data=data, **dict.fromkeys(per_call))
    for name in per_call:
        if name not in code.arguments:
            arguments.pop(name, None)
    return functools.partial(found, **arguments)


def _construct(code: Code, kind: type, data: DataInfo, dtype: torch.dtype) -> Any:
    """Makes an instance of the class. A list becomes a tensor where the class asks for one."""
    arguments = code.keywords(data=data)
    for name, parameter in inspect.signature(kind).parameters.items():
        if isinstance(arguments.get(name), list) and "Tensor" in str(parameter.annotation):
            arguments[name] = torch.tensor(arguments[name], dtype=dtype)
    return kind(**arguments)
