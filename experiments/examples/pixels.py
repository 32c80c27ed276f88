"""Segmentation: a class for every pixel."""

import torch
from torch import Tensor, nn

import gpurun


def network(data: gpurun.DataInfo, width: int = 8) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(data.input_shape[0], width, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(width, data.outputs, 3, padding=1),
    )


def discs(count: int = 400) -> tuple[Tensor, Tensor]:
    """Noisy 16 x 16 images of a disc, and masks that are 1 inside it."""
    x, y = 4 + 8 * torch.rand(2, count, 1, 1)
    axis = torch.arange(16)
    masks = ((axis - x) ** 2 + (axis[:, None] - y) ** 2 < 25).long()
    return masks[:, None] + 0.7 * torch.randn(count, 1, 16, 16), masks
