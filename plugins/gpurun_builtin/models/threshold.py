"""The model `threshold-net`: two layers of threshold units, whose weights are given and fixed."""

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

    _check_shapes(options, data)

    def fixed_weights(rows: list[list[float]]) -> torch.nn.Parameter:
        return torch.nn.Parameter(torch.tensor(rows, dtype=torch.float64), requires_grad=False)

    class ThresholdNet(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.hidden = fixed_weights(options.hidden_weights)
            self.output = fixed_weights([options.output_weights])

        def forward(self, inputs: torch.Tensor) -> torch.Tensor:
            fired = inputs
            for weights in (self.hidden, self.output):
                sums = fired.to(weights.dtype) @ weights.T
                fired = sums >= options.threshold - _ROUNDING
            return fired.to(inputs.dtype)

    return ThresholdNet()


def _check_shapes(options: ThresholdOptions, data: gpurun.DataInfo) -> None:
    for row in options.hidden_weights:
        if data.input_shape != (len(row),):
            raise gpurun.InputError(
                "each row needs a weight for each input, and the data's rows have shape "
                f"{data.input_shape}",
                key="model.hidden_weights",
            )
    hidden_units = len(options.hidden_weights)
    if len(options.output_weights) != hidden_units:
        raise gpurun.InputError(
            f"needs {hidden_units}, one for each hidden unit", key="model.output_weights"
        )


COMPONENT = gpurun.Component(
    name="threshold-net",
    summary="Threshold units with fixed weights",
    options=ThresholdOptions,
    build=build,
    loss="mse",
)
