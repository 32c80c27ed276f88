"""Proves from its code that a model does the same on every step. Tracing alone cannot."""

from torch import nn

from gpurun.engines import Declined
from gpurun.engines.forward_reader import check_forward

_STOCK_NAMES = """Sequential ModuleList Identity Flatten Unflatten Linear Conv1d Conv2d Conv3d
ConvTranspose2d BatchNorm1d BatchNorm2d BatchNorm3d LayerNorm GroupNorm Dropout Dropout2d
MaxPool1d MaxPool2d AvgPool1d AvgPool2d AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveMaxPool2d
ZeroPad2d Upsample ReLU ReLU6 LeakyReLU PReLU ELU SELU GELU SiLU Mish Softplus Hardswish Tanh
Sigmoid Softmax LogSoftmax Embedding"""

STOCK_MODULES = frozenset(getattr(nn, name) for name in _STOCK_NAMES.split())
"""torch's modules that are known to be static."""
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Through these, a class could run code that reading its `forward` does not show.
_SPECIAL_METHODS = ("__call__", "__getattr__", "__getattribute__", "train", "eval", "__iter__")


def is_static(model: nn.Module) -> bool:
    try:
        check_static(model)
    except Declined:
        return False
    return True


def has_global_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS)


def check_static(model: nn.Module) -> None:
    """Raises Declined unless the model is stock modules, joined by a fixed series of calls."""
    if has_global_hooks():
        raise Declined("a global module hook is set")
    for parameter in model.parameters():
        if type(parameter) is not nn.Parameter:
            raise Declined(f"a parameter is a {type(parameter).__name__}")
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise Declined("a parameter has a hook")
    for module in model.modules():
        _check_instance(module)
        if type(module) not in STOCK_MODULES:
            _check_custom_class(module)


def _check_instance(module: nn.Module) -> None:
    """Checks one module's hooks and attributes."""
    kind = type(module)
    if any(getattr(module, hooks) for hooks in _HOOKS):
        raise Declined(f"{kind.__name__} has a hook")
    for name, value in vars(module).items():
        if hasattr(kind, name) and callable(value):
            raise Declined(f"a method of {kind.__name__} was replaced")
    if getattr(module, "momentum", 0) is None:
        raise Declined(f"{kind.__name__} with momentum=None counts its steps in Python")
    if kind is nn.Embedding and (module.max_norm or module.sparse or module.scale_grad_by_freq):
        raise Declined("an Embedding has max_norm, sparse or scale_grad_by_freq")


def _check_custom_class(module: nn.Module) -> None:
    """Checks the code of a module that is not a stock one."""
    kind = type(module)
    if kind.__module__.startswith("torch."):
        raise Declined(f"{kind.__name__} is not among the modules known to be static")
    for base in kind.__mro__:
        if base in STOCK_MODULES and base is not nn.Sequential:
            raise Declined(f"{kind.__name__} is a subclass of {base.__name__}")
    for name in _SPECIAL_METHODS:
        inherited = (getattr(nn.Module, name, None), getattr(nn.Sequential, name, None))
        if getattr(kind, name, None) not in inherited:
            raise Declined(f"{kind.__name__} overrides {name}")
    if kind.forward is not nn.Sequential.forward:
        check_forward(module)
