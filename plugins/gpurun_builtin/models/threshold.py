from typing import TYPE_CHECKING

from pydantic import Field

import gpurun

if TYPE_CHECKING:
    from torch import nn

# In binary 0.7 + 0.1 falls just short of 0.8, where on paper it reaches it.
_ROUNDING = 1e-9


class ThresholdOptions(gpurun.Options):
    hidden_weights: list[list[float]] = Field([[0.3, 0.3, 0], [0.4, -0.5, 1]], min_length=1)
    """A row for each hidden unit, with a weight for each input."""
    output_weights: list[float] = Field([-1, 1], min_length=1)
    """A weight for each hidden unit."""
    threshold: float = 0.5
    """A unit gives 1 when its sum is at least this."""


def build(options: ThresholdOptions, data: gpurun.DataInfo) -> "nn.Module":
    import torch

    if any((len(row),) != data.input_shape for row in options.hidden_weights):
        raise gpurun.InputError(
            f"model.hidden_weights: each row needs a weight for each input, and the data's rows "
            f"have shape {data.input_shape}"
        )
    if len(options.output_weights) != len(options.hidden_weights):
        raise gpurun.InputError(
            f"model.output_weights: needs {len(options.hidden_weights)}, one for each hidden unit"
        )

    class ThresholdNet(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.hidden, self.output = (
                torch.nn.Parameter(torch.tensor(rows, dtype=torch.float64), requires_grad=False)
                for rows in (options.hidden_weights, [options.output_weights])
            )

        def forward(self, inputs: torch.Tensor) -> torch.Tensor:
            fired = inputs
            for weights in (self.hidden, self.output):
                fired = fired.to(weights.dtype) @ weights.T >= options.threshold - _ROUNDING
            return fired.to(inputs.dtype)

    return ThresholdNet()


COMPONENT = gpurun.Component(
    name="threshold-net",
    summary="Threshold units with fixed weights",
    options=ThresholdOptions,
    build=build,
    loss="mse",
)
