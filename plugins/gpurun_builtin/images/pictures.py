"""One image file of any mode and size, as uint8 pixels shaped (channels, height, width)."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

import gpurun
from gpurun_builtin.common import files, wording
from gpurun_builtin.common.types import Array

MAX_PIXELS = 150_000_000
_LONGEST_RATIO = 64
_MOST_NAMED = 200
SUFFIXES = frozenset(
    {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
# Pillow goes by content, and would hand a misnamed PostScript file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
# MAX_PIXELS decides, and Pillow warns well below it. `catch_warnings` is not safe in threads.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def is_picture(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


def walk(folder: Path) -> Iterator[str]:
    """The visible files below a folder, relative to it, in the same order on every system."""

    def refuse(error: OSError) -> None:
        raise gpurun.InputError(f"{error.filename} can't be listed: {error.strerror}.")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        yield from (prefix + name for name in sorted(names) if not is_hidden(name))


def find(path: Path) -> list[Path]:
    """The file itself, or the images below a folder."""
    if not path.is_dir():
        files.require_file(path)
        return [path]
    if found := [path / name for name in walk(path) if is_picture(name)]:
        return found
    raise gpurun.InputError(f"{path} holds no images ({', '.join(sorted(SUFFIXES))}).")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """The image, not yet decoded. A failure to decode it inside the block names the file."""
    files.require_file(path)
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise gpurun.InputError(f"{path} is over the limit of {MAX_PIXELS:,} pixels.") from error
    except Exception as error:  # Pillow's decoders raise many kinds, even SyntaxError.
        cause = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise gpurun.InputError(f"{path} is not a readable image ({cause}).") from error


def shape_of(resize: gpurun.Resize) -> tuple[int, int, int]:
    return resize.channels or 3, *resize.size


def stretching_to(shape: Sequence[int]) -> gpurun.Resize:
    # Unchecked, since an array's images may be of any size.
    return gpurun.Resize.model_construct(channels=1 if shape[0] == 1 else 3, size=tuple(shape[1:]))


def identity(resize: gpurun.Resize) -> tuple[object, ...]:
    """For digests. That of a stretch is its shape alone, as in stored runs' fingerprints."""
    shape = shape_of(resize)
    ways = resize.fit, resize.crop_fraction, resize.interpolation
    return shape if ways == ("stretch", 1, "bilinear") else (*shape, *ways)


def try_to_load(path: Path, resize: gpurun.Resize) -> Array | str:
    """The pixels, or what is wrong with the file."""
    try:
        return load(path, resize)
    except gpurun.InputError as error:
        return str(error)


def all_broken(problems: Sequence[str]) -> gpurun.InputError:
    if len(problems) == 1:
        return gpurun.InputError(f"{problems[0]} Replace or remove it.")
    more = [f"and {len(problems) - _MOST_NAMED:,} more"] if len(problems) > _MOST_NAMED else []
    opening = f"{len(problems):,} images cannot be used. Replace or remove them."
    return gpurun.InputError("\n  ".join([opening, *problems[:_MOST_NAMED], *more]))


def load(path: Path, resize: gpurun.Resize) -> Array:
    with opened(path) as image:
        # A large JPEG decodes several times faster at a fraction of its size.
        image.draft(None, (2 * max(resize.size),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        return convert(image, resize)


def convert(image: Image.Image, resize: gpurun.Resize) -> Array:
    channels, height, width = shape_of(resize)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8 rather than scale them.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("floating-point pixels have no known range")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    if resize.fit == "crop" and max(image.size) > _LONGEST_RATIO * min(image.size):
        # Or enlarging a thin strip would fill the memory with what is then cut off.
        longest = _LONGEST_RATIO * min(image.size)
        image = ImageOps.fit(image, (min(image.width, longest), min(image.height, longest)))
    high, wide, top, left = resize.geometry(image.height, image.width)
    image = image.resize((wide, high), Image.Resampling[resize.interpolation.upper()])
    image = image.crop((left, top, left + width, top + height))
    return np.array(image).reshape(height, width, channels).transpose(2, 0, 1)


def describe(images: Array) -> dict[str, Any]:
    """The state that `predict` needs, from some or all of the training images."""
    sample = images[:: max(1, len(images) // 256)]
    dark = images.shape[1] == 1 and np.mean(_border_brightness(sample) < 64) > 0.9
    return {"shape": list(images.shape[1:]), "image": True, "light_on_dark": bool(dark)}


def polarity_notes(images: Array, names: Sequence[str]) -> list[str]:
    light = [names[row] for row in np.flatnonzero(_border_brightness(images) > 160).tolist()]
    if not light:
        return []
    return [
        "The model was trained on light shapes on a dark background. Invert these, which look "
        f"dark on light: {wording.some(light, 3)}."
    ]


def _border_brightness(images: Array) -> Array:
    edges = (images[:, :, 0], images[:, :, -1], images[..., 0], images[..., -1])
    brightness: Array = np.concatenate(edges, axis=2).mean(axis=(1, 2))
    return brightness
