"""Models, losses and optimizers with state that is easy to lose, named as in toys.py."""

import os

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import gpurun
import toys


class Thawing(nn.Module):
    """Unfreezes its body after five training steps."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8).requires_grad_(False), nn.Linear(8, 3)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.steps += self.training
        if self.steps > 5:
            self.body.requires_grad_(True)
        return self.head(self.body(x).tanh())


def transposed():
    encoder, decoder = nn.Linear(4, 8), nn.Linear(8, 4)
    decoder.weight = nn.Parameter(encoder.weight.t())
    return nn.Sequential(encoder, nn.Tanh(), decoder, nn.Linear(4, 3))


class Centring(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("centre", torch.zeros(4), persistent=False)

    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.mean(0) + 3, 0.1)
        return super().forward(x - self.centre)


class Levelled(nn.Module):
    """A loss over its own running mean."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(()))

    def forward(self, output, target):
        loss = F.cross_entropy(output, target)
        if self.training:
            self.mean.lerp_(loss.detach().to(self.mean), 0.3)
        return loss / self.mean.clone()


class Counting(torch.optim.Optimizer):
    """Counts its steps in an entry of its state, or in an attribute."""

    def __init__(self, params, lr=0.1, place="state"):
        super().__init__(params, {"lr": lr})
        self.place, self.count = place, 0

    @torch.no_grad()
    def step(self):
        if self.place == "state":
            count = self.state["count"] = self.state.get("count", 0) + 1
        else:
            count = self.count = self.count + 1
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad, alpha=self.param_groups[0]["lr"] / count**0.5)


class Gliding(torch.optim.Optimizer):
    """Keeps its velocities in a dict of its own, which may begin empty."""

    def __init__(self, params, is_lazy=False):
        super().__init__(params := list(params), {"lr": 0.1})
        self.velocities = {} if is_lazy else {p: torch.zeros_like(p) for p in params}

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            self.velocities[p] = 0.9 * self.velocities.get(p, 0) + p.grad
            p.sub_(self.velocities[p], alpha=0.1)


class Normalizing(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad /= parameter.grad.view(-1).norm() + 1e-8
        super().step()


def halving(params, lr=0.8):
    optimizer = torch.optim.SGD(params, lr)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return optimizer


class Unsaveable(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["lock"] = object()
        super().step()


class Biased(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(3, 4)), nn.Parameter(torch.zeros(shape))

    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


class SlopeByRows(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 5), nn.Linear(5, 3)

    def forward(self, x):
        return self.second(F.leaky_relu(self.first(x), 1 / x.size(0)))


def convolutions(dropout=0.0):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout(dropout), nn.Flatten(), nn.Linear(64, 3))


def masks():
    inputs = torch.randn(40, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    labels = inputs.argmax(1)
    return (inputs[:30], labels[:30]), (inputs[30:], labels[30:])


def viewed_mean(outputs, targets):
    return outputs.view(-1).mean()


def misspelt(outputs, targets):
    return outputs.mean().itme()


def _fail_on_cue():
    """The call that the variable counts down to fails, and no other."""
    if (left := os.environ.get("CALLS_TO_FAILURE")) is not None:
        os.environ["CALLS_TO_FAILURE"] = str(int(left) - 1)
        if int(left) == 1:
            raise OSError("the drive has gone")


def fickle_metric(outputs, targets):
    _fail_on_cue()
    return outputs.mean()


class FickleRows(toys.Noisy):
    def __getitem__(self, index):
        _fail_on_cue()
        return super().__getitem__(index)


def fickle_rows():
    return gpurun.Data(train=FickleRows(), test=toys.blobs().test)


class Jittered(torch.utils.data.Dataset):
    def __init__(self):
        self.generator = np.random.default_rng()

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.tensor(self.generator.normal(size=4)), index % 3
