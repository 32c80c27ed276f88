"""Small models and data sets, which tests name as a user would: toys.py:blobs."""

import os
import random
import signal

import numpy as np
import torch
from torch import nn

import gpurun


def _blobs(rows, seed, features, classes):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (rows,), generator=generator)
    inputs = torch.randn(rows, features, generator=generator)
    inputs[torch.arange(rows), labels % features] += 2
    return inputs, labels


def blobs(rows=50, test_rows=23, features=4, classes=3, seed=0):
    return gpurun.Data(
        train=_blobs(rows, seed, features, classes),
        test=_blobs(test_rows, seed + 1, features, classes),
        classes=[f"class {number}" for number in range(classes)],
    )


def numbers(rows=50, features=4, outputs=2, binary=False):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(rows + 20, features, generator=generator)
    targets = inputs @ torch.randn(features, outputs, generator=generator)
    targets = (targets > 0).float() if binary else targets
    return (inputs[:rows], targets[:rows]), (inputs[rows:], targets[rows:])


def pictures(rows=41, size=6):
    inputs, labels = _blobs(rows + 20, 0, 3 * size * size, 3)
    pixels = (inputs * 40 + 100).clamp(0, 255).byte().view(-1, 3, size, size)
    return gpurun.Data(
        train=(pixels[:rows], labels[:rows]), test=(pixels[rows:], labels[rows:]), divisor=255
    )


class Noisy(torch.utils.data.Dataset):
    """Draws from all three global generators, as tutorial transforms do."""

    def __init__(self):
        self.inputs, self.labels = _blobs(40, 0, 4, 3)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        noise = random.gauss(0, 1) + np.random.randn() + torch.randn(4)
        return self.inputs[index] + 0.1 * noise, int(self.labels[index])


class Everything(nn.Module):
    """Dropout, BatchNorm, tied weights and convolutions that take channels-last."""

    def __init__(self, data):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 3), nn.Flatten()
        )
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.drop, self.head = nn.Dropout(0.3), nn.Linear(8, data.outputs)

    def forward(self, x):
        x = torch.relu(self.first(self.body(x)))
        return self.head(self.drop(self.second(x)))


class Recurrent(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.rnn, self.head = nn.LSTM(1, 4, 2, batch_first=True, dropout=dropout), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.rnn(x[..., None])[0][:, -1])


class Scaled(nn.Module):
    """With buffers that a state_dict leaves out, one of them an expanded view."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)
        self.register_buffer("scale", torch.full((4,), 0.5), persistent=False)
        self.register_buffer("shift", torch.ones(1).expand(4), persistent=False)

    def forward(self, x):
        return self.layer(x * self.scale + self.shift)


def yes_or_no():
    return nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())


def binary_objective(model, batch):
    return nn.functional.binary_cross_entropy(model(batch[0]), batch[1])


class Fragile(nn.Module):
    """Goes wrong after some training steps, in the way that `fault` names."""

    def __init__(self, fault="none", after=3, rank=None):
        super().__init__()
        self.layer = nn.Linear(4, 3)
        self.fault, self.left = fault, after
        if rank is not None and os.environ.get("RANK") != str(rank):
            self.fault = "none"

    def forward(self, x):
        self.left -= self.training
        if self.left < 0:
            if self.fault == "raise":
                raise ValueError("the model gave up")
            if self.fault == "memory":
                torch.empty(2**50)
            if self.fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "nan":
                x = x * torch.nan
        return self.layer(x)
