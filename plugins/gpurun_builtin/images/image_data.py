"""Many images as a data set: held in memory when they fit, else decoded a batch at a time."""

import hashlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.types import Array
from gpurun_builtin.images import pictures
from gpurun_builtin.images.options import ImageOptions

_SAMPLE_ROWS = 256
_DESCRIBED_ROWS = 32
_ROWS_IN_FLIGHT = 256
_MAX_DEFAULT_WORKERS = 8
_MAX_KEPT_SIDE = 256
_DEFAULT_SIDE = 64
_Result = TypeVar("_Result")

Pixels = Array | Callable[[int], Array]
"""The pixels of all rows, or a function that decodes one row."""


class ImageFormat(NamedTuple):
    """An image's size, and its mode in Pillow's notation."""

    mode: str
    width: int
    height: int

    @property
    def is_grey(self) -> bool:
        # PA is a palette with transparency, which may hold colours.
        return Image.getmodebase(self.mode) == "L" and self.mode != "PA"


@dataclass(frozen=True)
class Streamed(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """A split whose images are decoded when a batch asks for them."""

    decode: Callable[[int], Array]
    rows: Array
    targets: torch.Tensor
    workers: int | None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        pixels = self.decode(int(self.rows[index]))
        return torch.from_numpy(pixels), self.targets[index]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return list(in_threads(self.__getitem__, indices, self.workers))


def in_threads(
    function: Callable[[int], _Result], rows: Sequence[int], workers: int | None
) -> Iterator[_Result]:
    """Maps a function over rows, with few results in flight. Pillow and hashlib release the GIL."""
    if not workers:
        workers = min(_MAX_DEFAULT_WORKERS, os.cpu_count() or 1)
    with ThreadPoolExecutor(workers) as pool:
        for start in range(0, len(rows), _ROWS_IN_FLIGHT):
            yield from pool.map(function, rows[start : start + _ROWS_IN_FLIGHT])


def identity(pixels: Array) -> bytes:
    """Returns a digest that only the copies of a decoded image share."""
    return hashlib.sha256(np.ascontiguousarray(pixels).data).digest()[:12]


def sample(count: int) -> range:
    """Returns rows that are spread over the whole set, and so over its classes."""
    return range(0, count, math.ceil(count / _SAMPLE_ROWS))


def choose_resize(
    formats: Sequence[ImageFormat],
    options: ImageOptions,
    context: gpurun.Context,
    notes: list[str],
) -> gpurun.Resize:
    """Decides how the images are resized.

    What the options leave open is as in an earlier run, or else follows the images.
    """
    if context.state and "shape" in context.state:
        defaults = _earlier_resize(context.state)
    else:
        defaults = _resize_for(formats, options, notes)
    given = options.model_dump(include=set(gpurun.Resize.model_fields), exclude_none=True)
    if isinstance(options.size, int):
        given["size"] = (options.size, options.size)
    return gpurun.Resize(**defaults | given)


def _earlier_resize(state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an earlier run's resize. A run of arrays, or of release 0.1.0, has only a shape."""
    if state.get("resize"):
        return dict(state["resize"])
    channels, *size = state["shape"]
    return {"channels": channels, "size": size}


def _resize_for(
    formats: Sequence[ImageFormat], options: ImageOptions, notes: list[str]
) -> dict[str, Any]:
    """Keeps the images' own size if they share a small one, and one channel if they are grey."""
    channels = 1 if all(image.is_grey for image in formats) else 3
    sizes = {(image.height, image.width) for image in formats}
    if len(sizes) == 1:
        [size] = sizes
        if max(size) <= _MAX_KEPT_SIDE:
            return {"channels": channels, "size": size}
    some_are_large = any(min(size) >= 2 * _DEFAULT_SIDE for size in sizes)
    if some_are_large and not options.size:
        notes.append(
            f"The images are shrunk to {_DEFAULT_SIDE} x {_DEFAULT_SIDE} by default. If your model "
            "has pretrained weights, give it what they expect: often dataset.size = 224, "
            'dataset.fit = "crop" and preprocess.normalize = {mean = [0.485, 0.456, 0.406], '
            "std = [0.229, 0.224, 0.225]}."
        )
    return {"channels": channels, "size": (_DEFAULT_SIDE, _DEFAULT_SIDE)}


def fit_in_memory(count: int, shape: Sequence[int], options: ImageOptions) -> bool:
    return count * math.prod(shape) <= options.max_memory_mb * 2**20


def split_rows(
    targets: Array,
    identities: Array,
    counts: Mapping[str, int],
    options: ImageOptions,
    context: gpurun.Context,
    notes: list[str],
    groups: Array | None = None,
) -> dict[str, Array]:
    """Returns each split's rows, and holds test rows out if there are none.

    The arrays have the rows of all splits, in the order of `counts`, "train" first. `identities`
    are those of `identity`.
    """
    rows_by_split = _consecutive_rows(counts)
    if "test" in rows_by_split:
        return rows_by_split
    train = slice(counts["train"])
    if groups is not None:
        groups = groups[train]
    rows = gpurun.hold_out(
        targets[train],
        options.test_fraction,
        context,
        notes,
        groups=groups,
        inputs=identities[train],
    )
    if "validation" in counts and "test" in rows:
        # In place of hold_out's own note.
        notes[-1] = (
            f"There are validation images but no test images, so {len(rows['test']):,} of the "
            f"{counts['train']:,} training images are set aside for testing, and not trained "
            "on. dataset.test_fraction = 0 keeps them."
        )
    return rows_by_split | rows


def to_data(
    pixels: Pixels,
    rows_by_split: Mapping[str, Array],
    *,
    targets: Array,
    identities: Array,
    groups: Array | None = None,
    classes: Sequence[str],
    resize: gpurun.Resize,
    digest: str,
    notes: Sequence[str],
    workers: int | None,
) -> gpurun.Data:
    """Divides the images into splits.

    `targets` are each row's class, or else for each of the `classes` whether it has that label.
    """
    is_multi_label = targets.ndim == 2
    counts = f"{len(targets):,} images in {len(classes):,} classes"
    if is_multi_label:
        counts = f"{len(targets):,} images with {len(classes):,} labels"
        targets = targets.astype(np.float32)
    notes = [_summary(counts, classes, resize), *notes]
    splits = {
        split: _make_split(pixels, targets, rows, workers) for split, rows in rows_by_split.items()
    }
    if callable(pixels):
        notes.append("The images are streamed: they exceed dataset.max_memory_mb.")
    data = gpurun.Data(
        train=splits["train"],
        validation=splits.get("validation"),
        test=splits.get("test"),
        groups=None if groups is None else groups[rows_by_split["train"]],
        identities={split: identities[rows].tolist() for split, rows in rows_by_split.items()},
        divisor=255,
        resize=resize,
        deterministic=True,
        state=_state(pixels, rows_by_split["train"], resize),
        notes=notes,
        fingerprint=_fingerprint(digest, targets, rows_by_split),
    )
    if not is_multi_label:
        return replace(data, task="classification", classes=classes)
    state = {**data.state, "labels": classes}
    return replace(data, task="multi-label", target_names=classes, state=state)


def _summary(counts: str, classes: Sequence[str], resize: gpurun.Resize) -> str:
    channels, height, width = pictures.shape_of(resize)
    colours = "grey" if channels == 1 else "colour"
    return (
        f"{counts}: {wording.some(classes, 20)}. They "
        f"are read as {height} x {width} {colours} (dataset.size, dataset.channels)."
    )


def _consecutive_rows(counts: Mapping[str, int]) -> dict[str, Array]:
    rows_by_split = {}
    start = 0
    for split, count in counts.items():
        rows_by_split[split] = np.arange(start, start + count)
        start += count
    return rows_by_split


def _make_split(
    pixels: Pixels, targets: Array, rows: Array, workers: int | None
) -> tuple[torch.Tensor, torch.Tensor] | Streamed:
    labels = torch.from_numpy(targets[rows])
    if callable(pixels):
        return Streamed(pixels, rows, labels, workers)
    start = rows[0]
    stop = rows[-1] + 1
    if stop - start == len(rows):  # A slice needs no copy.
        return torch.from_numpy(pixels[start:stop]), labels
    return torch.from_numpy(pixels[rows]), labels


def _state(pixels: Pixels, training_rows: Array, resize: gpurun.Resize) -> dict[str, Any]:
    """Returns what `predict` needs, from a sample of the training images."""
    step = math.ceil(len(training_rows) / _DESCRIBED_ROWS)
    rows = training_rows[::step].tolist()
    decode = pixels if callable(pixels) else pixels.__getitem__
    state = pictures.describe(np.stack([decode(row) for row in rows]))
    state["resize"] = resize.model_dump(mode="json")
    return state


def _fingerprint(digest: str, targets: Array, rows_by_split: Mapping[str, Array]) -> str:
    fingerprint = hashlib.sha256(digest.encode())
    for array in (targets, *rows_by_split.values()):
        fingerprint.update(array.astype("<i8").tobytes() + b"|")
    return fingerprint.hexdigest()
