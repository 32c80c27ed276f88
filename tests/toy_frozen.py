"""A model with a frozen body that counts the rows it sees, and things that disturb it."""

import torch
from torch import nn
from torch.utils.data import Dataset

import gpurun


class Frozen(nn.Module):
    gpurun_head = "head"

    def __init__(self, extra="none", after=1.0):
        super().__init__()
        extras = {"none": nn.Identity(), "dropout": nn.Dropout(), "norm": nn.BatchNorm1d(6)}
        self.body = nn.Sequential(nn.Linear(4, 6), extras[extra], nn.Tanh()).requires_grad_(False)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(6, 3))
        self.after, self.seen = after, []

    def forward(self, inputs):
        self.seen.append(len(inputs))
        return self.head(self.body(inputs)) * self.after


class Noisy(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, row):
        return torch.randn(4) + row % 3, row % 3


class Meddler(gpurun.Callback):
    def __init__(self, how):
        self.how = how

    def on_step(self, run):
        if run.step == 3:
            body = run.model.body
            if self.how == "weights":
                body[0].weight.data.mul_(0.5)
            elif self.how == "attribute":
                run.model.after = 2.0
            elif self.how == "hook":
                body.register_forward_hook(lambda module, inputs, output: -output)
