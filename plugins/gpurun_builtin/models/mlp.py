import math
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

import gpurun

if TYPE_CHECKING:
    from torch import nn

Width = Annotated[int, Field(ge=1, le=10**8)]
Dropout = Annotated[float, Field(ge=0, lt=1)]

_ACTIVATIONS = {
    "relu": "ReLU",
    "gelu": "GELU",
    "silu": "SiLU",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "leaky-relu": "LeakyReLU",
    "elu": "ELU",
}


class MlpOptions(gpurun.Options):
    widths: list[Width] = Field([128, 128], max_length=1000)
    """The hidden layers. [] is a linear model."""
    activation: Literal["relu", "gelu", "silu", "tanh", "sigmoid", "leaky-relu", "elu"] = "relu"
    """After each hidden layer."""
    dropout: Dropout = 0.0
    """The share of units dropped after each activation."""
    batch_norm: bool = False
    """Normalize before each activation."""


def as_vectors(data: gpurun.DataInfo) -> "nn.Module":
    from torch import nn

    return nn.Flatten() if data.input_shape else nn.Unflatten(0, (-1, 1))


def build(options: MlpOptions, data: gpurun.DataInfo) -> "nn.Sequential":
    from torch import nn

    layers: list[nn.Module] = [as_vectors(data)]
    inputs = math.prod(data.input_shape)
    for width in options.widths:
        layers.append(nn.Linear(inputs, width))
        if options.batch_norm:
            layers.append(nn.BatchNorm1d(width))
        layers.append(getattr(nn, _ACTIVATIONS[options.activation])())
        if options.dropout:
            layers.append(nn.Dropout(options.dropout))
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, data.outputs))


def _preset(name: str, summary: str, width: int, depth: int) -> gpurun.Component:
    class Preset(gpurun.Options):
        hidden: Width = Field(width, description="Units in each hidden layer.")
        layers: int = Field(depth, ge=0, le=1000, description="Hidden layers.")

    def build_preset(options: Preset, data: gpurun.DataInfo) -> "nn.Sequential":
        return build(MlpOptions(widths=[options.hidden] * options.layers), data)

    return gpurun.Component(name=name, summary=summary, options=Preset, build=build_preset)


COMPONENTS = [
    gpurun.Component(name="mlp", summary="Fully connected layers", options=MlpOptions, build=build),
    _preset("xor-net", "An mlp of 4 x 1024 units", 1024, 4),
    _preset("mnist-mlp", "An mlp of 1 x 500 units", 500, 1),
    _preset("fashion-dnn", "An mlp of 2 x 512 units", 512, 2),
]
