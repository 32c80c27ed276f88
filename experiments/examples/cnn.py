"""A network as tutorials write it, ending in log-probabilities."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset


class Net(nn.Module):
    def __init__(self, dropout: float = 0.25) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 8, 3)
        self.conv2 = nn.Conv2d(8, 16, 3)
        self.dropout = nn.Dropout(dropout)
        self.fc = nn.LazyLinear(3)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.conv1(x))
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        return F.log_softmax(self.fc(self.dropout(x.flatten(1))), dim=1)


def strokes(count: int) -> TensorDataset:
    """Noisy 12 x 12 images of a horizontal, vertical or diagonal line."""
    labels, offsets = torch.randint(3, (count,)), torch.randint(12, (count, 1, 1))
    row, column = torch.meshgrid(torch.arange(12), torch.arange(12), indexing="ij")
    lines = torch.stack([row, column, (row + column) % 12])[labels] == offsets
    return TensorDataset(lines[:, None] + 0.3 * torch.randn(count, 1, 12, 12), labels)


def load() -> tuple[TensorDataset, TensorDataset]:
    return strokes(1500), strokes(300)
