"""Finds a damped oscillator's constants from noisy readings."""

import torch
from torch import Tensor, nn


class Oscillator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.amplitude, self.damping, self.frequency = (
            nn.Parameter(torch.tensor(guess)) for guess in (1.0, 1.0, 2.5)
        )

    def forward(self, time: Tensor) -> Tensor:
        return self.amplitude * torch.exp(-self.damping * time) * torch.cos(self.frequency * time)


def readings(noise: float = 0.05) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Of one with amplitude 2, damping 0.4 and frequency 3."""
    time = 6 * torch.rand(500, 1)
    height = 2 * torch.exp(-0.4 * time) * torch.cos(3 * time) + noise * torch.randn(500, 1)
    return (time[100:], height[100:]), (time[:100], height[:100])
