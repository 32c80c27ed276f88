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
from gpurun_builtin.common.files import IMAGE_SUFFIXES
from gpurun_builtin.common.types import Array

MAX_PIXELS = 150_000_000
_MAX_ASPECT_RATIO = 64
_MAX_PROBLEMS_LISTED = 200
_DARK_BELOW = 64
_LIGHT_ABOVE = 160
# Pillow goes by content, and would hand a misnamed PostScript file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
# MAX_PIXELS decides, and Pillow warns well below it. `catch_warnings` is not safe in threads.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def is_picture(name: str) -> bool:
    suffix = name[name.rfind(".") :]
    return suffix.lower() in IMAGE_SUFFIXES


def walk(folder: Path) -> Iterator[str]:
    """Yields the visible files below a folder, relative to it, in one order on every system."""

    def refuse(error: OSError) -> None:
        raise gpurun.InputError(f"{error.filename} can't be listed: {error.strerror}.")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        for name in sorted(names):
            if not is_hidden(name):
                yield prefix + name


def find(path: Path) -> list[Path]:
    """Returns the file itself, or the images below a folder."""
    if not path.is_dir():
        files.require_file(path)
        return [path]
    found = [path / name for name in walk(path) if is_picture(name)]
    if not found:
        raise gpurun.InputError(f"{path} holds no images ({', '.join(IMAGE_SUFFIXES)}).")
    return found


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Opens an image without decoding it. A failure to decode inside the block names the file."""
    files.require_file(path)
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise gpurun.InputError(f"{path} is over the limit of {MAX_PIXELS:,} pixels.") from error
    except UnidentifiedImageError as error:
        raise gpurun.InputError(f"{path} is not a readable image (unknown format).") from error
    except Exception as error:  # Pillow's decoders raise many kinds, even SyntaxError.
        raise gpurun.InputError(f"{path} is not a readable image ({error}).") from error


def all_broken(problems: Sequence[str]) -> gpurun.InputError:
    """Makes one error of what is wrong with each of several images."""
    if len(problems) == 1:
        return gpurun.InputError(f"{problems[0]} Replace or remove it.")
    lines = [f"{len(problems):,} images cannot be used. Replace or remove them."]
    lines += problems[:_MAX_PROBLEMS_LISTED]
    if len(problems) > _MAX_PROBLEMS_LISTED:
        lines.append(f"and {len(problems) - _MAX_PROBLEMS_LISTED:,} more")
    return gpurun.InputError("\n  ".join(lines))


def shape_of(resize: gpurun.Resize) -> tuple[int, int, int]:
    """Returns the channels, height and width of the resized pixels."""
    height, width = resize.size
    return resize.channels or 3, height, width


def stretching_to(shape: Sequence[int]) -> gpurun.Resize:
    """Returns the resize that stretches an image to (channels, height, width)."""
    channels = 1 if shape[0] == 1 else 3
    # Unchecked, since an array's images may be of any size.
    return gpurun.Resize.model_construct(channels=channels, size=tuple(shape[1:]))


def identity(resize: gpurun.Resize) -> tuple[object, ...]:
    """Returns what stands for a resize in a digest.

    For a plain stretch that is the shape alone, as in stored runs' fingerprints.
    """
    method = (resize.fit, resize.crop_fraction, resize.interpolation)
    if method == ("stretch", 1, "bilinear"):
        return shape_of(resize)
    return (*shape_of(resize), *method)


def load(path: Path, resize: gpurun.Resize) -> Array:
    """Decodes an image file, turns it upright and resizes it."""
    with opened(path) as image:
        # A large JPEG decodes several times faster at a fraction of its size.
        least_side = 2 * max(resize.size)
        image.draft(None, (least_side, least_side))
        ImageOps.exif_transpose(image, in_place=True)
        return convert(image, resize)


def convert(image: Image.Image, resize: gpurun.Resize) -> Array:
    """Resizes an image, and returns its pixels."""
    channels, height, width = shape_of(resize)
    image = _to_8_bits(image, channels)
    if resize.fit == "crop":
        image = _trim_thin_strip(image)
    scaled_height, scaled_width, top, left = resize.geometry(image.height, image.width)
    resampling = Image.Resampling[resize.interpolation.upper()]
    image = image.resize((scaled_width, scaled_height), resampling)
    image = image.crop((left, top, left + width, top + height))
    return np.array(image).reshape(height, width, channels).transpose(2, 0, 1)


def _to_8_bits(image: Image.Image, channels: int) -> Image.Image:
    """Converts an image of any mode to grey or RGB. What is transparent becomes white."""
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8 rather than scale them.
        high_bytes = np.asarray(image).clip(0, 65535) >> 8
        image = Image.fromarray(high_bytes.astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("floating-point pixels have no known range")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if channels == 1:
        return image.convert("L")
    return image.convert("RGB")


def _trim_thin_strip(image: Image.Image) -> Image.Image:
    """Keeps the middle of a thin strip.

    Enlarging all of it would fill the memory with what the crop then cuts off.
    """
    longest = _MAX_ASPECT_RATIO * min(image.size)
    if max(image.size) <= longest:
        return image
    return ImageOps.fit(image, (min(image.width, longest), min(image.height, longest)))


def describe(images: Array) -> dict[str, Any]:
    """Returns the state that `predict` needs, from some or all of the training images."""
    light_on_dark = False
    if images.shape[1] == 1:
        step = max(1, len(images) // 256)
        has_dark_border = _border_brightness(images[::step]) < _DARK_BELOW
        light_on_dark = bool(np.mean(has_dark_border) > 0.9)
    return {"shape": list(images.shape[1:]), "image": True, "light_on_dark": light_on_dark}


def polarity_notes(images: Array, names: Sequence[str]) -> list[str]:
    """Warns of images with a light background, for a model that was trained on dark ones."""
    light_rows = np.flatnonzero(_border_brightness(images) > _LIGHT_ABOVE)
    light_names = [names[row] for row in light_rows.tolist()]
    if not light_names:
        return []
    return [
        "The model was trained on light shapes on a dark background. Invert these, which look "
        f"dark on light: {wording.some(light_names, 3)}."
    ]


def _border_brightness(images: Array) -> Array:
    """Returns the mean of each image's outermost pixels."""
    edges = (images[:, :, 0], images[:, :, -1], images[..., 0], images[..., -1])
    brightness: Array = np.concatenate(edges, axis=2).mean(axis=(1, 2))
    return brightness
