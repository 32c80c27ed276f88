"""A GAN: two networks in one module, each with its own optimizer, and a step that plays both."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import gpurun


class Gan(nn.Module):
    def __init__(self, latent: int = 16, width: int = 16) -> None:
        super().__init__()
        self.latent = latent
        self.generator = nn.Sequential(
            nn.Unflatten(1, (latent, 1, 1)),
            nn.ConvTranspose2d(latent, 2 * width, 4, bias=False),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
            nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.ConvTranspose2d(width, 1, 4, stride=2, padding=1),
            nn.Sigmoid(),
        )
        self.critic = nn.Sequential(
            nn.Conv2d(1, width, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(width, 2 * width, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(2 * width, 1, 4),
        )

    def forward(self, noise: Tensor) -> Tensor:
        images: Tensor = self.generator(noise)
        return images


def step(model: Gan, batch: tuple[Tensor], update: Callable[..., None]) -> dict[str, Tensor]:
    (real,) = batch
    fake = model(real.new_empty(len(real), model.latent).normal_())
    critic_loss = (F.softplus(-model.critic(real)) + F.softplus(model.critic(fake.detach()))).mean()
    update(critic_loss, "critic")
    generator_loss = F.softplus(-model.critic(fake)).mean()
    update(generator_loss, "generator")
    return {"loss": generator_loss, "critic": critic_loss}


class Pictures(gpurun.Callback):
    """Logs what the same noise turns into, as the generator learns."""

    reads_only = True

    def on_evaluation(self, run: gpurun.Run) -> None:
        noise = torch.randn(16, run.model.latent, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            run.log_images("samples", run.model(noise.to(next(run.model.parameters()))))


def discs(rows: int = 2048) -> DataLoader[tuple[Tensor, ...]]:
    """16 x 16 images of one soft disc each."""
    x, y = 4 + 7 * torch.rand(2, rows, 1, 1, 1)
    grid = torch.arange(16.0)
    distance = torch.hypot(grid - x, grid[:, None] - y)
    images = torch.sigmoid(2 * (3 - distance))
    return DataLoader(TensorDataset(images), batch_size=32, shuffle=True, drop_last=True)
