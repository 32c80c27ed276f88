"""torchvision's image classification sets, by name."""

import contextlib
import hashlib
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torchvision
from torch.utils.data import ConcatDataset

import gpurun
from gpurun_builtin.common import download
from gpurun_builtin.common.types import Array
from gpurun_builtin.images import pictures
from gpurun_builtin.images import rows as image_rows
from gpurun_builtin.images.options import TorchvisionOptions

_Splits = dict[str, dict[str, Any]]
_BY_FLAG: _Splits = {"train": {"train": True}, "test": {"train": False}}


def _named(**names: str) -> _Splits:
    return {split: {"split": name} for split, name in names.items()}


# Each set's arguments for each of its splits. torchvision has no way to ask for them.
_SETS: dict[str, _Splits] = {
    **dict.fromkeys(
        ("CIFAR10", "CIFAR100", "EMNIST", "FashionMNIST", "KMNIST", "MNIST", "QMNIST", "USPS"),
        _BY_FLAG,
    ),
    **dict.fromkeys(
        ("Food101", "GTSRB", "STL10", "StanfordCars", "SVHN"), _named(train="train", test="test")
    ),
    **dict.fromkeys(
        ("DTD", "FGVCAircraft", "Flowers102", "PCAM", "RenderedSST2"),
        _named(train="train", validation="val", test="test"),
    ),
    **{n: {"train": {}} for n in ("Caltech101", "Caltech256", "EuroSAT", "SEMEION", "SUN397")},
    "Country211": _named(train="train", validation="valid", test="test"),
    "Imagenette": _named(train="train", test="val"),
    "OxfordIIITPet": _named(train="trainval", test="test"),
    "Places365": _named(train="train-standard", test="val"),
}


@dataclass(frozen=True)
class _Decoder:
    rows: ConcatDataset[Any]
    resize: gpurun.Resize

    def __call__(self, row: int) -> Array:
        return self.with_label(row)[0]

    def with_label(self, row: int) -> tuple[Array, int]:
        image, label = _item(self.rows, row)
        return pictures.convert(image, self.resize), label


def build(options: TorchvisionOptions, context: gpurun.Context) -> gpurun.Data:
    name = _set_name(options.source)
    parts = {split: _open(name, own, options, context) for split, own in _SETS[name].items()}
    if not all(map(len, parts.values())):
        raise gpurun.InputError(f"{name} in {options.root or context.data_dir} has no images.")
    rows: ConcatDataset[Any] = ConcatDataset(parts.values())
    some = (_item(rows, row)[0] for row in image_rows.sample(len(parts["train"])))
    looks, notes = [(image.mode, image.size) for image in some], list[str]()
    resize = stored = image_rows.choose_resize(looks, options, context, notes)
    (width, height), *others = {size for _, size in looks}
    if resize.fit == "crop" and not others and max(height, width) < min(resize.size):
        # Enlarged a batch at a time, CIFAR-10 takes 0.2 GB in place of 9.
        stored = gpurun.Resize(size=(height, width), channels=resize.channels)
    decoder, shape = _Decoder(rows, stored), pictures.shape_of(stored)

    # Labels and pixels hide under other attributes in each set, so ask for every row once.
    in_memory = image_rows.fits(len(rows), shape, options)
    pixels = np.empty((len(rows) if in_memory else 0, *shape), np.uint8)
    targets = np.empty(len(rows), np.int64)
    digest = hashlib.sha256(repr(pictures.identity(stored)).encode())
    decoded = (
        map(decoder.with_label, range(len(rows)))  # Threads only slow down what is in memory.
        if hasattr(parts["train"], "data")
        else image_rows.in_threads(decoder.with_label, range(len(rows)), options.workers)
    )
    for row, (image, label) in enumerate(decoded):
        targets[row] = label
        digest.update(image.tobytes())
        if in_memory:
            pixels[row] = image

    classes = getattr(parts["train"], "classes", None) or getattr(parts["train"], "categories", ())
    if len(classes) <= targets.max():
        classes = range(targets.max() + 1)
    return image_rows.to_data(
        pixels if in_memory else decoder,
        targets=targets,
        counts={split: len(part) for split, part in parts.items()},
        # Imagenette gives each class a tuple of synonyms.
        classes=[str(label[0] if isinstance(label, tuple) else label) for label in classes],
        resize=resize,
        digest=digest.hexdigest(),
        notes=notes,
        options=options,
        context=context,
    )


def _set_name(typed: str) -> str:
    for name in _SETS:
        if name.lower() == "".join(filter(str.isalnum, typed.lower())):
            return name
    raise gpurun.InputError(
        f"dataset.source: {typed!r} is not one of torchvision's classification sets. "
        f"{gpurun.suggest(typed, _SETS)}"
    )


def _item(rows: ConcatDataset[Any], row: int) -> tuple[Any, int]:
    try:
        image, label = rows[row]
        return image, int(label)
    except (OSError, TypeError, ValueError) as error:
        raise gpurun.InputError(
            f"Row {row} of the torchvision set is not an image with one label: {error}"
        ) from error


def _open(
    name: str, split: dict[str, Any], options: TorchvisionOptions, context: gpurun.Context
) -> Any:
    root = options.root or context.data_dir
    if taken := {"root", "download", *split} & set(options.arguments):
        raise gpurun.InputError(f"dataset.arguments can't set {', '.join(sorted(taken))}.")

    def create(download: bool) -> Any:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output is for results.
            kind = getattr(torchvision.datasets, name)
            return kind(str(root), download=download, **split, **options.arguments)

    try:
        return create(download=False)
    except (TypeError, ValueError) as error:
        raise gpurun.InputError(f"{name} refused dataset.arguments: {error}") from error
    except Exception as error:  # Each set has its own way to say that files are missing.
        if context.offline:
            raise gpurun.InputError(
                f"{name} is missing or damaged in {root} ({error}), and GPURUN_OFFLINE is set. "
                "Set dataset.root to the folder that torchvision downloaded it to."
            ) from error

    with download.downloading_to(root):
        try:
            return create(download=True)
        except Exception as error:
            raise gpurun.RunError(
                f"{name} can't be downloaded to {root}: {error}\n"
                "Set dataset.root to a folder that torchvision has downloaded it to."
            ) from error
