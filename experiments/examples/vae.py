"""A variational autoencoder. Its rows have no target, and its loss has two parts."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import gpurun


class Vae(nn.Module):
    def __init__(self, data: gpurun.DataInfo, latent: int = 4) -> None:
        super().__init__()
        (pixels,) = data.input_shape
        self.encoder = nn.Sequential(nn.Linear(pixels, 64), nn.ReLU(), nn.Linear(64, 2 * latent))
        self.decoder = nn.Sequential(nn.Linear(latent, 64), nn.ReLU(), nn.Linear(64, pixels))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, log_variance = self.encoder(images).chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(code), mean, log_variance


def loss(model: Vae, batch: tuple[Tensor], beta: float = 1.0) -> dict[str, Tensor]:
    (images,) = batch
    logits, mean, log_variance = model(images)
    errors = F.binary_cross_entropy_with_logits(logits, images, reduction="none")
    reconstruction = errors.sum(1).mean()
    kl = (mean**2 + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
    return {"loss": reconstruction + beta * kl, "reconstruction": reconstruction, "kl": kl}


def crosses() -> gpurun.Data:
    """Flat 8 x 8 images with one row and one column lit. A little noise makes each one differ."""
    row, column = F.one_hot(torch.randint(8, (2, 2400)), 8)
    images = (row[:, :, None] | column[:, None, :]).flatten(1).float()
    images *= 1 - 0.02 * torch.rand_like(images)
    return gpurun.Data(
        train=torch.utils.data.TensorDataset(images[400:]),
        test=torch.utils.data.TensorDataset(images[:400]),
    )
