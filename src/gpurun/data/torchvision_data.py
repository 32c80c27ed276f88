"""Knows which of torchvision's data sets give the same row every time, and reads their arrays.

Classes go by their exact names, since a subclass may do anything and importing torchvision is slow.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

_IN_AN_ARRAY = {"MNIST", "FashionMNIST", "KMNIST", "EMNIST", "CIFAR10", "CIFAR100"}
_DATA_SETS = _IN_AN_ARRAY | {
    *("QMNIST", "SVHN", "STL10", "USPS", "ImageFolder", "Imagenette", "EuroSAT", "GTSRB"),
    *("Flowers102", "Food101"),
}
_BY_PIXEL = {
    *("ToTensor", "PILToTensor", "ConvertImageDtype", "Normalize"),
    *("ToImage", "ToDtype", "ToPureTensor"),
}
_STEADY = _BY_PIXEL | {"Resize", "CenterCrop", "Grayscale", "Pad", "ImageClassification"}
_VALUES_AT_ONCE = 2**16


def is_steady(dataset: Any) -> bool:
    """Whether the data set is known to give the same row every time."""
    if type(dataset) is Subset:
        return is_steady(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(is_steady, dataset.datasets))
    return (
        _name(type(dataset), "datasets") in _DATA_SETS
        and dataset.target_transform is None
        and (not hasattr(dataset, "loader") or _name(dataset.loader, "datasets") is not None)
        and _is_made_of(dataset.transform, _STEADY)
    )


def has_array(dataset: Any) -> bool:
    """Whether `from_array` can read a steady data set."""
    if type(dataset) is Subset:
        return has_array(dataset.dataset)
    is_held = _name(type(dataset), "datasets") in _IN_AN_ARRAY
    return is_held and _is_made_of(dataset.transform, _BY_PIXEL)


def from_array(dataset: Any, rows: Tensor) -> tuple[Tensor, Tensor] | None:
    """Returns the transformed images and the labels of these rows.

    The transform is run once on a channel's 256 values, and each pixel looks its own up.
    """
    from PIL import Image

    if type(dataset) is Subset:
        indices = torch.from_numpy(np.asarray(dataset.indices).astype(np.int64))
        return from_array(dataset.dataset, indices[rows])
    pixels = np.asarray(dataset.data)
    if pixels.dtype != np.uint8 or pixels.shape[3:] not in ((), (3,)):
        return None
    shades = np.arange(256, dtype=np.uint8).reshape(16, 16)
    if pixels.ndim > 3:
        shades = np.dstack([shades] * 3)
    table = dataset.transform(Image.fromarray(shades))
    table = table.as_subclass(Tensor).flatten(1)
    planes = torch.from_numpy(pixels[rows.numpy()]).reshape(len(rows), *pixels.shape[1:3], -1)
    images = table.new_empty((len(rows), len(table), *pixels.shape[1:3]))
    step = max(1, _VALUES_AT_ONCE // planes[0].numel())
    for given, wanted in zip(planes.split(step), images.split(step), strict=True):
        for channel, values in enumerate(table):
            found = values.index_select(0, given[..., channel].flatten().int())
            wanted[:, channel] = found.view(given.shape[:3])
    return images, torch.as_tensor(dataset.targets).long()[rows]


def _name(kind: Any, package: str) -> str | None:
    """Returns the name of a class or function, if it is from this package of torchvision."""
    if not getattr(kind, "__module__", "").startswith(f"torchvision.{package}."):
        return None
    return getattr(kind, "__name__", None)


def _is_made_of(transform: Any, known: set[str]) -> bool:
    name = _name(type(transform), "transforms")
    if name == "Compose":
        return all(_is_made_of(each, known) for each in transform.transforms)
    return name in known
