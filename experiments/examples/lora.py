"""LoRA: a causal language model that counts upward learns to count down, through small adapters."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WORDS = 12
LENGTH = 8


class LanguageModel(nn.Module):
    """Takes `labels` and shifts them itself, as Hugging Face's causal models do."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS, width)
        self.places = nn.Embedding(LENGTH, width)
        self.attention: nn.Module = nn.Linear(width, 3 * width)
        self.up: nn.Module = nn.Linear(width, 2 * width)
        self.down: nn.Module = nn.Linear(2 * width, width)
        self.head = nn.Linear(width, WORDS)

    def forward(self, input_ids: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
        x = self.words(input_ids) + self.places.weight[: input_ids.shape[1]]
        query, key, value = self.attention(x).chunk(3, -1)
        x = x + F.scaled_dot_product_attention(query, key, value, is_causal=True)
        logits = self.head(x + self.down(self.up(x).relu()))
        if labels is None:
            return {"logits": logits}
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return {"loss": loss, "logits": logits}


class Lora(nn.Module):
    """Adds a product of low rank to a frozen layer. It begins at zero."""

    def __init__(self, frozen: Any, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.a = nn.Linear(frozen.in_features, rank, bias=False)
        self.b = nn.Linear(rank, frozen.out_features, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.frozen(x) + self.b(self.a(x))
        return y


def counting(rows: int, step: int) -> Tensor:
    return (torch.randint(WORDS, (rows, 1)) + step * torch.arange(LENGTH)) % WORDS


@torch.enable_grad()
def pretrained() -> LanguageModel:
    """Stands in for `from_pretrained`, so that nothing is downloaded."""
    model = LanguageModel()
    for _ in range(60):
        tokens = counting(32, step=1)
        weights = list(model.parameters())
        gradients = torch.autograd.grad(model(tokens, tokens)["loss"], weights)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.detach().sub_(0.2 * gradient)
    return model


def adapted(rank: int = 4) -> LanguageModel:
    """Does what peft's `get_peft_model` does."""
    model = pretrained().requires_grad_(False)
    model.attention = Lora(model.attention, rank)
    model.up = Lora(model.up, rank)
    model.down = Lora(model.down, rank)
    return model


def rows(count: int) -> list[dict[str, Any]]:
    """The model takes neither `id` nor `text`, so it does not get them."""
    return [
        {"id": number, "text": str(tokens.tolist()), "input_ids": tokens, "labels": tokens}
        for number, tokens in enumerate(counting(count, step=-1))
    ]


def countdowns() -> tuple[Any, Any]:
    return rows(256), rows(64)
