"""The model `mlp`, of fully connected layers, and its three presets."""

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
    """relu, gelu, silu, tanh, sigmoid, leaky-relu or elu."""
    dropout: Dropout = 0.0
    """The share of units dropped after each activation."""
    batch_norm: bool = False
    """Normalize before each activation."""


def flattening_layer(data: gpurun.DataInfo) -> "nn.Module":
    """Returns a layer that makes each row a vector, even a row that is a single number."""
    from torch import nn

    if data.input_shape:
        return nn.Flatten()
    return nn.Unflatten(0, (-1, 1))


def build(options: MlpOptions, data: gpurun.DataInfo) -> "nn.Sequential":
    from torch import nn

    activation_class = getattr(nn, _ACTIVATIONS[options.activation])
    layers: list[nn.Module] = [flattening_layer(data)]
    inputs = math.prod(data.input_shape)
    for width in options.widths:
        layers.append(nn.Linear(inputs, width))
        if options.batch_norm:
            layers.append(nn.BatchNorm1d(width))
        layers.append(activation_class())
        if options.dropout:
            layers.append(nn.Dropout(options.dropout))
        inputs = width
    layers.append(nn.Linear(inputs, data.outputs))
    return nn.Sequential(*layers)


def _preset(name: str, *, summary: str, width: int, depth: int) -> gpurun.Component:
    """Returns an mlp whose hidden layers all have one width, with these defaults."""

    class Preset(gpurun.Options):
        hidden: Width = Field(width, description="Units in each hidden layer.")
        layers: int = Field(depth, ge=0, le=1000, description="Hidden layers.")

    def build_preset(options: Preset, data: gpurun.DataInfo) -> "nn.Sequential":
        widths = [options.hidden] * options.layers
        return build(MlpOptions(widths=widths), data)

    return gpurun.Component(name=name, summary=summary, options=Preset, build=build_preset)


COMPONENTS = [
    gpurun.Component(name="mlp", summary="Fully connected layers", options=MlpOptions, build=build),
    _preset("xor-net", summary="An mlp of 4 x 1024 units", width=1024, depth=4),
    _preset("mnist-mlp", summary="An mlp of 1 x 500 units", width=500, depth=1),
    _preset("fashion-dnn", summary="An mlp of 2 x 512 units", width=512, depth=2),
]
