"""The texts and pictures that callbacks logged, made ready to show."""

import base64
import io
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from gpurun.contract.errors import InputError
from gpurun.store import media
from gpurun.store.folder import RunFolder
from gpurun.store.records import Json

_MAX_NAMES = 12
_MAX_STEPS = 6
_MAX_ITEMS_A_STEP = 4
_MAX_CHARACTERS = 4000
_MAX_PIXELS = 50_000_000
_SHOWN_SIDE = 768


def series(folder: RunFolder) -> tuple[list[Json], int]:
    """For each name, a few steps from the first to the last; and how many files are not shown."""
    every = media.listing(folder)
    by_name: dict[str, dict[int, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for logged in every:
        by_name[logged.name][logged.step].append(logged.path)
    shown = []
    for name, by_step in list(by_name.items())[:_MAX_NAMES]:
        steps = list(by_step)
        places = np.linspace(0, len(steps) - 1, min(len(steps), _MAX_STEPS)).round()
        items = [
            {"step": step} | _content(path)
            for step in (steps[int(place)] for place in places)
            for path in by_step[step][:_MAX_ITEMS_A_STEP]
        ]
        shown.append({"name": name, "entries": items})
    return shown, len(every) - sum(len(each["entries"]) for each in shown)


def _content(path: Path) -> Json:
    if path.suffix == ".png":
        return {"uri": data_uri(lambda: path, path, _MAX_PIXELS)}
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            text = file.read(_MAX_CHARACTERS + 1).expandtabs(4)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    return {"text": text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}…"}


def data_uri(source: Callable[[], Path | IO[bytes]], path: Path, max_pixels: int) -> str:
    """Encoded anew, so that nothing but pixels reaches the page. `path` is named in an error."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(source(), "r", ["PNG"]) as image:
            if image.width * image.height > max_pixels:
                raise ValueError
            image.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE))
            pixels = np.asarray(image.convert("L" if image.mode == "L" else "RGB"))
    except Exception as error:  # Pillow raises many kinds on a damaged file
        raise InputError(f"{path} is damaged: a picture is not a small PNG") from error
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
