"""Finds what to write for a name that is no component's, but an option's value or torch's class.

It imports the libraries that know those names, so only an error may ask.
"""

import importlib
from collections.abc import Iterator
from contextlib import suppress

from gpurun.components.registry import Entry, Registry
from gpurun.contract.component import load_callable

# For each kind: the module of torch's classes, their base class, and their names' usual ending.
_IN_TORCH = {
    "optimizer": ("torch.optim", "torch.optim:Optimizer", ""),
    "scheduler": ("torch.optim.lr_scheduler", "torch.optim.lr_scheduler:LRScheduler", "LR"),
    "loss": ("torch.nn", "torch.nn.modules.loss:_Loss", "Loss"),
}


def other_spellings(registry: Registry, kind: str, name: str) -> list[str]:
    """Returns the values in TOML that give what an unknown name seems to mean."""
    entries = registry.of_kind(kind)
    if any(_is_like(name, entry.component.name) for entry in entries):
        return []
    spellings: list[str] = []
    for entry in entries:
        # Its library may be missing or broken, which must not hide the error at hand.
        with suppress(Exception):
            spellings += _as_options(entry, name)
    if kind in _IN_TORCH:
        with suppress(Exception):
            spellings += _as_torchs_classes(kind, name)
    return spellings


def _as_options(entry: Entry, name: str) -> Iterator[str]:
    for option, list_values in entry.component.choices.items():
        for value in load_callable(list_values)():
            if _is_like(name, value):
                yield f'{{name = "{entry.component.name}", {option} = "{value}"}}'


def _as_torchs_classes(kind: str, name: str) -> Iterator[str]:
    module_name, base_name, ending = _IN_TORCH[kind]
    base = load_callable(base_name)
    for class_name, member in vars(importlib.import_module(module_name)).items():
        is_named = _is_like(name, class_name) or _is_like(name + ending, class_name)
        if is_named and isinstance(member, type) and base in member.__mro__[1:]:
            yield f'"{module_name}:{class_name}"'


def _is_like(one: str, other: str) -> bool:
    """Whether two names differ only in case and punctuation."""
    return _bare(one) == _bare(other)


def _bare(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
