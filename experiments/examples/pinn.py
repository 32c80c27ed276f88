"""A physics-informed net solves u'' = -u, with u(0) = 0 and u'(0) = 1. It needs no data."""

import math

import torch
from torch import Tensor, nn

import gpurun

END = math.pi


def network(width: int = 24) -> nn.Module:
    return nn.Sequential(
        nn.Linear(1, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    )


def derivative(u: Tensor, t: Tensor) -> Tensor:
    return torch.autograd.grad(u.sum(), t, create_graph=True)[0]


def loss(model: nn.Module, batch: None, points: int = 64) -> dict[str, Tensor]:
    weight = next(model.parameters())
    t = END * torch.rand(points, 1, device=weight.device, dtype=weight.dtype)
    t[0] = 0
    u = model(t.requires_grad_())
    slope = derivative(u, t)
    equation = (derivative(slope, t) + u).square().mean()
    start = (u[0].square() + (slope[0] - 1).square()).sum()
    return {"loss": equation + start, "equation": equation}


class Error(gpurun.Callback):
    """Logs how far the net is from the sine."""

    reads_only = True

    @torch.no_grad()
    def on_evaluation(self, run: gpurun.Run) -> None:
        t = torch.linspace(0, END, 100)[:, None].to(next(run.model.parameters()))
        run.log(error=(run.model(t) - t.sin()).abs().max())
