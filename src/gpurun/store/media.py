"""Stores the texts and pictures that callbacks log: a file each, named by step and name."""

import io
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, unquote

from gpurun.contract.errors import InputError
from gpurun.store import saving
from gpurun.store.folder import RunFolder

if TYPE_CHECKING:
    from torch import Tensor

_FOLDER = "logged"
_FILE_NAME = re.compile(r"([0-9]{1,18})-([^+]+?)(?:\+([0-9]{1,9}))?\.(txt|png)")
_LONGEST_QUOTED_NAME = 200
_GAP_PIXELS = 2


class Logged(NamedTuple):
    """A stored text or picture."""

    step: int
    name: str
    number: int
    """Counts those that share the step and the name."""
    path: Path


def check_name(name: object) -> None:
    """Refuses a name that could not be part of a file's name."""
    if not (isinstance(name, str) and name and name.isprintable()):
        raise InputError(f"{name!r:.60} is no name to log under: give a line of text")
    if len(quote(name, safe="")) > _LONGEST_QUOTED_NAME:
        raise InputError(f"{name!r:.60} is too long a name to log under")


def write(folder: RunFolder, step: int, items: Iterable[tuple[str, "str | Tensor"]]) -> None:
    """Stores one step's items, each of which is a name with a text or a batch of uint8 images."""
    contents: dict[str, bytes] = {}
    for name, item in items:
        stem = f"{_FOLDER}/{step:08}-{quote(name, safe='')}"
        if isinstance(item, str):
            suffix = ".txt"
            content = item.encode(errors="replace")
        else:
            suffix = ".png"
            content = png(item)
        file_name = _free_name(folder, stem=stem, suffix=suffix, pending=contents)
        contents[file_name] = content
    folder.write_files(contents)


def _free_name(folder: RunFolder, *, stem: str, suffix: str, pending: Iterable[str]) -> str:
    """Returns the first of stem, stem+2, stem+3... that is neither on disk nor `pending`."""
    # Some file systems take names that differ in case for one.
    taken = {name.casefold() for name in pending}
    name = f"{stem}{suffix}"
    number = 1
    while name.casefold() in taken or (folder.path / name).exists():
        number += 1
        name = f"{stem}+{number}{suffix}"
    return name


def listing(folder: RunFolder) -> list[Logged]:
    """Lists what was logged, by step. A link is left out, since it could lead to any file."""
    root = folder.path / _FOLDER
    if root.is_symlink():
        return []
    logged = []
    for path in root.glob("*"):
        match = _FILE_NAME.fullmatch(path.name)
        if match and not path.is_symlink() and path.is_file():
            step, quoted_name, number, _ = match.groups()
            logged.append(Logged(int(step), unquote(quoted_name), int(number or 1), path))
    return sorted(logged)


def cut(folder: RunFolder, last_step: int) -> None:
    """Removes what was logged after a checkpoint, since it will be logged again."""
    for logged in listing(folder):
        if logged.step > last_step:
            saving.remove(logged.path)


def as_pixels(images: "Tensor") -> "Tensor":
    """Converts images to uint8. Other types span 0 to 1, or more if they reach outside that."""
    import torch

    if images.dtype == torch.uint8:
        return images
    images = images.float().nan_to_num(posinf=1, neginf=0)
    low = min(0.0, float(images.min()))
    high = max(1.0, float(images.max()))
    return ((images - low) / (high - low) * 255).round().byte()


def png(images: "Tensor", largest_side: int | None = None) -> bytes:
    """Encodes a batch of uint8 images as one picture, in a grid that is about square."""
    from PIL import Image

    count, channels, height, width = images.shape
    columns = min(count, math.ceil(math.sqrt(count * height / width)))
    rows = math.ceil(count / columns)
    cell_width = width + _GAP_PIXELS
    cell_height = height + _GAP_PIXELS
    size = (columns * cell_width - _GAP_PIXELS, rows * cell_height - _GAP_PIXELS)
    mode = "L" if channels == 1 else "RGB"
    picture = Image.new(mode, size, "grey")
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        pixels = image.permute(1, 2, 0).squeeze(2).contiguous().numpy()
        picture.paste(Image.fromarray(pixels), (column * cell_width, row * cell_height))
    if largest_side:
        picture.thumbnail((largest_side, largest_side))
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return buffer.getvalue()
