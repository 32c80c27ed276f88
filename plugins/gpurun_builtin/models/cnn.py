from typing import TYPE_CHECKING

from pydantic import Field

import gpurun
from gpurun_builtin.models.mlp import Dropout, Width, as_vectors

if TYPE_CHECKING:
    from torch import nn


class CnnOptions(gpurun.Options):
    channels: list[Width] = Field([32, 64], min_length=1, max_length=100)
    """One block each: a 3 x 3 convolution, 2 x 2 max pooling and ReLU."""
    hidden: Width = 128
    """Units in the fully connected layer after the blocks."""
    dropout: Dropout = 0.0
    """The share of units dropped before each fully connected layer."""
    batch_norm: bool = False
    """Normalize in each block."""


def build(options: CnnOptions, data: gpurun.DataInfo) -> "nn.Sequential":
    from torch import nn

    # A vector counts as an image one pixel high, and a matrix as a grey one.
    shape = (1, 1, 1, *data.input_shape)[-max(3, len(data.input_shape)) :]
    if len(shape) != 3:
        raise gpurun.InputError(f"model: cnn takes images, not rows of shape {data.input_shape}")
    layers: list[nn.Module] = []
    if shape != data.input_shape:
        layers += [as_vectors(data), nn.Unflatten(1, shape)]
    inputs, height, width = shape
    for channels in options.channels:
        window = min(2, height), min(2, width)
        layers += [nn.Conv2d(inputs, channels, 3, padding=1), nn.MaxPool2d(window)]
        # After the pooling, these two have a quarter of the pixels to work on.
        layers += [nn.BatchNorm2d(channels), nn.ReLU()] if options.batch_norm else [nn.ReLU()]
        inputs, height, width = channels, height // window[0], width // window[1]

    def dropout() -> list[nn.Module]:
        return [nn.Dropout(options.dropout)] if options.dropout else []

    layers += [nn.Flatten(), *dropout(), nn.Linear(inputs * height * width, options.hidden)]
    return nn.Sequential(*layers, nn.ReLU(), *dropout(), nn.Linear(options.hidden, data.outputs))


COMPONENT = gpurun.Component(
    name="cnn", summary="A small convolutional network", options=CnnOptions, build=build
)
