"""MNIST and Fashion-MNIST. Their files share names, so only a checksum tells them apart."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import gpurun
from gpurun_builtin.common.reading import Reading
from gpurun_builtin.datasets import idx
from gpurun_builtin.datasets.options import FashionMnistOptions, MnistOptions

if TYPE_CHECKING:
    from torch import Tensor

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_MAX_FILE_BYTES = 64 * 2**20
_Content = tuple[idx.Header, bytearray]


@dataclass(frozen=True, kw_only=True)
class Source:
    """What identifies one of the two sets, and where it can be found."""

    title: str
    folder: str
    classes: tuple[str, ...]
    mirrors: tuple[str, ...]
    checksums: Mapping[str, str]
    """SHA-256 of each unpacked file: archives of the same content differ."""
    system_folder: Path | None = None


MNIST = Source(
    title="MNIST",
    folder="MNIST",
    classes=tuple("0123456789"),
    mirrors=(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
    ),
    checksums={
        FILES[0]: "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        FILES[1]: "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        FILES[2]: "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        FILES[3]: "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    },
)
FASHION_MNIST = Source(
    title="Fashion-MNIST",
    folder="FashionMNIST",
    classes=(
        "T-shirt/top",
        "Trouser",
        "Pullover",
        "Dress",
        "Coat",
        "Sandal",
        "Shirt",
        "Sneaker",
        "Bag",
        "Ankle boot",
    ),
    mirrors=("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",),
    checksums={
        FILES[0]: "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        FILES[1]: "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        FILES[2]: "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        FILES[3]: "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    },
    system_folder=Path("/usr/share/datasets/fashion-mnist"),
)


class _OtherSetError(gpurun.InputError):
    """A sound file of the sibling set, which is no reason to stop looking."""


@dataclass
class _Search:
    """The outcome of looking for one of the four files on this machine."""

    content: _Content | None = None
    rejections: list[str] = field(default_factory=list)
    """Why each copy that was found was not used."""
    found_damaged: bool = False


_prefetched: dict[tuple[str, Path | None, Path], list[Future[_Search]]] = {}


def prefetch(options: MnistOptions, context: gpurun.Context) -> None:
    """Starts reading the local files, so that it overlaps with importing torch."""
    source = _source(options)
    _prefetched.clear()  # An unclaimed result would hold its pixels for ever.
    with contextlib.suppress(RuntimeError):  # No thread to be had.
        key = (source.title, options.root, context.data_dir)
        _prefetched[key] = _start_searches(source, options.root, context.data_dir)


def build(options: MnistOptions, context: gpurun.Context) -> gpurun.Data:
    """Builds the data set from the local files, and downloads those that are missing."""
    source = _source(options)
    futures = _prefetched.pop((source.title, options.root, context.data_dir), None)
    if not futures:
        futures = _start_searches(source, options.root, context.data_dir)

    contents = {}
    missing = {}
    notes: list[str] = []
    for name, future in zip(FILES, futures, strict=True):
        search = future.result()
        notes += [f"Not used: {rejection}" for rejection in search.rejections]
        if search.content:
            contents[name] = search.content
        else:
            missing[name] = search
    if missing:
        contents |= _download(source, missing, options, context)
    if options.root and not options.root.is_dir():
        notes.append(f"Not used: dataset.root, {options.root}, is not a folder.")

    tensors = [_as_tensor(contents[name]) for name in FILES]
    train_images, train_labels, test_images, test_labels = tensors
    checksums = "".join(source.checksums.values())
    return gpurun.Data(
        train=(train_images.unsqueeze(1), train_labels.long()),
        test=(test_images.unsqueeze(1), test_labels.long()),
        classes=source.classes,
        task="classification",
        divisor=255,
        state={
            "shape": [1, *train_images.shape[1:]],
            "image": True,
            "light_on_dark": True,
            "reading": Reading().as_json(),
        },
        notes=notes,
        fingerprint=hashlib.sha256(checksums.encode()).hexdigest(),
    )


def _source(options: MnistOptions) -> Source:
    if isinstance(options, FashionMnistOptions):
        return FASHION_MNIST
    return MNIST


def _as_tensor(content: _Content) -> Tensor:
    import torch

    header, buffer = content
    return torch.frombuffer(buffer, dtype=torch.uint8, offset=header.offset).view(header.shape)


def _start_searches(source: Source, root: Path | None, data_dir: Path) -> list[Future[_Search]]:
    """Looks for each of the four files in a thread of its own."""
    pool = ThreadPoolExecutor(len(FILES), thread_name_prefix="gpurun-mnist")
    futures = [pool.submit(_search, source, name, root, data_dir) for name in FILES]
    pool.shutdown(wait=False)
    return futures


def _search(source: Source, name: str, root: Path | None, data_dir: Path) -> _Search:
    """Loads the first sound copy of a file."""
    search = _Search()
    for place in _places(source, root, data_dir):
        for path in _copies(source, name, place):
            try:
                search.content = _load_verified(source, name, path)
                return search
            except gpurun.InputError as error:
                search.rejections.append(str(error))
                if not isinstance(error, _OtherSetError):
                    search.found_damaged = True
        if search.found_damaged and place == root:
            break  # The user asked for these very files.
    return search


def _places(source: Source, root: Path | None, data_dir: Path) -> list[Path]:
    """Returns the folders to look in, in order."""
    return [place for place in (root, data_dir, source.system_folder) if place]


def _copies(source: Source, name: str, place: Path) -> list[Path]:
    """Lists the files in a place that may be this one, under the usual folders and spellings."""
    folders = (place / source.folder / "raw", place / source.folder, place, place / "raw")
    # Some unpackers restore the name with a dot: train-images.idx3-ubyte.
    spellings = (name, f"{name}.gz", name.replace("-idx", ".idx"))
    found = []
    for folder in folders:
        for spelling in spellings:
            with contextlib.suppress(OSError):
                if (folder / spelling).is_file():
                    found.append(folder / spelling)
    return found


def _load_verified(source: Source, name: str, path: Path) -> _Content:
    """Loads a file, and checks it against its checksum."""
    header, content = idx.load(path, _MAX_FILE_BYTES)
    checksum = hashlib.sha256(content).hexdigest()
    if checksum == source.checksums[name]:
        return header, content
    for other in (MNIST, FASHION_MNIST):
        if checksum == other.checksums[name]:
            raise _OtherSetError(f"{path} belongs to {other.title}, not {source.title}.")
    raise gpurun.InputError(f"{path} is corrupt or not {source.title}: its checksum is wrong.")


def _download(
    source: Source, missing: dict[str, _Search], options: MnistOptions, context: gpurun.Context
) -> dict[str, _Content]:
    """Downloads the missing files, or says why it can't and how to supply them."""
    rejections = ""
    for search in missing.values():
        rejections += "".join(f"\n{rejection}" for rejection in search.rejections)
    if any(search.found_damaged for search in missing.values()):
        raise gpurun.InputError(
            f"{source.title} can't be loaded.{rejections}\n"
            "Replace or delete the damaged files, or set dataset.root to a sound copy."
        )

    folder = context.data_dir / source.folder / "raw"
    archives = ", ".join(f"{name}.gz" for name in missing)
    advice = (
        f"{rejections}\nPut these files in {folder}, or set dataset.root to their folder: "
        f"{archives}. They are published at {source.mirrors[0]}"
    )
    mirrors = source.mirrors if options.mirrors is None else options.mirrors
    if context.offline or not mirrors:
        places = " or ".join(map(str, _places(source, options.root, context.data_dir)))
        why = "GPURUN_OFFLINE is set" if context.offline else "dataset.mirrors is empty"
        raise gpurun.InputError(f"{source.title} is not in {places}, and {why}.{advice}")

    # It needs torch, which `prefetch` must not import.
    from gpurun_builtin.common.download import download

    contents = {}
    for name in missing:
        urls = [f"{mirror.rstrip('/')}/{name}.gz" for mirror in mirrors]
        load = partial(_load_verified, source, name)
        try:
            contents[name] = download(urls, folder / f"{name}.gz", load)
        except gpurun.RunError as error:
            raise gpurun.RunError(f"{source.title} can't be downloaded. {error}{advice}") from error
    return contents
