"""Image files, a folder a class."""

import contextlib
import hashlib
import os
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import ExifTags

import gpurun
from gpurun_builtin.datasets import files, image_rows, pictures, wording
from gpurun_builtin.datasets.labels import are_enough
from gpurun_builtin.datasets.options import ImageFolderOptions
from gpurun_builtin.datasets.splits import Array

MAX_IMAGES = 20_000_000
# Part of the cache's key: raise it when decoding would give other pixels.
_DECODER_VERSION = 1
_SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid"),
    "test": ("test", "testing"),
}


@dataclass
class _Listing:
    root: Path
    names: list[str] = field(default_factory=list)
    """Relative to the root. Strings, as paths take several times the memory."""
    targets: list[int] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Decoder:
    root: Path
    names: list[str]
    shape: tuple[int, int, int]

    def __call__(self, row: int) -> Array:
        return pictures.load(self.root / self.names[row], self.shape)


def build(options: ImageFolderOptions, context: gpurun.Context) -> gpurun.Data:
    listing = _list(options.path, context)
    some = [listing.names[row] for row in image_rows.sample(listing.counts["train"])]
    shape = image_rows.choose_shape(
        [_mode_and_size(options.path / n) for n in some], options, context
    )
    decoder = _Decoder(options.path, listing.names, shape)
    digest = _digest(decoder, options.workers)
    # One entry a folder and shape, so that a changed folder replaces its old entry.
    owner = hashlib.sha256(os.fsencode(f"{options.path}{shape}")).hexdigest()[:16]
    entry = context.data_dir / "image-cache" / f"{owner}-{digest[:32]}"
    pixels: Array | _Decoder = decoder
    if image_rows.fits(len(listing.names), shape, options):
        pixels = _decode_all(decoder, entry.with_suffix(".npy"), options.workers, listing.notes)
    else:
        _check_all(decoder, entry.with_suffix(".checked"), options.workers)
    return image_rows.to_data(
        pixels,
        targets=np.array(listing.targets, np.int64),
        counts=listing.counts,
        classes=listing.classes,
        digest=digest,
        notes=listing.notes,
        options=options,
        context=context,
    )


def _children(folder: Path) -> tuple[list[Path], list[str]]:
    """The visible subfolders, and the names of the visible files."""
    try:
        with os.scandir(folder) as entries:
            is_folder = {e.name: e.is_dir() for e in entries if not pictures.is_hidden(e.name)}
    except OSError as error:
        raise gpurun.InputError(
            f"dataset.path: {folder} can't be listed: {error.strerror}."
        ) from error
    names = sorted(is_folder, key=lambda name: (_class_key(name), name))
    return [folder / n for n in names if is_folder[n]], [n for n in names if not is_folder[n]]


def _class_key(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def _split_folders(root: Path, notes: list[str]) -> dict[str, Path]:
    folders, _ = _children(root)
    found = {
        split: folder
        for split, names in _SPLIT_FOLDERS.items()
        for folder in folders
        if folder.name.lower() in names
    }
    # A "train" that holds only pictures, with no test folder beside it, is the vehicle.
    if "train" not in found or (len(found) == 1 and not _children(found["train"])[0]):
        return {"train": root}
    if others := [folder.name for folder in folders if folder not in found.values()]:
        notes.append(f"Ignored the folders beside {found['train'].name}/: {wording.some(others)}.")
    return found


def _list(root: Path, context: gpurun.Context) -> _Listing:
    listing = _Listing(root)
    strays: Counter[str] = Counter()
    for split, split_folder in _split_folders(root, listing.notes).items():
        start = len(listing.names)
        folders, loose = _children(split_folder)
        if loose_images := sum(map(pictures.is_picture, loose)):
            listing.notes.append(
                f"Ignored {wording.counted(loose_images, 'image')} in {split_folder}, outside "
                "any class folder."
            )
        for folder in folders:
            _add_class_folder(listing, folder, strays, known_only=split != "train")
        if count := len(listing.names) - start:
            listing.counts[split] = count
        if not are_enough(listing.classes, context):
            raise gpurun.InputError(
                f"dataset.path: {split_folder} needs at least two folders of images, one a class, "
                f"and has {wording.some(listing.classes) or 'none'}."
            )
    if strays:
        listing.notes.append(
            f"Ignored {wording.counted(strays.total(), 'file')} of other types: "
            f"{wording.some(sorted(strays))}."
        )
    return listing


def _add_class_folder(
    listing: _Listing, folder: Path, strays: Counter[str], *, known_only: bool
) -> None:
    prefix = folder.relative_to(listing.root).as_posix()
    start = len(listing.names)
    for name in pictures.walk(folder):
        if pictures.is_picture(name):
            listing.names.append(f"{prefix}/{name}")
        else:
            strays[Path(name).suffix.lower() or "no ending"] += 1
        if len(listing.names) > MAX_IMAGES:
            raise gpurun.InputError(f"{listing.root} is over the limit of {MAX_IMAGES:,} images.")
    if len(listing.names) == start:
        listing.notes.append(f"Ignored {prefix}/, which holds no images.")
        return
    name = os.fsencode(folder.name).decode(errors="replace")
    name = unicodedata.normalize("NFC", name).strip()
    if not known_only and name not in listing.classes:
        listing.classes.append(name)
    if name not in listing.classes:
        alike = [known for known in listing.classes if _class_key(known) == _class_key(name)]
        if len(alike) != 1:
            raise gpurun.InputError(
                f"{folder} is not a class of the training images. "
                f"{gpurun.suggest(name, listing.classes)}"
            )
        name = alike[0]
    listing.targets += [listing.classes.index(name)] * (len(listing.names) - start)


def _mode_and_size(path: Path) -> tuple[str, tuple[int, int]]:
    with pictures.opened(path) as image:
        on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.mode, (image.height, image.width) if on_its_side else image.size


def _digest(decoder: _Decoder, workers: int | None) -> str:
    """Of the files' content, in order: times and places change when a folder is copied."""

    def digest_file(row: int) -> bytes:
        path = decoder.root / decoder.names[row]
        files.require_file(path)
        try:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
        except OSError as error:
            raise gpurun.InputError(f"{path} can't be read: {error.strerror}.") from error

    digest = hashlib.sha256(repr((_DECODER_VERSION, decoder.shape)).encode())
    for part in image_rows.in_threads(digest_file, range(len(decoder.names)), workers):
        digest.update(part)
    return digest.hexdigest()


def _decode_all(decoder: _Decoder, cache: Path, workers: int | None, notes: list[str]) -> Array:
    shape = (len(decoder.names), *decoder.shape)
    with contextlib.suppress(Exception):  # A missing or damaged entry is simply made again.
        cached: Array = np.load(cache, allow_pickle=False)
        if cached.shape == shape and cached.dtype == np.uint8:
            return cached
    pixels = np.empty(shape, np.uint8)
    for row, image in enumerate(image_rows.in_threads(decoder, range(len(pixels)), workers)):
        pixels[row] = image
    try:
        _drop_older_entries(cache)
        with files.replacing(cache) as partial, partial.open("wb") as file:
            np.save(file, pixels)
    except OSError as error:
        notes.append(f"The decoded images can't be cached in {cache.parent}: {error.strerror}.")
    return pixels


def _check_all(decoder: _Decoder, marker: Path, workers: int | None) -> None:
    """Meet a broken image now, once, rather than hours into training."""
    with contextlib.suppress(OSError):
        if marker.exists():
            return
    for _ in image_rows.in_threads(decoder, range(len(decoder.names)), workers):
        pass
    with contextlib.suppress(OSError):
        _drop_older_entries(marker)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _drop_older_entries(entry: Path) -> None:
    for other in entry.parent.glob(f"{entry.name.partition('-')[0]}-*"):
        if other.stem != entry.stem:
            other.unlink(missing_ok=True)
