"""The model `cnn`: blocks of convolutions, and then two fully connected layers."""

from typing import TYPE_CHECKING

from pydantic import Field

import gpurun
from gpurun_builtin.models.mlp import Dropout, Width, flattening_layer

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

    shape = _image_shape(data.input_shape)
    layers: list[nn.Module] = []
    if shape != data.input_shape:
        layers.append(flattening_layer(data))
        layers.append(nn.Unflatten(1, shape))

    channels, height, width = shape
    for out_channels in options.channels:
        pool_height = min(2, height)
        pool_width = min(2, width)
        layers.append(nn.Conv2d(channels, out_channels, kernel_size=3, padding=1))
        layers.append(nn.MaxPool2d((pool_height, pool_width)))
        # After the pooling, these two have a quarter of the pixels to work on.
        if options.batch_norm:
            layers.append(nn.BatchNorm2d(out_channels))
        layers.append(nn.ReLU())
        channels = out_channels
        height //= pool_height
        width //= pool_width

    layers.append(nn.Flatten())
    if options.dropout:
        layers.append(nn.Dropout(options.dropout))
    layers.append(nn.Linear(channels * height * width, options.hidden))
    layers.append(nn.ReLU())
    if options.dropout:
        layers.append(nn.Dropout(options.dropout))
    layers.append(nn.Linear(options.hidden, data.outputs))
    return nn.Sequential(*layers)


def _image_shape(row_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the (channels, height, width) of a row.

    A vector counts as an image one pixel high, and a matrix as a grey one.
    """
    if len(row_shape) > 3:
        raise gpurun.InputError(f"cnn takes images, not rows of shape {row_shape}", key="model")
    padding = (1,) * (3 - len(row_shape))
    return (*padding, *row_shape)


COMPONENT = gpurun.Component(
    name="cnn", summary="A small convolutional network", options=CnnOptions, build=build
)
