"""The texts and pictures that callbacks log: a file each, named by its step and its name."""

import io
import itertools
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
_GAP = 2


class Logged(NamedTuple):
    step: int
    name: str
    number: int
    """Counts those that share the step and the name."""
    path: Path


def check_name(name: object) -> None:
    if not (isinstance(name, str) and name and name.isprintable()):
        raise InputError(f"{name!r:.60} is no name to log under: give a line of text")
    if len(quote(name, safe="")) > _LONGEST_QUOTED_NAME:
        raise InputError(f"{name!r:.60} is too long a name to log under")


def write(folder: RunFolder, step: int, items: Iterable[tuple[str, "str | Tensor"]]) -> None:
    contents: dict[str, bytes] = {}
    for name, item in items:
        stem = f"{_FOLDER}/{step:08}-{quote(name, safe='')}"
        ending = "txt" if isinstance(item, str) else "png"
        repeats = (f"{stem}+{number}.{ending}" for number in itertools.count(2))
        # Some file systems take names that differ in case for one.
        taken = set(map(str.casefold, contents))
        free = next(
            file
            for file in itertools.chain([f"{stem}.{ending}"], repeats)
            if file.casefold() not in taken and not (folder.path / file).exists()
        )
        contents[free] = item.encode(errors="replace") if isinstance(item, str) else png(item)
    folder.write_files(contents)


def listing(folder: RunFolder) -> list[Logged]:
    """In the order of the steps. A link is left out: it could lead to any file."""
    root = folder.path / _FOLDER
    paths = [] if root.is_symlink() else [p for p in root.glob("*") if not p.is_symlink()]
    return sorted(
        Logged(int(found[1]), unquote(found[2]), int(found[3] or 1), path)
        for path in paths
        if (found := _FILE_NAME.fullmatch(path.name)) and path.is_file()
    )


def cut(folder: RunFolder, last_step: int) -> None:
    """Forget what came after a checkpoint, since it will be logged again."""
    for logged in listing(folder):
        if logged.step > last_step:
            saving.remove(logged.path)


def as_pixels(images: "Tensor") -> "Tensor":
    """uint8. Other numbers span 0 to 1, or more where they reach outside that."""
    import torch

    if images.dtype == torch.uint8:
        return images
    images = images.float().nan_to_num(posinf=1, neginf=0)
    low, high = min(0.0, float(images.min())), max(1.0, float(images.max()))
    return ((images - low) / (high - low) * 255).round().byte()


def png(images: "Tensor", largest_side: int | None = None) -> bytes:
    """A batch of uint8 images as one picture, in a grid that is about square."""
    from PIL import Image

    count, channels, height, width = images.shape
    columns = min(count, math.ceil(math.sqrt(count * height / width)))
    across, down = width + _GAP, height + _GAP
    size = columns * across - _GAP, math.ceil(count / columns) * down - _GAP
    picture = Image.new("L" if channels == 1 else "RGB", size, "grey")
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        tile = Image.fromarray(image.permute(1, 2, 0).squeeze(2).contiguous().numpy())
        picture.paste(tile, (column * across, row * down))
    if largest_side:
        picture.thumbnail((largest_side, largest_side))
    picture.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
