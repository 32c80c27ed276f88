"""A text as numbers, one for each character, for the two language models."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor


def load(path: str | None) -> tuple[Tensor, Tensor, list[str]]:
    """The first nine tenths, the rest, and the alphabet. Without a path: Python's own help."""
    text = Path(path).read_text(encoding="utf-8") if path else "\n".join(topics.values())
    alphabet = sorted(set(text))
    numbers = {character: number for number, character in enumerate(alphabet)}
    tokens = torch.tensor([numbers[character] for character in text])
    cut = len(tokens) * 9 // 10
    return tokens[:cut], tokens[cut:], alphabet
