"""Image files as a data set: checked, decoded once, and cached."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags

import gpurun
from gpurun_builtin.common import files
from gpurun_builtin.common.types import Array
from gpurun_builtin.images import listing as image_listing
from gpurun_builtin.images import pictures, rows
from gpurun_builtin.images.options import ImageFolderOptions

# Part of the cache's key: raise it when decoding would give other pixels.
_DECODER_VERSION = 1


@dataclass(frozen=True)
class _Decoder:
    root: Path
    names: list[str]
    resize: gpurun.Resize

    def __call__(self, row: int) -> Array:
        return pictures.load(self.root / self.names[row], self.resize)

    def every_row(self, workers: int | None) -> Iterator[tuple[int, Array]]:
        """Ends in one error for all the broken images."""

        def attempt(row: int) -> Array | str:
            return pictures.try_to_load(self.root / self.names[row], self.resize)

        broken = []
        for row, image in enumerate(rows.in_threads(attempt, range(len(self.names)), workers)):
            if isinstance(image, str):
                broken.append(image)
            else:
                yield row, image
        if broken:
            raise pictures.all_broken(broken)


def build(options: ImageFolderOptions, context: gpurun.Context) -> gpurun.Data:
    if options.labels:
        # It needs pandas, which is slow to import.
        from gpurun_builtin.images.label_table import by_table

        listing = by_table(options, context)
    else:
        listing = image_listing.by_folders(options.path, context)
    some = [options.path / listing.names[row] for row in rows.sample(listing.counts["train"])]
    looks = list(filter(None, map(_mode_and_size, some))) or [("RGB", (1, 1))]
    resize = rows.choose_resize(looks, options, context, listing.notes)
    decoder = _Decoder(options.path, listing.names, resize)
    digest = _digest(decoder, options.workers)
    # One entry a folder and shape, so that a changed folder replaces its old entry.
    owner = hashlib.sha256(os.fsencode(f"{options.path}{pictures.identity(resize)}")).hexdigest()
    entry = context.data_dir / "image-cache" / f"{owner[:16]}-{digest[:32]}"
    pixels: Array | _Decoder = decoder
    if rows.fits(len(listing.names), pictures.shape_of(resize), options):
        pixels = _decode_all(decoder, entry.with_suffix(".npy"), options.workers, listing.notes)
    else:
        _check_all(decoder, entry.with_suffix(".checked"), options.workers)
    return rows.to_data(
        pixels,
        targets=np.array(listing.targets, np.int64),
        counts=listing.counts,
        classes=listing.classes,
        resize=resize,
        digest=digest,
        notes=listing.notes,
        options=options,
        context=context,
    )


def _mode_and_size(path: Path) -> tuple[str, tuple[int, int]] | None:
    """None for a broken image, which decoding then names with the others."""
    with contextlib.suppress(gpurun.InputError), pictures.opened(path) as image:
        on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.mode, (image.height, image.width) if on_its_side else image.size
    return None


def _digest(decoder: _Decoder, workers: int | None) -> str:
    """Of the files' content, in order: times and places change when a folder is copied."""

    def digest_file(row: int) -> bytes:
        with contextlib.suppress(gpurun.InputError, OSError):
            files.require_file(path := decoder.root / decoder.names[row])
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
        return b"unreadable"

    digest = hashlib.sha256(repr((_DECODER_VERSION, pictures.identity(decoder.resize))).encode())
    for part in rows.in_threads(digest_file, range(len(decoder.names)), workers):
        digest.update(part)
    return digest.hexdigest()


def _decode_all(decoder: _Decoder, cache: Path, workers: int | None, notes: list[str]) -> Array:
    shape = (len(decoder.names), *pictures.shape_of(decoder.resize))
    with contextlib.suppress(Exception):  # A missing or damaged entry is simply made again.
        cached: Array = np.load(cache, allow_pickle=False)
        if cached.shape == shape and cached.dtype == np.uint8:
            return cached
    pixels = np.empty(shape, np.uint8)
    for row, image in decoder.every_row(workers):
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
    for _ in decoder.every_row(workers):
        pass
    with contextlib.suppress(OSError):
        _drop_older_entries(marker)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _drop_older_entries(entry: Path) -> None:
    for other in entry.parent.glob(f"{entry.name.partition('-')[0]}-*"):
        if other.stem != entry.stem:
            other.unlink(missing_ok=True)
