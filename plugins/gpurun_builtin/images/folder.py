"""Image files as a data set: checked, decoded once, and cached."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags

import gpurun
from gpurun_builtin.common import files, wording
from gpurun_builtin.common.reading import Reading
from gpurun_builtin.common.types import Array
from gpurun_builtin.images import depth, image_data, listing, pictures
from gpurun_builtin.images.options import ImageFolderOptions

# Part of the cache's key: raise it when decoding would give other pixels.
_DECODER_VERSION = 2
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)


@dataclass(frozen=True)
class _Decoder:
    """Turns a row's number into the pixels of its file."""

    root: Path
    names: list[str]
    resize: gpurun.Resize
    decoding: pictures.Decoding

    def __call__(self, row: int) -> Array:
        return pictures.load(self.root / self.names[row], self.resize, self.decoding)

    def every_row(self, workers: int | None) -> Iterator[tuple[int, Array]]:
        """Yields each row's number and pixels, then raises one error for all the broken images."""
        problems = []
        results = image_data.in_threads(self._pixels_or_problem, range(len(self.names)), workers)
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
        except pictures.SeveralPages:
            raise  # One option mends them all.
        except gpurun.InputError as error:
            return str(error)


class _Decoded(NamedTuple):
    pixels: image_data.Pixels
    identities: Array
    digest: str


def build(options: ImageFolderOptions, context: gpurun.Context) -> gpurun.Data:
    """Lists the images, and decodes them all. Those that don't fit in memory are only checked."""
    images = _list_images(options, context)
    notes = images.notes
    resize = image_data.choose_resize(_sample_formats(images), options, context, notes)
    decoding = _decoding(images, np.arange(images.counts["train"]), options, context)
    decoder = _Decoder(options.path, images.names, resize, decoding)
    decoded = _decode(decoder, options, context.data_dir, notes)

    is_multi_label = options.task == "multi-label"
    targets = np.array(images.targets, bool if is_multi_label else np.int64)
    groups = np.array(images.groups) if images.groups else None
    rows_by_split = image_data.split_rows(
        targets, decoded.identities, images.counts, options, context, notes, groups
    )
    if decoding.used:
        # The split needs pixels, to find copies. The range that counts is of the rows it leaves.
        decoding = _decoding(images, rows_by_split["train"], options, context)
        if decoding != decoder.decoding:
            decoded = _decode(replace(decoder, decoding=decoding), options, context.data_dir, notes)
    if decoding.used:
        low, high = map(wording.number, decoding.used)
        notes.append(f"In images of over 8 bits, {low} is read as black and {high} as white.")

    data = image_data.to_data(
        decoded.pixels,
        rows_by_split,
        targets=targets,
        identities=decoded.identities,
        groups=groups,
        classes=images.classes,
        resize=resize,
        digest=decoded.digest,
        notes=notes,
        workers=options.workers,
    )
    state = {"range": decoding.used, "page": decoding.page, "reading": images.reading.as_json()}
    return replace(data, state={**data.state, **state})


def _list_images(options: ImageFolderOptions, context: gpurun.Context) -> listing.Listing:
    reading = Reading.for_training(options.reading, context)
    if not options.labels:
        return listing.by_folders(options.path, reading, context)
    # It needs pandas, which is slow to import.
    from gpurun_builtin.images.label_table import by_table

    return by_table(options, reading, context)


def _decoding(
    images: listing.Listing, train_rows: Array, options: ImageFolderOptions, context: gpurun.Context
) -> pictures.Decoding:
    """Fits the range of values to a sample of the training images, unless an earlier run has."""
    if images.reading.is_old:
        return pictures.Decoding(is_old=True)
    earlier = pictures.Decoding.stored_in(context.state or {})
    page = options.page or earlier.page
    if earlier.used or context.restoring:
        return pictures.Decoding(used=earlier.used, page=page)

    def deep_images() -> Iterator[Array]:
        for row in train_rows[image_data.sample(len(train_rows))]:
            # Decoding names all the broken images at once.
            with contextlib.suppress(gpurun.InputError):
                values = pictures.deep_values(images.root / images.names[row], page)
                if values is not None:
                    yield values

    return pictures.Decoding(used=depth.fit_range(deep_images()), page=page)


def _decode(
    decoder: _Decoder, options: ImageFolderOptions, data_dir: Path, notes: list[str]
) -> _Decoded:
    digest = _digest(decoder, options.workers)
    entry = _cache_entry(decoder, digest, data_dir)
    if not image_data.fit_in_memory(len(decoder.names), pictures.shape_of(decoder.resize), options):
        identities = _check_all(decoder, entry.with_suffix(".checked"), options.workers)
        return _Decoded(decoder, identities, digest)
    pixels = _decode_all(decoder, entry.with_suffix(".npy"), options.workers, notes)
    return _Decoded(pixels, np.array([image_data.identity(image) for image in pixels]), digest)


def _sample_formats(images: listing.Listing) -> list[image_data.ImageFormat]:
    """Returns the modes and sizes of a sample of the training images.

    Broken images are skipped here, since decoding then names them all at once.
    """
    formats = []
    for row in image_data.sample(images.counts["train"]):
        with contextlib.suppress(gpurun.InputError):
            formats.append(_upright_format(images.root / images.names[row]))
    return formats or [image_data.ImageFormat("RGB", width=1, height=1)]


def _upright_format(path: Path) -> image_data.ImageFormat:
    with pictures.opened(path) as image:
        if image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS_ORIENTATIONS:
            return image_data.ImageFormat(image.mode, width=image.height, height=image.width)
        return image_data.ImageFormat(image.mode, width=image.width, height=image.height)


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

    # Stored runs' fingerprints begin with this 1.
    decoding: tuple[object, ...] = (1, pictures.identity(decoder.resize))
    if decoder.decoding.used or decoder.decoding.page:
        decoding += (*(decoder.decoding.used or ()), decoder.decoding.page)
    digest = hashlib.sha256(repr(decoding).encode())
    for part in image_data.in_threads(digest_file, range(len(decoder.names)), workers):
        digest.update(part)
    return digest.hexdigest()


def _cache_entry(decoder: _Decoder, digest: str, data_dir: Path) -> Path:
    """Returns the path of the cache's entry, without a suffix.

    Its name starts alike for one folder and shape, so that a changed folder replaces its old entry.
    """
    folder_and_shape = f"{decoder.root}{pictures.identity(decoder.resize)}"
    prefix = hashlib.sha256(os.fsencode(folder_and_shape)).hexdigest()
    version = "old" if decoder.decoding.is_old else _DECODER_VERSION
    return data_dir / "image-cache" / f"{prefix[:16]}-{digest[:32]}-{version}"


def _decode_all(decoder: _Decoder, cache: Path, workers: int | None, notes: list[str]) -> Array:
    """Returns the pixels of all the images, from the cache if it has them."""
    shape = (len(decoder.names), *pictures.shape_of(decoder.resize))
    cached = _read_entry(cache, shape)
    if cached is not None and cached.dtype == np.uint8:
        return cached
    pixels = np.empty(shape, np.uint8)
    for row, image in decoder.every_row(workers):
        pixels[row] = image
    try:
        _write_entry(cache, pixels)
    except OSError as error:
        notes.append(f"The decoded images can't be cached in {cache.parent}: {error.strerror}.")
    return pixels


def _check_all(decoder: _Decoder, cache: Path, workers: int | None) -> Array:
    """Decodes every image and returns their identities, from the cache if it has them.

    So a broken image is met now, rather than hours into training.
    """
    cached = _read_entry(cache, shape=(len(decoder.names),))
    if cached is not None:
        return cached
    identities = np.array([image_data.identity(image) for _, image in decoder.every_row(workers)])
    with contextlib.suppress(OSError):
        _write_entry(cache, identities)
    return identities


def _read_entry(entry: Path, shape: tuple[int, ...]) -> Array | None:
    """Returns a cached array of this shape. None for a missing or damaged one."""
    with contextlib.suppress(Exception):
        cached: Array = np.load(entry, allow_pickle=False)
        if cached.shape == shape:
            return cached
    return None


def _write_entry(entry: Path, array: Array) -> None:
    """Caches an array, and removes the entries of the folder's earlier contents."""
    prefix = entry.name.partition("-")[0]
    for other in entry.parent.glob(f"{prefix}-*"):
        if other.stem != entry.stem:
            other.unlink(missing_ok=True)
    with files.replacing(entry) as partial:
        np.save(partial, array)
