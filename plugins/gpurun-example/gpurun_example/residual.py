"""A model of fully connected residual blocks."""

import math

from torch import Tensor, nn

import gpurun
from gpurun_example import ResidualOptions


class ResidualMlp(nn.Module):
    """Sizes its first and last layers to the data set."""

    def __init__(self, options: ResidualOptions, data: gpurun.DataInfo) -> None:
        super().__init__()
        width = options.width
        self.stem = nn.Linear(math.prod(data.input_shape), width)
        self.blocks = nn.ModuleList()
        for _ in range(options.blocks):
            block = nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, width),
                nn.GELU(),
                nn.Dropout(options.dropout),
                nn.Linear(width, width),
            )
            self.blocks.append(block)
        self.head = nn.Linear(width, data.outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.stem(inputs.reshape(len(inputs), -1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        logits: Tensor = self.head(hidden)
        return logits
