"""A checkpoint's tokenizer, of which the run keeps a copy."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoTokenizer

import gpurun
from gpurun_transformers import TextOptions, hub

# Not a key: the user has usually written model.checkpoint alone.
_KEY = "the tokenizer's checkpoint"
_DEFAULT_MAX_TOKENS = 256


@dataclass(frozen=True)
class Padding:
    """Collates rows by padding them to the batch's longest text."""

    id: int
    side: str

    def __call__(self, rows: list[Tensor]) -> Tensor:
        return pad_sequence(rows, batch_first=True, padding_value=self.id, padding_side=self.side)

    def with_targets(self, rows: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        inputs = self([ids for ids, _ in rows])
        targets = torch.stack([target for _, target in rows])
        return inputs, targets


@dataclass(frozen=True)
class Tokenizer:
    """One of transformers' tokenizers, with where it came from and the run's limit on length."""

    inner: Any
    checkpoint: str
    max_tokens: int

    @property
    def state(self) -> dict[str, Any]:
        """What `from_run` needs beside the tokenizer's files."""
        return {
            "checkpoint": self.checkpoint,
            "max_tokens": self.max_tokens,
            "padding_side": self.inner.padding_side,
        }

    @property
    def extra(self) -> dict[str, Any]:
        """What a model needs to know of it."""
        return {
            "tokens": len(self.inner),
            "padding_id": self.padding.id,
            "tokenizer": self.checkpoint,
            "vocabulary": vocabulary_digest(self.inner),
        }

    @property
    def padding(self) -> Padding:
        return Padding(self.inner.pad_token_id, self.inner.padding_side)

    def encode(self, texts: Sequence[str], description: str, notes: list[str]) -> list[list[int]]:
        """Returns each text's token ids, and notes how many of the texts were cut."""
        rows = self._ids(texts, self.max_tokens)
        cut = self._count_cut(texts, rows)
        if cut:
            notes.append(
                f"{cut:,} of the {len(texts):,} {description} are cut to {self.max_tokens:,} "
                "tokens (dataset.max_tokens)."
            )
        return rows

    def _count_cut(self, texts: Sequence[str], rows: list[list[int]]) -> int:
        """Counts the texts that would be longer if one more token were allowed."""
        at_limit = [
            text for text, row in zip(texts, rows, strict=True) if len(row) == self.max_tokens
        ]
        if not at_limit:
            return 0
        longer_rows = self._ids(at_limit, self.max_tokens + 1)
        return sum(len(row) > self.max_tokens for row in longer_rows)

    def _ids(self, texts: Sequence[str], max_length: int) -> list[list[int]]:
        # A text that holds </s> means those characters.
        encoded = self.inner(
            list(texts), truncation=True, max_length=max_length, split_special_tokens=True
        )
        # GPT-2 gives an empty text no token at all.
        return [row or [self.inner.pad_token_id] for row in encoded["input_ids"]]


def vocabulary_digest(inner: Any) -> str:
    vocabulary = json.dumps(inner.get_vocab(), sort_keys=True)
    return hashlib.sha256(vocabulary.encode()).hexdigest()


def from_run(state: Mapping[str, Any], context: gpurun.Context) -> Tokenizer:
    """Loads the copy that a run keeps."""
    if not (context.files and any(context.files.iterdir())):
        raise gpurun.InputError("the run has lost its tokenizer, the folder files/dataset.")
    inner = hub.load(AutoTokenizer, context.files, key="the run's tokenizer", offline=True)
    inner.padding_side = state["padding_side"]
    return Tokenizer(inner, state["checkpoint"], state["max_tokens"])


def for_training(options: TextOptions, context: gpurun.Context) -> Tokenizer:
    """Returns an earlier run's tokenizer, unless the options name another checkpoint."""
    state = context.state
    checkpoint = options.checkpoint
    if state and (checkpoint is None or str(checkpoint) == state["checkpoint"]):
        tokenizer = from_run(state, context)
    elif checkpoint:
        tokenizer = _from_checkpoint(checkpoint, context)
    else:
        raise gpurun.InputError(
            "is required, unless the model is a `transformer`.", key="dataset.checkpoint"
        )
    max_tokens = options.max_tokens or tokenizer.max_tokens
    limit = tokenizer.inner.model_max_length
    if max_tokens > limit:
        raise gpurun.InputError(
            f"{tokenizer.checkpoint} takes at most {limit:,}.", key="dataset.max_tokens"
        )
    return Tokenizer(tokenizer.inner, tokenizer.checkpoint, max_tokens)


def _from_checkpoint(checkpoint: str | Path, context: gpurun.Context) -> Tokenizer:
    """Loads a checkpoint's tokenizer, prepares it for padding, and saves a copy in the run."""
    inner = hub.load(AutoTokenizer, checkpoint, key=_KEY, offline=context.offline)
    # On the left, it would shift a text's positions by the length of its neighbours.
    inner.padding_side = "right"
    with suppress(gpurun.Error):
        config = hub.load(AutoConfig, checkpoint, key=_KEY, offline=context.offline)
        if getattr(config, "summary_type", None) == "last":
            inner.padding_side = "left"
        # Some tokenizers state no limit. RoBERTa's family keeps two positions for itself.
        positions = getattr(config, "max_position_embeddings", 0)
        if 2 < positions < inner.model_max_length:
            inner.model_max_length = positions - 2
    if inner.pad_token is None:
        inner.pad_token = inner.eos_token or inner.unk_token
    if context.files:
        for earlier_file in context.files.iterdir():
            earlier_file.unlink()
        inner.save_pretrained(context.files)
    return Tokenizer(inner, str(checkpoint), min(_DEFAULT_MAX_TOKENS, inner.model_max_length))
