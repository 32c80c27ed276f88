"""The model `transformer` and the data set `text`. Listing them imports only their options."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, WithJsonSchema

import gpurun


def _folder_or_id(text: str | Path) -> str | Path:
    """Returns a folder as a Path, which gpurun makes absolute, and an id on the hub as it is."""
    starts_like_a_folder = str(text).startswith((".", "~")) or Path(text).is_absolute()
    if starts_like_a_folder or str(text).count("/") > 1:  # An id has at most one slash.
        return Path(text)
    return text


Name = Annotated[str, Field(min_length=1)]
Checkpoint = Annotated[
    str | Path, AfterValidator(_folder_or_id), WithJsonSchema({"type": "string"})
]


class TransformerOptions(gpurun.Options):
    checkpoint: Checkpoint
    """A model's id on the Hugging Face hub, or its folder, such as "./my-bert"."""
    freeze: bool = False
    """Train only the head, without dropout."""


class TextOptions(gpurun.Options):
    path: Path
    """A table with a text and its class in each row."""
    text: Name = "text"
    """The column of texts."""
    target: Name = "label"
    """The column of classes."""
    test_path: Path | None = None
    """A second table with the test rows."""
    test_fraction: float = Field(0.2, ge=0, lt=1)
    """The share of rows set aside for testing, when there is no test_path."""
    group: Name | bool = True
    """The column whose rows stay together in a split. true: an id whose values repeat."""
    max_tokens: int | None = Field(None, ge=4, le=1_000_000)
    """Longer texts lose their end. Default: 256, or the checkpoint's limit if that is lower."""
    checkpoint: Checkpoint | None = None
    """Whose tokenizer to use. Default: the model's."""
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    """The character between cells. Default: detected."""
    encoding: Name | None = None
    """Such as "shift_jis". Default: detected."""
    reading: Literal[1] | None = None
    """1 reads the tables as release 0.2.0 did."""


def defaults(options: TransformerOptions) -> dict[str, Any]:
    """Returns the usual settings for fine-tuning, and gives the data set the model's tokenizer."""
    dataset = {"checkpoint": options.checkpoint}
    if options.freeze:
        return {"dataset": dataset, "optimizer": {"lr": 3e-3}}
    return {
        "dataset": dataset,
        "train": {"epochs": 3, "clip_norm": 1.0},
        "optimizer": {"lr": 5e-5},
    }


@gpurun.hookimpl
def gpurun_models() -> list[gpurun.Component]:
    return [
        gpurun.Component(
            name="transformer",
            summary="A Hugging Face checkpoint, as a classifier of texts",
            options=TransformerOptions,
            defaults=defaults,
            build="gpurun_transformers.model:build",
        )
    ]


@gpurun.hookimpl
def gpurun_datasets() -> list[gpurun.Component]:
    return [
        gpurun.Component(
            name="text",
            summary="A table's column of texts, as a Hugging Face tokenizer's ids",
            options=TextOptions,
            build="gpurun_transformers.text:build",
            read="gpurun_transformers.text:read",
        )
    ]


@gpurun.hookimpl
def gpurun_experiments() -> list[Path]:
    return list(Path(__file__).parent.glob("*.toml"))
