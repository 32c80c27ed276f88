"""torchvision's image classification sets, by name."""

import contextlib
import hashlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torchvision
from torch.utils.data import ConcatDataset

import gpurun
from gpurun_builtin.common.download import downloading_to
from gpurun_builtin.common.types import Array
from gpurun_builtin.images import image_data, pictures
from gpurun_builtin.images.options import TorchvisionOptions

_Splits = dict[str, dict[str, Any]]
"""The arguments that select each of a set's splits."""


def _by_split_name(**names: str) -> _Splits:
    return {split: {"split": name} for split, name in names.items()}


_BY_TRAIN_FLAG: _Splits = {"train": {"train": True}, "test": {"train": False}}
_UNSPLIT: _Splits = {"train": {}}
_TRAIN_TEST = _by_split_name(train="train", test="test")
_TRAIN_VAL_TEST = _by_split_name(train="train", validation="val", test="test")

# torchvision has no way to ask a set for its splits.
_SETS: dict[str, _Splits] = {
    "Caltech101": _UNSPLIT,
    "Caltech256": _UNSPLIT,
    "CIFAR10": _BY_TRAIN_FLAG,
    "CIFAR100": _BY_TRAIN_FLAG,
    "Country211": _by_split_name(train="train", validation="valid", test="test"),
    "DTD": _TRAIN_VAL_TEST,
    "EMNIST": _BY_TRAIN_FLAG,
    "EuroSAT": _UNSPLIT,
    "FashionMNIST": _BY_TRAIN_FLAG,
    "FGVCAircraft": _TRAIN_VAL_TEST,
    "Flowers102": _TRAIN_VAL_TEST,
    "Food101": _TRAIN_TEST,
    "GTSRB": _TRAIN_TEST,
    "Imagenette": _by_split_name(train="train", test="val"),
    "KMNIST": _BY_TRAIN_FLAG,
    "MNIST": _BY_TRAIN_FLAG,
    "OxfordIIITPet": _by_split_name(train="trainval", test="test"),
    "PCAM": _TRAIN_VAL_TEST,
    "Places365": _by_split_name(train="train-standard", test="val"),
    "QMNIST": _BY_TRAIN_FLAG,
    "RenderedSST2": _TRAIN_VAL_TEST,
    "SEMEION": _UNSPLIT,
    "StanfordCars": _TRAIN_TEST,
    "STL10": _TRAIN_TEST,
    "SUN397": _UNSPLIT,
    "SVHN": _TRAIN_TEST,
    "USPS": _BY_TRAIN_FLAG,
}


@dataclass(frozen=True)
class _Decoder:
    """Turns a row's number into its pixels. `dataset` has the rows of all splits."""

    dataset: ConcatDataset[Any]
    resize: gpurun.Resize

    def __call__(self, row: int) -> Array:
        pixels, _ = self._with_label(row)
        return pixels

    def every_row(self, workers: int | None) -> Iterator[tuple[Array, int]]:
        """Yields each row's pixels and label."""
        row_numbers = range(len(self.dataset))
        # Threads only slow down a set that is in memory.
        if hasattr(self.dataset.datasets[0], "data"):
            return map(self._with_label, row_numbers)
        return image_data.in_threads(self._with_label, row_numbers, workers)

    def _with_label(self, row: int) -> tuple[Array, int]:
        image, label = _item(self.dataset, row)
        return pictures.convert(image, self.resize), label


def build(options: TorchvisionOptions, context: gpurun.Context) -> gpurun.Data:
    """Opens the set's splits, downloading them if need be, and decodes their images."""
    name = _set_name(options.source)
    splits = {
        split: _open(name, arguments, options, context) for split, arguments in _SETS[name].items()
    }
    counts = {split: len(dataset) for split, dataset in splits.items()}
    if not all(counts.values()):
        raise gpurun.InputError(f"{name} in {options.root or context.data_dir} has no images.")

    dataset: ConcatDataset[Any] = ConcatDataset(splits.values())
    formats = []
    for row in image_data.sample(counts["train"]):
        image, _ = _item(dataset, row)
        formats.append(image_data.ImageFormat(image.mode, width=image.width, height=image.height))
    notes: list[str] = []
    resize = image_data.choose_resize(formats, options, context, notes)
    decoder = _Decoder(dataset, _stored_resize(resize, formats))
    pixels, targets, identities, digest = _read_all(decoder, options)
    return image_data.to_data(
        pixels,
        image_data.split_rows(targets, identities, counts, options, context, notes),
        targets=targets,
        identities=identities,
        classes=_class_names(splits["train"], targets),
        resize=resize,
        digest=digest,
        notes=notes,
        workers=options.workers,
    )


def _stored_resize(
    resize: gpurun.Resize, formats: Sequence[image_data.ImageFormat]
) -> gpurun.Resize:
    """Returns how the images are resized as they are decoded: small ones keep their size.

    Enlarged a batch at a time instead, CIFAR-10 takes 0.2 GB in place of 9.
    """
    sizes = {(image.height, image.width) for image in formats}
    if resize.fit == "crop" and len(sizes) == 1:
        [size] = sizes
        if max(size) < min(resize.size):
            return gpurun.Resize(size=size, channels=resize.channels)
    return resize


def _read_all(
    decoder: _Decoder, options: TorchvisionOptions
) -> tuple[image_data.Pixels, Array, Array, str]:
    """Returns the pixels (the decoder, if too large), the targets, the identities and a digest.

    Labels and pixels hide under other attributes in each set, so it asks for every row once.
    """
    count = len(decoder.dataset)
    shape = pictures.shape_of(decoder.resize)
    pixels: image_data.Pixels = decoder
    if image_data.fit_in_memory(count, shape, options):
        pixels = np.empty((count, *shape), np.uint8)
    targets = np.empty(count, np.int64)
    identities = []
    digest = hashlib.sha256(repr(pictures.identity(decoder.resize)).encode())
    for row, (image, label) in enumerate(decoder.every_row(options.workers)):
        targets[row] = label
        identities.append(image_data.identity(image))
        digest.update(image.tobytes())
        if isinstance(pixels, np.ndarray):
            pixels[row] = image
    return pixels, targets, np.array(identities), digest.hexdigest()


def _class_names(train: Any, targets: Array) -> list[str]:
    """Returns the set's names for its classes, or numbers if it has too few."""
    labels = getattr(train, "classes", None) or getattr(train, "categories", ())
    if len(labels) <= targets.max():
        labels = range(targets.max() + 1)
    names = []
    for label in labels:
        if isinstance(label, tuple):  # Imagenette gives each class a tuple of synonyms.
            label = label[0]
        names.append(str(label))
    return names


def set_names() -> list[str]:
    return list(_SETS)


def _set_name(typed: str) -> str:
    """Returns torchvision's spelling of a name such as "cifar-10"."""
    letters_and_digits = "".join(filter(str.isalnum, typed.lower()))
    for name in _SETS:
        if name.lower() == letters_and_digits:
            return name
    raise gpurun.InputError(
        f"{typed!r} is not one of torchvision's classification sets. "
        f"{gpurun.suggest(typed, _SETS)}",
        key="dataset.source",
    )


def _item(dataset: ConcatDataset[Any], row: int) -> tuple[Any, int]:
    """Returns a row's image and label."""
    try:
        image, label = dataset[row]
        return image, int(label)
    except (OSError, TypeError, ValueError) as error:
        raise gpurun.InputError(
            f"Row {row} of the torchvision set is not an image with one label: {error}"
        ) from error


def _open(
    name: str, split_arguments: dict[str, Any], options: TorchvisionOptions, context: gpurun.Context
) -> Any:
    """Opens one split of a set, and downloads it if that fails."""
    root = options.root or context.data_dir
    reserved = {"root", "download", *split_arguments} & set(options.arguments)
    if reserved:
        raise gpurun.InputError(f"dataset.arguments can't set {', '.join(sorted(reserved))}.")

    def create(*, download: bool) -> Any:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output is for results.
            dataset_class = getattr(torchvision.datasets, name)
            return dataset_class(
                str(root), download=download, **split_arguments, **options.arguments
            )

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

    with downloading_to(root):
        try:
            return create(download=True)
        except Exception as error:
            raise gpurun.RunError(
                f"{name} can't be downloaded to {root}: {error}\n"
                "Set dataset.root to a folder that torchvision has downloaded it to."
            ) from error
