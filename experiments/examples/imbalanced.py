"""A table in which one row in twenty is a fault, and a metric for that class alone."""

import torch
from torch import Tensor

import gpurun


def sensors(rows: int = 4000) -> gpurun.Data:
    faulty = (torch.rand(rows) < 0.05).long()
    readings = torch.randn(rows, 4) + faulty[:, None]
    table = readings * torch.tensor([5, 0.1, 200, 1]) + torch.tensor([70, 2, 3000, 0])
    held = rows // 4
    return gpurun.Data(
        train=(table[held:], faulty[held:]),
        test=(table[:held], faulty[:held]),
        classes=["sound", "faulty"],
        tabular=True,  # gpurun standardizes the columns.
    )


def recall(outputs: Tensor, targets: Tensor, label: int = 1) -> Tensor:
    return (outputs[targets == label].argmax(1) == label).float().mean()
