"""The `build` of each kind of part, where a name with a colon stands for it."""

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


def _made(code: Code, kind: type, **offered: Any) -> Any:
    if isinstance(found := code.load(), kind):
        return _instance(code, found)
    return found(**code.keywords(**offered))


def _instance(code: Code, instance: Any) -> Any:
    """A copy, so that each run starts from the same one, unless the caller has lent it."""
    code.refuse_arguments()
    if code.is_live and code.loader.objects.in_place:
        return instance
    return copy_of(instance)


class _CopyingAnyTensor(TorchFunctionMode):
    """torch would refuse a result that `forward` has kept, and a lazy layer's buffers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and nn.parameter.is_lazy(args[0]):
            buffer: Any = args[0]
            kind: Any = type(buffer)
            return kind(device=buffer.device, dtype=buffer.dtype)
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_of(instance: Any) -> Any:
    with _CopyingAnyTensor():
        made = copy.deepcopy(instance)
    if isinstance(instance, nn.Module):
        tie_like(made, tied_views(instance))
    return made


def model(code: Code, data: DataInfo) -> Any:
    return _made(code, nn.Module, data=data)


def callback(code: Code) -> Any:
    return _made(code, Callback)


def dataset(code: Code, context: Context) -> Any:
    if callable(found := code.load()):
        return found(**code.keywords(context=context))
    code.refuse_arguments()
    return found


def optimizer(code: Code, parameters: list[Tensor], model: nn.Module) -> Any:
    return code.load()(parameters, **code.keywords(positional=1, model=model))


def scheduler(code: Code, optimizer: torch.optim.Optimizer, offered: dict[str, Any]) -> Any:
    return code.load()(optimizer, **code.keywords(positional=1, **offered))


def sampler(code: Code, split: Split) -> Any:
    """Its first parameter gets the rows as a Dataset, and one called `targets` their targets."""
    if not callable(found := code.load()):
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
    return _function(code, 2, data, dtype)


def objective(code: Code, data: DataInfo, dtype: torch.dtype = torch.float32) -> Any:
    return _function(code, 2, data, dtype, later=("state", "rows"))


def step_function(code: Code, data: DataInfo, dtype: torch.dtype = torch.float32) -> Any:
    return _function(code, 3, data, dtype, later=("state",))


def _function(
    code: Code, positional: int, data: DataInfo, dtype: torch.dtype, later: tuple[str, ...] = ()
) -> Any:
    """A class is made, and a function gets its options. Calls may give those named `later`."""
    found = code.load()
    if isinstance(found, nn.Module):
        return _instance(code, found)
    if not inspect.isclass(found):
        arguments = code.keywords(positional, data=data, **dict.fromkeys(later))
        for name in set(later) - code.arguments.keys():
            arguments.pop(name, None)
        return functools.partial(found, **arguments)
    arguments = code.keywords(data=data)
    for name, parameter in inspect.signature(found).parameters.items():
        if isinstance(arguments.get(name), list) and "Tensor" in str(parameter.annotation):
            arguments[name] = torch.tensor(arguments[name], dtype=dtype)
    return found(**arguments)


metric = loss
