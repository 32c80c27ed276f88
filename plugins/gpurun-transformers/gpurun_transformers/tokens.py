"""A checkpoint's tokenizer, which the run keeps."""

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
_USUAL_MAX_TOKENS = 256


@dataclass(frozen=True)
class Padding:
    """To the batch's longest text."""

    id: int
    side: str

    def __call__(self, rows: list[Tensor]) -> Tensor:
        return pad_sequence(rows, batch_first=True, padding_value=self.id, padding_side=self.side)

    def with_targets(self, rows: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        return self([ids for ids, _ in rows]), torch.stack([target for _, target in rows])


@dataclass(frozen=True)
class Tokenizer:
    inner: Any
    checkpoint: str
    max_tokens: int

    @property
    def state(self) -> dict[str, Any]:
        side = self.inner.padding_side
        return {"checkpoint": self.checkpoint, "max_tokens": self.max_tokens, "padding_side": side}

    @property
    def extra(self) -> dict[str, Any]:
        """What a model needs to know of it."""
        return {
            "tokens": len(self.inner),
            "padding_id": self.padding.id,
            "tokenizer": self.checkpoint,
            "vocabulary": digest(self.inner),
        }

    @property
    def padding(self) -> Padding:
        return Padding(self.inner.pad_token_id, self.inner.padding_side)

    def encode(self, texts: Sequence[str], what: str, notes: list[str]) -> list[list[int]]:
        def ids(some: Sequence[str], most: int) -> list[list[int]]:
            # A text that holds </s> means those characters.
            given = self.inner(
                list(some), truncation=True, max_length=most, split_special_tokens=True
            )
            # GPT-2 gives an empty text no token at all.
            return [row or [self.inner.pad_token_id] for row in given["input_ids"]]

        rows = ids(texts, self.max_tokens)
        full = [text for text, row in zip(texts, rows, strict=True) if len(row) == self.max_tokens]
        if full and (cut := sum(len(r) > self.max_tokens for r in ids(full, self.max_tokens + 1))):
            notes.append(
                f"{cut:,} of the {len(texts):,} {what} are cut to {self.max_tokens:,} tokens "
                "(dataset.max_tokens)."
            )
        return rows


def digest(inner: Any) -> str:
    return hashlib.sha256(json.dumps(inner.get_vocab(), sort_keys=True).encode()).hexdigest()


def kept(state: Mapping[str, Any], context: gpurun.Context) -> Tokenizer:
    if not (context.files and any(context.files.iterdir())):
        raise gpurun.InputError("the run has lost its tokenizer, the folder files/dataset.")
    inner = hub.load(AutoTokenizer, context.files, "the run's tokenizer", offline=True)
    inner.padding_side = state["padding_side"]
    return Tokenizer(inner, state["checkpoint"], state["max_tokens"])


def for_training(options: TextOptions, context: gpurun.Context) -> Tokenizer:
    state, checkpoint = context.state, options.checkpoint
    if state and (checkpoint is None or str(checkpoint) == state["checkpoint"]):
        earlier = kept(state, context)
        inner, checkpoint, usual = earlier.inner, earlier.checkpoint, earlier.max_tokens
    elif checkpoint:
        inner = _fetched(checkpoint, context)
        usual = min(_USUAL_MAX_TOKENS, inner.model_max_length)
    else:
        raise gpurun.InputError(
            "dataset.checkpoint: is required, unless the model is a `transformer`."
        )
    if (most := options.max_tokens or usual) > inner.model_max_length:
        raise gpurun.InputError(
            f"dataset.max_tokens: {checkpoint} takes at most {inner.model_max_length:,}."
        )
    return Tokenizer(inner, str(checkpoint), most)


def _fetched(checkpoint: str | Path, context: gpurun.Context) -> Any:
    inner = hub.load(AutoTokenizer, checkpoint, _KEY, context.offline)
    # On the left, it would shift a text's positions by the length of its neighbours.
    inner.padding_side = "right"
    with suppress(gpurun.Error):
        config = hub.load(AutoConfig, checkpoint, _KEY, context.offline)
        if getattr(config, "summary_type", None) == "last":
            inner.padding_side = "left"
        # Some tokenizers state no limit. RoBERTa's family keeps two positions for itself.
        if 2 < (places := getattr(config, "max_position_embeddings", 0)) < inner.model_max_length:
            inner.model_max_length = places - 2
    if inner.pad_token is None:
        inner.pad_token = inner.eos_token or inner.unk_token
    if context.files:
        for earlier in context.files.iterdir():
            earlier.unlink()
        inner.save_pretrained(context.files)
    return inner
