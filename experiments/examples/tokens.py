"""Sentences of differing length, padded a batch at a time into a dict."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

import gpurun

FILLERS = ["the", "film", "plot", "cast", "was", "rather", "and", "so"]
VERDICTS = [["dull", "awful", "slow"], ["great", "moving", "witty"]]
WORDS = ["<pad>", *FILLERS, *VERDICTS[0], *VERDICTS[1]]
Row = tuple[Tensor, int]


class Classifier(nn.Module):
    def __init__(self, data: gpurun.DataInfo, width: int = 16) -> None:
        super().__init__()
        self.embedding = nn.Embedding(data.extra["vocabulary"], width)
        self.head = nn.Linear(width, data.outputs)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """The arguments are the batch's keys, but for its target."""
        total = (self.embedding(tokens) * mask[..., None]).sum(1)
        logits: Tensor = self.head(total / mask.sum(1, keepdim=True))
        return logits


class Reviews(Dataset[Row]):
    def __init__(self, count: int, draw: random.Random) -> None:
        self.rows = []
        for _ in range(count):
            label, words = draw.randrange(2), draw.choices(FILLERS, k=draw.randint(1, 10))
            words.insert(draw.randrange(len(words)), draw.choice(VERDICTS[label]))
            self.rows.append((torch.tensor([WORDS.index(word) for word in words]), label))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        return self.rows[index]


def pad(sentences: list[Tensor]) -> dict[str, Tensor]:
    tokens = nn.utils.rnn.pad_sequence(sentences, batch_first=True)
    return {"tokens": tokens, "mask": tokens != 0}


def collate(rows: list[Row]) -> dict[str, Tensor]:
    return pad([row[0] for row in rows]) | {"label": torch.tensor([row[1] for row in rows])}


def reviews(context: gpurun.Context) -> gpurun.Data:
    draw = random.Random(context.seed)
    return gpurun.Data(
        train=Reviews(800, draw),
        test=Reviews(200, draw),
        classes=["negative", "positive"],
        collate=collate,
        extra={"vocabulary": len(WORDS)},
        state={"words": WORDS},
    )


def read(state: Mapping[str, Any], inputs: Sequence[str]) -> dict[str, Tensor]:
    """For `gpurun predict last "the plot was dull"`. Unknown words are skipped."""
    words = state["words"]
    rows = [[words.index(word) for word in text.split() if word in words] for text in inputs]
    if not all(rows):
        raise gpurun.InputError(f"each sentence needs one of: {' '.join(words[1:])}")
    return pad([torch.tensor(row) for row in rows])
