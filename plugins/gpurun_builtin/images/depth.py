"""Scales images of 16 or 32 bits to 8, by the range of values that they use."""

import math
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile

from gpurun_builtin.common.types import Array

_COLOUR_OF_16_BITS = re.compile(r"(RGB[AX]?;16)([BLN])")
_SHARE_OF_ODD_IMAGES = 0.05
_MOST_WIDTHS_BEYOND = 2
_WIDTHS_TO_A_FILL = 2


class Range(NamedTuple):
    """The values that become black and white."""

    low: float
    high: float


ALL_16_BITS = Range(0, 2**16)


def is_deep(image: Image.Image) -> bool:
    """Whether an image that is not yet decoded has more than 8 bits a channel.

    Raises ValueError for a kind of those that Pillow would decode wrongly.
    """
    if image.format not in ("PNG", "TIFF"):
        return is_deep_grey(image)
    if _has_raw_deep_planes(image):
        raise ValueError("Pillow garbles 16-bit colours in separate planes: save them interleaved")
    return is_deep_grey(image) or _is_deep_colour(image)


def _has_raw_deep_planes(image: Image.Image) -> bool:
    tags = getattr(image, "tag_v2", {})
    has_planes = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    is_raw = image.info.get("compression") == "raw"
    return has_planes and is_raw and max(tags.get(ExifTags.Base.BitsPerSample, [1])) > 8


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _is_deep_colour(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", None) or ()
    return any(_COLOUR_OF_16_BITS.match(_raw_mode(tile)) for tile in tiles)


def _raw_mode(tile: ImageFile._Tile) -> str:
    if isinstance(tile.args, tuple) and tile.args:
        return str(tile.args[0])
    return str(tile.args)


def keep_low_bytes(image: ImageFile.ImageFile) -> None:
    """Makes Pillow decode the low bytes of a 16-bit colour image, in place of the high ones.

    It has no mode that holds both, so it is told that they are in the other order.
    """
    others = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    for place, tile in enumerate(image.tile):
        mode = _COLOUR_OF_16_BITS.sub(lambda found: found[1] + others[found[2]], _raw_mode(tile))
        args = (mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode
        image.tile[place] = tile._replace(args=args)


def fit_range(images: Iterable[Array]) -> Range | None:
    """Returns the range that some images use, or None if there are none.

    It holds all of their values, unless a few images or lone pixels lie far beyond the others.
    """
    extremes = [_extremes(values) for values in images if np.isfinite(values).any()]
    if not extremes:
        return None
    lowest, low, high, highest = np.array(extremes).T
    usual_low = float(np.quantile(low, _SHARE_OF_ODD_IMAGES, method="higher"))
    usual_high = float(np.quantile(high, 1 - _SHARE_OF_ODD_IMAGES, method="lower"))
    margin = math.inf
    if usual_high > usual_low:
        margin = _MOST_WIDTHS_BEYOND * (usual_high - usual_low)
    return _rounded(max(lowest.min(), usual_low - margin), min(highest.max(), usual_high + margin))


def _extremes(values: Array) -> tuple[float, float, float, float]:
    """Returns the least value, the least and greatest that 2 x 2 pixels reach, and the greatest."""
    is_data = np.isfinite(values)
    is_data &= ~_is_fill(values, values[is_data])
    if not is_data.all():
        values = np.where(is_data, values, np.median(values[is_data]))
    corners = [values]
    if min(values.shape[:2]) > 1:
        corners = [values[1:, 1:], values[1:, :-1], values[:-1, 1:], values[:-1, :-1]]
    low = np.max(corners, axis=0).min()
    high = np.min(corners, axis=0).max()
    return float(values.min()), float(low), float(high), float(values.max())


def _is_fill(values: Array, finite: Array) -> Array:
    """Marks a negative value such as -9999, if it lies so far off that it means "no data"."""
    lowest = float(finite.min())
    if lowest < 0:
        others = finite[finite > lowest].astype(np.float64)
        if len(others) and 0 < _WIDTHS_TO_A_FILL * np.ptp(others) < others.min() - lowest:
            return np.asarray(values == lowest)
    return np.zeros(values.shape, bool)


def _rounded(low: float, high: float) -> Range:
    """Widens a range to multiples of a power of two.

    So 0 to 219 is read as 8 bits and 0 to 4,000 as 12, and another sample gives the same range.
    """
    if high <= low:
        return ALL_16_BITS
    step = 2.0 ** math.floor(math.log2(high - low))
    return Range(math.floor(low / step) * step, math.ceil(high / step) * step)


def to_8_bits(values: Array, used: Range) -> Array:
    """Scales the values, and clips those beyond the range. NaN becomes black."""
    scaled = (values.astype(np.float64) - used.low) * (256 / (used.high - used.low))
    return np.asarray(np.nan_to_num(scaled).clip(0, 255), np.uint8)
