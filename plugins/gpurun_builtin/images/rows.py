"""Many images as a data set: held in memory when they fit, else decoded a batch at a time."""

import hashlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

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
_MAX_OWN_SIDE = 256
_DEFAULT_SIDE = 64
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Streamed(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    decode: Callable[[int], Array]
    rows: Array
    targets: torch.Tensor
    workers: int | None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.from_numpy(self.decode(int(self.rows[index]))), self.targets[index]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return list(in_threads(self.__getitem__, indices, self.workers))


def in_threads(
    function: Callable[[int], _Result], rows: Sequence[int], workers: int | None
) -> Iterator[_Result]:
    """`map`, with few results in flight. Pillow and hashlib release the GIL."""
    with ThreadPoolExecutor(workers or min(8, os.cpu_count() or 1)) as pool:
        for start in range(0, len(rows), _SAMPLE_ROWS):
            yield from pool.map(function, rows[start : start + _SAMPLE_ROWS])


def sample(count: int) -> range:
    """Rows spread over the whole set, and so over its classes."""
    return range(0, count, math.ceil(count / _SAMPLE_ROWS))


def choose_resize(
    modes_and_sizes: Sequence[tuple[str, tuple[int, int]]],
    options: ImageOptions,
    context: gpurun.Context,
    notes: list[str],
) -> gpurun.Resize:
    """What the options leave open is as in an earlier run, or else follows the images."""
    grey = all(Image.getmodebase(mode) == "L" and mode != "PA" for mode, _ in modes_and_sizes)
    sizes = {(height, width) for _, (width, height) in modes_and_sizes}
    keeps_size = len(sizes) == 1 and max(min(sizes)) <= _MAX_OWN_SIDE
    chosen: dict[str, Any] = {"channels": 1 if grey else 3}
    chosen["size"] = min(sizes) if keeps_size else (_DEFAULT_SIDE,) * 2
    if (state := context.state) and "shape" in state:
        chosen = state.get("resize") or {"channels": state["shape"][0], "size": state["shape"][1:]}
    elif not (keeps_size or options.size) and max(map(min, sizes)) >= 2 * _DEFAULT_SIDE:
        notes.append(
            f"The images are shrunk to {_DEFAULT_SIDE} x {_DEFAULT_SIDE} by default. If your model "
            "has pretrained weights, give it what they expect: often dataset.size = 224, "
            'dataset.fit = "crop" and preprocess.normalize = {mean = [0.485, 0.456, 0.406], '
            "std = [0.229, 0.224, 0.225]}."
        )
    given = options.model_dump(include=set(gpurun.Resize.model_fields), exclude_none=True)
    if isinstance(options.size, int):
        given["size"] = options.size, options.size
    return gpurun.Resize(**chosen | given)


def fits(count: int, shape: Sequence[int], options: ImageOptions) -> bool:
    return count * math.prod(shape) <= options.max_memory_mb * 2**20


def to_data(
    pixels: Array | Callable[[int], Array],
    *,
    targets: Array,
    counts: Mapping[str, int],
    classes: Sequence[str],
    resize: gpurun.Resize,
    digest: str,
    notes: Sequence[str],
    options: ImageOptions,
    context: gpurun.Context,
) -> gpurun.Data:
    """`pixels` holds or decodes the rows of all splits, in the order of `counts`, "train" first."""
    notes = list(notes)
    ends = np.cumsum(list(counts.values()))
    rows = {
        split: np.arange(end - counts[split], end) for split, end in zip(counts, ends, strict=True)
    }
    if "test" not in rows:
        rows |= gpurun.hold_out(targets[: counts["train"]], options.test_fraction, context, notes)
        if {"validation", "test"} <= rows.keys():
            notes[-1] = (
                f"There are validation images but no test images, so {len(rows['test']):,} of the "
                f"{counts['train']:,} training images are set aside for testing, and not trained "
                "on. dataset.test_fraction = 0 keeps them."
            )

    splits: dict[str, tuple[torch.Tensor, torch.Tensor] | Streamed] = {}
    for split, chosen in rows.items():
        labels = torch.from_numpy(targets[chosen])
        if callable(pixels):
            splits[split] = Streamed(pixels, chosen, labels, options.workers)
        elif chosen[-1] - chosen[0] + 1 == len(chosen):  # A slice needs no copy.
            splits[split] = torch.from_numpy(pixels[chosen[0] : chosen[-1] + 1]), labels
        else:
            splits[split] = torch.from_numpy(pixels[chosen]), labels

    decode = pixels if callable(pixels) else pixels.__getitem__
    some_rows = rows["train"][:: math.ceil(len(rows["train"]) / 32)].tolist()
    state = pictures.describe(np.stack([decode(row) for row in some_rows]))
    state["resize"] = resize.model_dump(mode="json")
    channels, height, width = pictures.shape_of(resize)
    notes.insert(
        0,
        f"{len(targets):,} images in {len(classes):,} classes: {wording.some(classes, 20)}. They "
        f"are read as {height} x {width} {'grey' if channels == 1 else 'colour'} (dataset.size, "
        "dataset.channels).",
    )
    if callable(pixels):
        notes.append("The images are streamed: they exceed dataset.max_memory_mb.")
    fingerprint = hashlib.sha256(digest.encode())
    for array in (targets, *rows.values()):
        fingerprint.update(array.astype("<i8").tobytes() + b"|")
    return gpurun.Data(
        train=splits["train"],
        validation=splits.get("validation"),
        test=splits.get("test"),
        classes=classes,
        task="classification",
        divisor=255,
        resize=resize,
        deterministic=True,
        state=state,
        notes=notes,
        fingerprint=fingerprint.hexdigest(),
    )
