"""Prepares the texts and pictures that callbacks logged for the report."""

import base64
import io
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gpurun.store import files, media
from gpurun.store.folder import RunFolder
from gpurun.store.records import Json

_MAX_NAMES = 12
_MAX_STEPS = 6
_MAX_ITEMS_A_STEP = 4
_MAX_CHARACTERS = 4000
_MAX_PIXELS = 50_000_000
_SHOWN_SIDE = 768


def series(folder: RunFolder) -> tuple[list[Json], int]:
    """Returns a few steps' items for each logged name, and how many files are not shown."""
    all_logged = media.listing(folder)
    by_name: dict[str, dict[int, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for logged in all_logged:
        by_name[logged.name][logged.step].append(logged.path)
    sections = []
    not_shown = len(all_logged)
    for name in list(by_name)[:_MAX_NAMES]:
        entries = _entries(by_name[name])
        sections.append({"name": name, "entries": entries})
        not_shown -= len(entries)
    return sections, not_shown


def _entries(paths_by_step: dict[int, list[Path]]) -> list[Json]:
    """Reads the items of a few steps, evenly spread from the first to the last."""
    steps = list(paths_by_step)
    indices = np.linspace(0, len(steps) - 1, min(len(steps), _MAX_STEPS)).round()
    entries = []
    for index in indices:
        step = steps[int(index)]
        for path in paths_by_step[step][:_MAX_ITEMS_A_STEP]:
            if path.suffix == ".png":
                entries.append({"step": step, "uri": data_uri(path, path, _MAX_PIXELS)})
            else:
                entries.append({"step": step, "text": _read_text(path)})
    return entries


def _read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            text = file.read(_MAX_CHARACTERS + 1).expandtabs(4)
    except OSError as error:
        raise files.unreadable(path, error.strerror) from error
    if len(text) > _MAX_CHARACTERS:
        return f"{text[:_MAX_CHARACTERS]}…"
    return text


def data_uri(png: Path | str, stored_in: Path, max_pixels: int) -> str:
    """Returns a PNG file, or a PNG in base64, as a URI for the page.

    The picture is encoded anew, so that nothing but pixels reaches the page. An error names the
    file that it is `stored_in`.
    """
    try:
        pixels = _read_pixels(png, max_pixels)
    except Exception as error:  # Pillow raises many kinds on a damaged file
        raise files.damaged(stored_in, "a picture is not a small PNG") from error
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _as_file(png: Path | str) -> Path | io.BytesIO:
    if isinstance(png, Path):
        return png
    return io.BytesIO(base64.b64decode(png, validate=True))


def _read_pixels(png: Path | str, max_pixels: int) -> NDArray[np.uint8]:
    """Decodes a picture as grey or RGB, scaled down to the size that the page shows."""
    source = _as_file(png)
    with warnings.catch_warnings(action="ignore"), Image.open(source, formats=["PNG"]) as image:
        if image.width * image.height > max_pixels:
            raise ValueError("it has too many pixels")
        image.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE))
        mode = "L" if image.mode == "L" else "RGB"
        return np.asarray(image.convert(mode))
