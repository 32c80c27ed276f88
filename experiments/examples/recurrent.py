"""An LSTM that reads on through a text, with its hidden state carried from batch to batch."""

from typing import Any

import characters
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import gpurun

Pair = tuple[Tensor, Tensor]


class Lstm(nn.Module):
    def __init__(self, data: gpurun.DataInfo, width: int = 128, dropout: float = 0.1) -> None:
        super().__init__()
        self.embedding = nn.Embedding(data.outputs, width // 4)
        self.lstm = nn.LSTM(width // 4, width, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, data.outputs))

    def forward(self, tokens: Tensor, hidden: Pair | None = None) -> tuple[Tensor, Pair]:
        features, hidden = self.lstm(self.embedding(tokens), hidden)
        return self.head(features), hidden


def loss(model: Lstm, batch: Pair, state: dict[str, Any]) -> dict[str, Tensor]:
    """gpurun detaches `state` after each batch, and empties it when an epoch begins."""
    tokens, following = batch
    logits, state["hidden"] = model(tokens, state.get("hidden"))
    logits, following = logits.flatten(0, 1), following.flatten()
    return {"loss": F.cross_entropy(logits, following), "output": logits, "target": following}


def in_lanes(tokens: Tensor, lanes: int, length: int) -> DataLoader[Pair]:
    """Row n of each batch goes on where row n of the batch before has stopped."""
    rows = tokens[: len(tokens) // lanes * lanes].view(lanes, -1)
    batches = zip(rows[:, :-1].split(length, 1), rows[:, 1:].split(length, 1), strict=True)
    return DataLoader(list(batches), batch_size=None)


def text(path: str | None = None, lanes: int = 32, length: int = 64) -> gpurun.Data:
    train, validation, alphabet = characters.load(path)
    return gpurun.Data(
        train=in_lanes(train, lanes, length),
        validation=in_lanes(validation, lanes, length),
        classes=alphabet,
    )
