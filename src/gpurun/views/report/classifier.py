"""Where a classifier goes wrong: evaluation.json, checked and made ready to show."""

import base64
import io
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from PIL import Image

from gpurun.contract.errors import InputError
from gpurun.store import files
from gpurun.store.folder import Record
from gpurun.views.report import drawing

_SHAPE = {
    "split": str,
    "classes": [str],
    "confusion?": [[int]],
    "mistakes?": [
        {"row": int, "target": int, "prediction": int, "confidence": int | float, "png": str}
    ],
}
_MAX_CLASSES = 1000
_MAX_TABULATED_CLASSES = 16
_PAIRS = 12
_MAX_MISTAKES = 48
_MAX_SIDE = 512


def confusion(part: Record, path: Path) -> dict[str, Any] | None:
    files.check_shape(part, {key: _SHAPE[key] for key in _SHAPE if key != "mistakes?"}, path)
    if "confusion" not in part:
        return None
    classes, counts = part["classes"], part["confusion"]
    if not 0 < len(classes) <= _MAX_CLASSES or any(
        len(row) != len(classes) for row in (counts, *counts)
    ):
        raise InputError(f"{path} is damaged: the confusion matrix does not fit the classes")
    if not all(0 <= count < 2**48 for row in counts for count in row):
        raise InputError(f"{path} is damaged: the confusion matrix holds an impossible count")
    matrix = np.array(counts, dtype=np.int64)
    is_right = np.eye(len(classes), dtype=bool)
    wrong = np.where(is_right, 0, matrix)
    # Errors get their own scale: on the diagonal's, a good model's would all be invisible.
    shades = np.where(is_right, matrix / matrix.sum(1).clip(1), wrong / max(1, wrong.max()))
    found = {"split": part["split"], "wrong": int(wrong.sum()), "rows": int(matrix.sum())}
    if len(classes) <= _MAX_TABULATED_CLASSES:
        return found | {"classes": classes, "counts": counts, "shades": shades.tolist()}
    worst = (divmod(int(i), len(classes)) for i in np.argsort(-wrong, None, "stable")[:_PAIRS])
    return found | {
        "svg": drawing.svg(partial(_draw, shades), height=4.7),
        "pairs": [(t, classes[t], p, classes[p], counts[t][p]) for t, p in worst if wrong[t, p]],
    }


def _draw(shades: Any, axes: Axes) -> None:
    is_right = np.eye(len(shades))[..., None]
    colors = np.where(is_right, (0.23, 0.51, 0.87), (0.91, 0.45, 0.16))
    axes.imshow(np.dstack([colors, shades]), interpolation="none")
    axes.set(xlabel="predicted class", ylabel="true class")
    axes.locator_params(integer=True)
    axes.spines[:].set_visible(True)


def mistakes(part: Record, path: Path) -> list[dict[str, Any]]:
    files.check_shape(part, {key: _SHAPE[key] for key in _SHAPE if key != "confusion?"}, path)
    classes, listed = part["classes"], part.get("mistakes", [])[:_MAX_MISTAKES]
    if not all(0 <= m[key] < len(classes) for m in listed for key in ("target", "prediction")):
        raise InputError(f"{path} is damaged: a mistake names a class that is not listed")
    if not all(0 <= m["confidence"] <= 1 for m in listed):
        raise InputError(f"{path} is damaged: a confidence is not between 0 and 1")
    return [
        {
            "row": m["row"],
            "target": classes[m["target"]],
            "prediction": classes[m["prediction"]],
            "confidence": m["confidence"],
            "uri": _data_uri(m["png"], path),
        }
        for m in listed
    ]


def _data_uri(encoded: str, path: Path) -> str:
    """Encoded anew, so that nothing but pixels reaches the page."""
    try:
        raw = io.BytesIO(base64.b64decode(encoded, validate=True))
        with warnings.catch_warnings(action="ignore"), Image.open(raw, formats=["PNG"]) as image:
            if max(image.size) > _MAX_SIDE:
                raise ValueError
            pixels = np.asarray(image.convert("L" if image.mode == "L" else "RGB"))
    except Exception as error:  # Pillow raises many kinds on a damaged file
        raise InputError(f"{path} is damaged: a picture is not a small PNG") from error
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
