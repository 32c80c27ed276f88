"""An exponential moving average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import gpurun
from gpurun_builtin.callbacks import EmaOptions


class Ema(gpurun.Callback):
    """Averages the weights after each step, and has the average scored and saved in their place."""

    def __init__(self, options: EmaOptions) -> None:
        self._decay = options.decay
        self._average: dict[str, Tensor] = {}

    @torch.no_grad()
    def on_step(self, run: gpurun.Run) -> None:
        live = _tensors_to_average(run.model)
        if not self._average:
            self._average = {name: tensor.clone() for name, tensor in live.items()}
        # As in Adam's correction, so that a short run's average is not mostly its first weights.
        share = (1 - self._decay) / (1 - self._decay**run.step)
        averages = [self._average[name] for name in live]
        torch._foreach_lerp_(averages, list(live.values()), share)

    @contextmanager
    def scoring(self, run: gpurun.Run) -> Iterator[None]:
        """Puts the average into the model for the block, and the live weights back after it."""
        if not self._average:  # No step has been taken yet.
            yield
            return
        live = _tensors_to_average(run.model)
        backup = {name: tensor.clone() for name, tensor in live.items()}
        for name, tensor in live.items():
            tensor.copy_(self._average[name])
        yield
        for name, tensor in live.items():
            tensor.copy_(backup[name])

    def state_dict(self) -> dict[str, Any]:
        return {"scored_weights": self._average}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._average = dict(state["scored_weights"])


def _tensors_to_average(model: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and BatchNorm's statistics, by name.

    Other buffers, such as masks, are not averaged, and nor are integers.
    """
    candidates: list[tuple[str, Tensor]] = list(model.named_parameters())
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            candidates.append((name, buffer))
    tensors = {}
    for name, tensor in candidates:
        if tensor.is_floating_point() or tensor.is_complex():
            tensors[name] = tensor.detach()
    return tensors
