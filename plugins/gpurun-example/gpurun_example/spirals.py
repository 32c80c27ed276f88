import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import gpurun
from gpurun_example import SpiralOptions


def build(options: SpiralOptions, context: gpurun.Context) -> gpurun.Data:
    generator = torch.Generator().manual_seed(context.seed)
    arm = torch.arange(options.points) % options.arms
    radius = 0.1 + 0.9 * torch.rand(options.points, generator=generator)
    angle = 2 * math.pi * (radius + arm / options.arms)
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    points += options.noise * torch.randn(points.shape, generator=generator)
    held = options.points // 5
    return gpurun.Data(
        train=(points[held:], arm[held:]),
        test=(points[:held], arm[:held]),
        classes=[f"arm-{index}" for index in range(options.arms)],
    )


def read(state: Mapping[str, Any], inputs: Sequence[str | Sequence[str]]) -> torch.Tensor:
    if any(isinstance(item, str) for item in inputs):
        raise gpurun.InputError("spirals reads no files. Give a point: --values 0.5,0")
    try:
        return torch.tensor([[float(x), float(y)] for x, y in map(tuple, inputs)])
    except ValueError as error:
        raise gpurun.InputError("a point is two numbers: --values 0.5,0") from error
