"""Remembers which run left a caller's module with its weights, for as long as the process lives.

A module is known by its weights. So a copy of it is known too, and one that was reset is not.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

_SAMPLED_VALUES = 16

_runs_by_weights: dict[int, Path] = {}


def remember(module: "nn.Module", run_folder: Path) -> None:
    if list(module.parameters()):
        _runs_by_weights[_sample_of(module)] = run_folder


def run_that_trained(modules: Iterable["nn.Module"]) -> str | None:
    """Returns the folder of the run that one of these modules last trained in, if any."""
    if not _runs_by_weights:
        return None
    folders = (_runs_by_weights.get(_sample_of(module)) for module in modules)
    return next((str(folder) for folder in folders if folder), None)


def _sample_of(module: "nn.Module") -> int:
    from torch import nn

    samples = []
    for parameter in module.parameters():
        if not (nn.parameter.is_lazy(parameter) or parameter.is_meta or parameter.is_sparse):
            values = parameter.detach().flatten()
            stride = max(1, len(values) // _SAMPLED_VALUES)
            samples.append(repr(values[::stride].tolist()))
    return hash(tuple(samples))
