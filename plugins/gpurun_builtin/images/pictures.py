"""One image file of any mode and size, as uint8 pixels shaped (channels, height, width)."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError

import gpurun
from gpurun_builtin.common import files, wording
from gpurun_builtin.common.reading import Reading
from gpurun_builtin.common.types import Array
from gpurun_builtin.images import depth, finding

MAX_PIXELS = 150_000_000
_MAX_ASPECT_RATIO = 64
_MAX_PROBLEMS_LISTED = 200
_DARK_BELOW = 64
_LIGHT_ABOVE = 160
_NEARLY_WHITE = 200
# MAX_PIXELS decides, and Pillow warns well below it. `catch_warnings` is not safe in threads.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class SeveralPages(gpurun.InputError):
    """A TIFF file holds several images, and nothing says which one is meant."""


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How an image file becomes 8-bit pixels."""

    used: depth.Range | None = None
    """Of images with 16 or 32 bits. None scales each by its own range."""
    page: int | None = None
    """Of a TIFF file that has several, counted from 1."""
    is_old: bool = False
    """As in release 0.2.0, for its runs."""

    @classmethod
    def stored_in(cls, state: Mapping[str, Any]) -> "Decoding":
        used = state.get("range")
        return cls(
            used=depth.Range(*used) if used else None,
            page=state.get("page"),
            is_old=Reading.for_predict(state.get("reading")).is_old,
        )


@contextlib.contextmanager
def opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Opens an image without decoding it. A failure to decode inside the block names the file."""
    files.require_file(path)
    try:
        with Image.open(path, formats=finding.formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except gpurun.InputError:
        raise
    except Image.DecompressionBombError as error:
        raise gpurun.InputError(f"{path} is over the limit of {MAX_PIXELS:,} pixels.") from error
    except UnidentifiedImageError as error:
        raise gpurun.InputError(
            f"{path} is not a readable image (damaged, or in an unknown format such as HEIC)."
        ) from error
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


def load(path: Path, resize: gpurun.Resize, decoding: Decoding) -> Array:
    """Decodes an image file, turns it upright and resizes it."""
    with opened(path) as image:
        if decoding.is_old:
            return _load_as_release_0_2(image, resize)
        _turn_to_page(path, image, decoding.page)
        if not depth.is_deep(image):
            return convert(_upright(image, resize), resize)
        values = _deep_values(path, image)
        used = decoding.used or depth.fit_range([values]) or depth.ALL_16_BITS
        scaled = Image.fromarray(depth.to_8_bits(values, used))
        if image.mode == "RGBA":
            scaled.putalpha(image.getchannel("A"))
        return convert(scaled, resize)


def _load_as_release_0_2(image: Image.Image, resize: gpurun.Resize) -> Array:
    """Takes the first page, the high byte of 16 bits, and always a white ground."""
    if image.mode == "F":
        raise ValueError("the run knows no range for floating-point pixels")
    image = _upright(image, resize)
    if depth.is_deep_grey(image):
        image = Image.fromarray(depth.to_8_bits(np.asarray(image), depth.ALL_16_BITS))
    return convert(image, resize, ground="white")


def _upright(image: Image.Image, resize: gpurun.Resize) -> Image.Image:
    # A large JPEG decodes several times faster at a fraction of its size.
    least_side = 2 * max(resize.size)
    image.draft(None, (least_side, least_side))
    ImageOps.exif_transpose(image, in_place=True)
    return image


def deep_values(path: Path, page: int | None) -> Array | None:
    """Returns the values of an image that has more than 8 bits, and None for any other."""
    with opened(path) as image:
        _turn_to_page(path, image, page)
        if not depth.is_deep(image):
            return None
        return _deep_values(path, image)


def _deep_values(path: Path, image: ImageFile.ImageFile) -> Array:
    """Turns an image upright, and returns its values without any transparency."""
    ImageOps.exif_transpose(image, in_place=True)
    if depth.is_deep_grey(image):
        return np.asarray(image)
    with opened(path) as low_bytes:
        low_bytes.seek(image.tell())
        depth.keep_low_bytes(low_bytes)
        ImageOps.exif_transpose(low_bytes, in_place=True)
        values = np.asarray(image).astype(np.uint16) << 8 | np.asarray(low_bytes)
    return np.asarray(values[..., :3])


def _turn_to_page(path: Path, image: Image.Image, page: int | None) -> None:
    """Picks a page of a TIFF file that has several. A smaller copy, as a preview, is no page."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile) or image.n_frames == 1:
        return
    frames = []
    for frame in range(image.n_frames):
        image.seek(frame)
        is_smaller_copy = image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1
        if not is_smaller_copy:
            frames.append(frame)
    if len(frames) <= 1:
        image.seek(max(frames, default=0))
    elif page and page <= len(frames):
        image.seek(frames[page - 1])
    elif page:
        raise SeveralPages(f"{path} has {len(frames)} pages, and dataset.page is {page}.")
    else:
        raise SeveralPages(
            f"{path} has {len(frames)} pages, and only one can be read. Save it as a file of its "
            "own, or train with its number in dataset.page."
        )


def convert(image: Image.Image, resize: gpurun.Resize, ground: str | None = None) -> Array:
    """Resizes an image of 8 bits, and returns its pixels. `ground` fills what is transparent."""
    channels, height, width = shape_of(resize)
    mode = "L" if channels == 1 else "RGB"
    if image.has_transparency_data:
        image = image.convert("RGBA")
        below = Image.new("RGBA", image.size, ground or _ground_for(image, mode))
        image = Image.alpha_composite(below, image)
    image = image.convert(mode)
    if resize.fit == "crop":
        image = _trim_thin_strip(image)
    scaled_height, scaled_width, top, left = resize.geometry(image.height, image.width)
    resampling = Image.Resampling[resize.interpolation.upper()]
    image = image.resize((scaled_width, scaled_height), resampling)
    image = image.crop((left, top, left + width, top + height))
    return np.array(image).reshape(height, width, channels).transpose(2, 0, 1)


def _ground_for(image: Image.Image, mode: str) -> str:
    """Returns white, unless what the RGBA image shows would hardly stand out from that."""
    opacity = np.asarray(image.getchannel("A"))
    if not opacity.any():
        return "white"
    darkest_channel = np.atleast_3d(np.asarray(image.convert(mode))).min(axis=2)
    if np.average(darkest_channel, weights=opacity.astype(np.float32)) > _NEARLY_WHITE:
        return "black"
    return "white"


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
    return {
        "shape": list(images.shape[1:]),
        "image": True,
        "light_on_dark": light_on_dark,
        "reading": Reading().as_json(),
    }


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
