"""torchvision's data sets over a few made-up pictures, with their look-alikes."""

import struct
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Sampler, Subset
from torchvision import datasets, transforms
from torchvision.transforms import v2

ROWS, SIZE = 70, 6


def pixels(*channels):
    return np.random.default_rng(0).integers(256, size=(ROWS, SIZE, SIZE, *channels), dtype="uint8")


LABELS = np.arange(ROWS, dtype="uint8") % 10


def write_files(root):
    (raw := Path(root, "MNIST", "raw")).mkdir(parents=True)
    for prefix in ("train", "t10k"):
        for kind, array in (("images", pixels()), ("labels", LABELS)):
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            (raw / f"{prefix}-{kind}-idx{array.ndim}-ubyte").write_bytes(header + array.tobytes())
    for number, picture in enumerate(pixels(3)[:24]):
        (folder := Path(root, "folders", "abc"[number % 3])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / f"{number}.png")


class Noisy(datasets.MNIST):
    raw_folder = property(lambda self: f"{self.root}/MNIST/raw")

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image + torch.randn(()), label


def cifar(root, transform):
    """Its files are checked by their MD5, so the arrays are put in place."""
    rows = object.__new__(datasets.CIFAR10)
    datasets.VisionDataset.__init__(rows, root, transform=transform)
    rows.data, rows.targets = pixels(3), LABELS.tolist()
    return rows


def mnist(root, transform):
    return datasets.MNIST(root, transform=transform)


STEADY_SOURCES = {
    "mnist": mnist,
    "cifar": cifar,
    "folders": lambda root, transform: datasets.ImageFolder(f"{root}/folders", transform),
    "subset": lambda *given: Subset(Subset(cifar(*given), np.arange(70)[:5:-1]), range(0, 60, 2)),
    "joined": lambda *given: ConcatDataset([mnist(*given), mnist(*given)]),
}
UNSTEADY_SOURCES = {
    "subclass": lambda root, transform: Noisy(root, transform=transform),
    "own labels": lambda root, transform: datasets.MNIST(
        root, transform=transform, target_transform=lambda n: int(torch.randint(n + 1, ()))
    ),
    "own loader": lambda root, transform: datasets.ImageFolder(
        f"{root}/folders", transform, loader=lambda p: Image.open(p).rotate(np.random.rand() * 90)
    ),
}


class Jittered(transforms.Normalize):
    def forward(self, image):
        return image * torch.rand(())


TO_TENSOR = transforms.ToTensor()
STEADY_TRANSFORMS = {
    "plain": TO_TENSOR,
    "normalized": transforms.Compose([TO_TENSOR, transforms.Normalize((0.13,), (0.31,))]),
    "v2": v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]),
    "resized": transforms.Compose([transforms.Resize(5), transforms.CenterCrop(4), TO_TENSOR]),
}
UNSTEADY_TRANSFORMS = {
    "lambda": transforms.Compose([TO_TENSOR, transforms.Lambda(lambda x: x * torch.rand(()))]),
    "flipped": transforms.Compose([transforms.Compose([v2.RandomHorizontalFlip()]), TO_TENSOR]),
    "subclass": transforms.Compose([TO_TENSOR, Jittered(0, 1)]),
}


def rows(root, source, transform):
    make = (STEADY_SOURCES | UNSTEADY_SOURCES)[source]
    chosen = (STEADY_TRANSFORMS | UNSTEADY_TRANSFORMS)[transform]
    return make(root, chosen), make(root, chosen)


class Sharpening(Sampler):
    """Progressive resizing."""

    def __init__(self, rows):
        self.rows = rows

    def set_epoch(self, epoch):
        sizes = (2 + epoch, SIZE)
        self.rows.transform = transforms.Compose([*map(transforms.Resize, sizes), TO_TENSOR])

    def __iter__(self):
        return iter(range(ROWS))


def sharpened(root):
    return DataLoader(rows := mnist(root, TO_TENSOR), 16, sampler=Sharpening(rows))
