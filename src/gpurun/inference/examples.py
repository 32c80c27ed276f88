"""The batches that an export is traced with and checked on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.data.batches import forward_parameters, split_batch, without_extras
from gpurun.inference.trained import Trained
from gpurun.setup.setup import RowForm

BATCH = "batch"
_MADE_UP_ROWS = 7
_MADE_UP_TOKENS = 5


@dataclass(frozen=True)
class Example:
    """A batch of a model's inputs."""

    tensors: dict[str, Tensor]
    """By each input's name."""
    free_axes: dict[str, dict[int, str]]
    """For each input, the axes that may have any size. Axes with one name have one size."""
    by_keyword: bool = False

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each free axis, by its name."""
        return {
            axis_name: self.tensors[name].shape[axis]
            for name, axes in self.free_axes.items()
            for axis, axis_name in axes.items()
        }

    def resized(self, sizes: Mapping[str, int]) -> "Example":
        """Returns a copy with the named axes at these sizes, by repeating or cutting its values."""
        tensors = {}
        for name, tensor in self.tensors.items():
            for axis, axis_name in self.free_axes[name].items():
                size = tensor.shape[axis]
                tensor = tensor.index_select(axis, torch.arange(sizes.get(axis_name, size)) % size)
            tensors[name] = tensor
        return replace(self, tensors=tensors)

    def arguments(self) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        """Returns the positional and the keyword arguments of a call."""
        if self.by_keyword:
            return (), self.tensors
        return tuple(self.tensors.values()), {}

    def given_to(self, function: Callable[..., Any]) -> Any:
        """Calls a model on a copy, under a fixed seed, since it may draw even in eval mode."""
        arguments, keywords = self.resized({}).arguments()
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return function(*arguments, **keywords)


def example_of(trained: Trained) -> Example | None:
    """Returns inputs like the training inputs. None unless those are tensors of rows."""
    setup = trained.setup
    if setup.row:
        return Example({"inputs": _made_up(trained, setup.row)}, {"inputs": {0: BATCH}})
    if setup.tokens:
        tokens = _made_up(trained, replace(setup.tokens, shape=(_MADE_UP_TOKENS,)))
        return Example({"inputs": tokens}, {"inputs": {0: BATCH, 1: "tokens"}})
    return _several_inputs(trained)


def _made_up(trained: Trained, row: RowForm) -> Tensor:
    """Makes up raw rows. The run's stored ones have been through its preprocessing."""
    dtype = getattr(torch, row.dtype)
    shape = (_MADE_UP_ROWS, *row.shape)
    spec = trained.setup.preprocess
    generator = torch.Generator().manual_seed(0)
    is_scaled = spec.divisor or spec.mean
    if not dtype.is_floating_point and not is_scaled:
        return torch.randint(2, shape, generator=generator).to(dtype)
    values = torch.rand(shape, generator=generator, dtype=torch.float64)
    if spec.fill and spec.mean and spec.std:
        values = values * values.new_tensor(spec.std) + values.new_tensor(spec.mean)
    if spec.fill and dtype == torch.float64:
        return values
    return values.to(trained.dtype)


def _several_inputs(trained: Trained) -> Example | None:
    """Takes the run's stored rows, since made-up masks and lengths would not fit each other."""
    inputs = without_extras(split_batch(trained.stored_rows)[0])
    if isinstance(inputs, Mapping):
        tensors = dict(inputs)
    elif isinstance(inputs, tuple | list):
        tensors = dict(zip(_positional_names(trained.model, len(inputs)), inputs, strict=True))
    else:
        return None
    if not all(isinstance(tensor, Tensor) and tensor.ndim for tensor in tensors.values()):
        return None
    if len({len(tensor) for tensor in tensors.values()}) != 1:
        return None
    free_axes = {}
    for name, tensor in tensors.items():
        free_axes[name] = {0: BATCH}
        if tensor.ndim > 1:
            # It may be a padded sequence. The trace shows whether the model fixes it.
            free_axes[name][1] = f"{name}_length"
    return Example(tensors, free_axes, by_keyword=isinstance(inputs, Mapping))


def _positional_names(model: nn.Module, count: int) -> list[str]:
    """Names a tuple's tensors after the parameters of `forward`, or else by their places."""
    parameters = forward_parameters(model).values()
    names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
    names += [f"input_{place}" for place in range(len(names), count)]
    return names[:count]
