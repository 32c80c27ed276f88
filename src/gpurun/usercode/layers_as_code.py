"""Writes a module that is made only of torch's layers as the expression that makes it again."""

import inspect
import sys
from collections import OrderedDict
from typing import Any

_INDENT = "    "


def expression_for(module: Any) -> str | None:
    """Returns code such as `nn.Sequential(nn.Linear(2, 8), ...)`, if that gives the same module."""
    torch = sys.modules["torch"]
    try:
        text = _expression(module, _INDENT)
        with torch.device("meta"):
            twin = eval(text, {"nn": torch.nn, "torch": torch, "OrderedDict": OrderedDict})
        if _outline(twin) != _outline(module):
            return None
    except Exception:
        # Any other class, or a setting that is no literal, ends here.
        return None
    return text


def _expression(layer: Any, indent: str) -> str:
    name = type(layer).__name__
    if name != "Sequential":
        return _call(layer)
    inner = indent + _INDENT
    items = {key: _expression(child, inner) for key, child in layer._modules.items()}
    if list(items) == [str(number) for number in range(len(items))]:
        lines = [f"{inner}{text},\n" for text in items.values()]
        return f"nn.Sequential(\n{''.join(lines)}{indent})"
    lines = [f"{inner}({key!r}, {text}),\n" for key, text in items.items()]
    return f"nn.Sequential(OrderedDict([\n{''.join(lines)}{indent}]))"


def _call(layer: Any) -> str:
    """Writes a layer's class with those of its arguments that differ from their defaults."""
    arguments = []
    for name, parameter in inspect.signature(type(layer)).parameters.items():
        if name == "bias" and hasattr(layer, "weight"):
            value = layer.bias is not None or (layer.weight is None and parameter.default)
        else:
            value = vars(layer).get(name, parameter.default)
        if value != parameter.default:
            arguments.append(f"{name}={value!r}")
    text = f"nn.{type(layer).__name__}({', '.join(arguments)})"
    weights = list(layer.parameters())
    if weights and not any(weight.requires_grad for weight in weights):
        text += ".requires_grad_(False)"
    return text


def _outline(module: Any) -> list[Any]:
    """Returns all that decides what a module computes, apart from its weights' values."""
    outline: list[Any] = [[name for name, _ in module.named_parameters()]]
    for path, layer in module.named_modules(remove_duplicate=False):
        settings = dict(vars(layer))
        del settings["training"]
        settings["_modules"] = list(layer._modules)
        for key in ("_parameters", "_buffers"):
            settings[key] = {name: _form(each) for name, each in settings[key].items()}
        # A lazy layer's own hooks. Its class shows that it has them.
        if hasattr(layer, "_initialize_hook"):
            settings = {key: each for key, each in settings.items() if "hook" not in key}
        outline.append((path, type(layer), settings))
    return outline


def _form(tensor: Any) -> Any:
    if tensor is None or type(tensor).__name__.startswith("Uninitialized"):
        return type(tensor)
    return tuple(tensor.shape), tensor.requires_grad
