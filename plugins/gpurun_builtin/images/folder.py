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
from gpurun_builtin.images import listing, pictures, rows
from gpurun_builtin.images.options import ImageFolderOptions

# Part of the cache's key: raise it when decoding would give other pixels.
_DECODER_VERSION = 1
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)


@dataclass(frozen=True)
class _Decoder:
    """Turns a row's number into the pixels of its file."""

    root: Path
    names: list[str]
    resize: gpurun.Resize

    def __call__(self, row: int) -> Array:
        return pictures.load(self.root / self.names[row], self.resize)

    def every_row(self, workers: int | None) -> Iterator[tuple[int, Array]]:
        """Yields each row's number and pixels, then raises one error for all the broken images."""
        problems = []
        results = rows.in_threads(self._pixels_or_problem, range(len(self.names)), workers)
        for row, result in enumerate(results):
            if isinstance(result, str):
                problems.append(result)
            else:
                yield row, result
        if problems:
            raise pictures.all_broken(problems)

    def _pixels_or_problem(self, row: int) -> Array | str:
        try:
            return self(row)
        except gpurun.InputError as error:
            return str(error)


def build(options: ImageFolderOptions, context: gpurun.Context) -> gpurun.Data:
    """Lists the images, and decodes them all. Those that don't fit in memory are only checked."""
    images = _list_images(options, context)
    resize = rows.choose_resize(_sample_formats(images), options, context, images.notes)
    decoder = _Decoder(options.path, images.names, resize)
    digest = _digest(decoder, options.workers)
    entry = _cache_entry(decoder, digest, context.data_dir)

    pixels: Array | _Decoder
    if rows.fit_in_memory(len(images.names), pictures.shape_of(resize), options):
        pixels = _decode_all(decoder, entry.with_suffix(".npy"), options.workers, images.notes)
        identities = np.array([rows.identity(image) for image in pixels])
    else:
        identities = _check_all(decoder, entry.with_suffix(".checked"), options.workers)
        pixels = decoder
    return rows.to_data(
        pixels,
        targets=np.array(images.targets, np.int64),
        identities=identities,
        groups=np.array(images.groups) if images.groups else None,
        counts=images.counts,
        classes=images.classes,
        resize=resize,
        digest=digest,
        notes=images.notes,
        options=options,
        context=context,
    )


def _list_images(options: ImageFolderOptions, context: gpurun.Context) -> listing.Listing:
    if not options.labels:
        return listing.by_folders(options.path, context)
    # It needs pandas, which is slow to import.
    from gpurun_builtin.images.label_table import by_table

    return by_table(options, context)


def _sample_formats(images: listing.Listing) -> list[rows.ImageFormat]:
    """Returns the modes and sizes of a sample of the training images.

    Broken images are skipped here, since decoding then names them all at once.
    """
    formats = []
    for row in rows.sample(images.counts["train"]):
        with contextlib.suppress(gpurun.InputError):
            formats.append(_upright_format(images.root / images.names[row]))
    return formats or [rows.ImageFormat("RGB", width=1, height=1)]


def _upright_format(path: Path) -> rows.ImageFormat:
    with pictures.opened(path) as image:
        if image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS_ORIENTATIONS:
            return rows.ImageFormat(image.mode, width=image.height, height=image.width)
        return rows.ImageFormat(image.mode, width=image.width, height=image.height)


def _digest(decoder: _Decoder, workers: int | None) -> str:
    """Hashes how the files are decoded, and their content in order.

    Their times and places are left out, as those change when a folder is copied.
    """

    def digest_file(row: int) -> bytes:
        path = decoder.root / decoder.names[row]
        try:
            files.require_file(path)
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
        except (gpurun.InputError, OSError):
            return b"unreadable"

    decoding = (_DECODER_VERSION, pictures.identity(decoder.resize))
    digest = hashlib.sha256(repr(decoding).encode())
    for part in rows.in_threads(digest_file, range(len(decoder.names)), workers):
        digest.update(part)
    return digest.hexdigest()


def _cache_entry(decoder: _Decoder, digest: str, data_dir: Path) -> Path:
    """Returns the path of the cache's entry, without a suffix.

    Its name starts alike for one folder and shape, so that a changed folder replaces its old entry.
    """
    folder_and_shape = f"{decoder.root}{pictures.identity(decoder.resize)}"
    prefix = hashlib.sha256(os.fsencode(folder_and_shape)).hexdigest()
    return data_dir / "image-cache" / f"{prefix[:16]}-{digest[:32]}"


def _decode_all(decoder: _Decoder, cache: Path, workers: int | None, notes: list[str]) -> Array:
    """Returns the pixels of all the images, from the cache if it has them."""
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
        with files.replacing(cache) as partial:
            np.save(partial, pixels)
    except OSError as error:
        notes.append(f"The decoded images can't be cached in {cache.parent}: {error.strerror}.")
    return pixels


def _check_all(decoder: _Decoder, cache: Path, workers: int | None) -> Array:
    """Decodes every image and returns their identities, from the cache if it has them.

    So a broken image is met now, rather than hours into training.
    """
    with contextlib.suppress(Exception):
        cached: Array = np.load(cache, allow_pickle=False)
        if cached.shape == (len(decoder.names),):
            return cached
    identities = np.array([rows.identity(image) for _, image in decoder.every_row(workers)])
    with contextlib.suppress(OSError):
        _drop_older_entries(cache)
        with files.replacing(cache) as partial:
            np.save(partial, identities)
    return identities


def _drop_older_entries(entry: Path) -> None:
    prefix = entry.name.partition("-")[0]
    for other in entry.parent.glob(f"{prefix}-*"):
        if other.stem != entry.stem:
            other.unlink(missing_ok=True)
