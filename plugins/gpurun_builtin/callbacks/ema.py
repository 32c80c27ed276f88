"""An exponential moving average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import gpurun
from gpurun_builtin.callbacks import EmaOptions


class Ema(gpurun.Callback):
    def __init__(self, options: EmaOptions) -> None:
        self._decay = options.decay
        self._average: dict[str, Tensor] = {}

    @torch.no_grad()
    def on_step(self, run: gpurun.Run) -> None:
        live = _averaged(run.model)
        if not self._average:
            self._average = {name: tensor.clone() for name, tensor in live.items()}
        # As in Adam's correction, so that a short run's average is not mostly its first weights.
        share = (1 - self._decay) / (1 - self._decay**run.step)
        torch._foreach_lerp_([self._average[name] for name in live], list(live.values()), share)

    @contextmanager
    def scoring(self, run: gpurun.Run) -> Iterator[None]:
        live = _averaged(run.model) if self._average else {}
        kept = {name: tensor.clone() for name, tensor in live.items()}
        for name, tensor in live.items():
            tensor.copy_(self._average[name])
        yield
        for name, tensor in live.items():
            tensor.copy_(kept[name])

    def state_dict(self) -> dict[str, Any]:
        return {"scored_weights": self._average}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._average = dict(state["scored_weights"])


def _averaged(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and a BatchNorm's statistics. Other buffers, such as masks, stay live."""
    statistics = [
        (n, b) for n, b in model.named_buffers() if n.endswith(("running_mean", "running_var"))
    ]
    every = (*model.named_parameters(), *statistics)
    return {n: t.detach() for n, t in every if t.is_floating_point() or t.is_complex()}
