"""A data set of points on interleaved spiral arms."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import gpurun
from gpurun_example import SpiralOptions


def build(options: SpiralOptions, context: gpurun.Context) -> gpurun.Data:
    """Draws the points from the experiment's seed, and keeps a fifth of them for testing."""
    generator = torch.Generator().manual_seed(context.seed)
    arm = torch.arange(options.points) % options.arms
    radius = 0.1 + 0.9 * torch.rand(options.points, generator=generator)
    angle = 2 * math.pi * (radius + arm / options.arms)
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    points += options.noise * torch.randn(points.shape, generator=generator)
    test_rows = options.points // 5
    return gpurun.Data(
        train=(points[test_rows:], arm[test_rows:]),
        test=(points[:test_rows], arm[:test_rows]),
        classes=[f"arm-{index}" for index in range(options.arms)],
    )


def read(state: Mapping[str, Any], inputs: Sequence[str | Sequence[str]]) -> torch.Tensor:
    """Turns the inputs of `predict` into points."""
    if any(isinstance(item, str) for item in inputs):
        raise gpurun.InputError("spirals reads no files. Give a point as a row of values.")
    try:
        return torch.tensor([[float(x), float(y)] for x, y in map(tuple, inputs)])
    except ValueError as error:
        raise gpurun.InputError("a point is two numbers, such as 0.5 and 0") from error
