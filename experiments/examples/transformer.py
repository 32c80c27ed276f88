"""A small transformer that predicts the next character, on an endless stream of excerpts."""

from collections.abc import Iterator
from typing import Any

import characters
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import IterableDataset

import gpurun


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        by_head = self.attention_in(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*by_head, is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, data: gpurun.DataInfo, width: int = 128, layers: int = 3) -> None:
        super().__init__()
        self.alphabet, (self.length,) = data.classes, data.input_shape
        self.characters = nn.Embedding(data.outputs, width)
        self.positions = nn.Embedding(self.length, width)
        for embedding in (self.characters, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)
        self.blocks = nn.Sequential(*(Block(width, heads=4) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, data.outputs))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.characters(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.head(self.blocks(x))


def adamw(parameters: list[Tensor], weight_decay: float, **options: Any) -> torch.optim.AdamW:
    """Only the matrices decay, not the biases and norms."""
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, fused=True, **options)


class Excerpts(IterableDataset[tuple[Tensor, Tensor]]):
    """It draws from torch's global generator, so gpurun seeds it and can resume it."""

    def __init__(self, tokens: Tensor, length: int) -> None:
        self.tokens, self.length = tokens, length

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            start = int(torch.randint(len(self.tokens) - self.length, ()))
            excerpt = self.tokens[start : start + self.length + 1]
            yield excerpt[:-1], excerpt[1:]


def text(path: str | None = None, length: int = 64) -> gpurun.Data:
    train, validation, alphabet = characters.load(path)
    return gpurun.Data(
        train=Excerpts(train, length), validation=Excerpts(validation, length), classes=alphabet
    )


class Sample(gpurun.Callback):
    reads_only = True

    def __init__(self, characters: int = 200) -> None:
        self.characters = characters

    @torch.no_grad()
    def on_evaluation(self, run: gpurun.Run) -> None:
        model, tokens = run.model, torch.zeros(1, 1, dtype=torch.long, device=run.device)
        for _ in range(self.characters):
            chances = model(tokens[:, -model.length :])[:, -1].softmax(1)
            tokens = torch.cat([tokens, chances.multinomial(1)], dim=1)
        run.log_text("sample", "".join(model.alphabet[token] for token in tokens[0, 1:].tolist()))
