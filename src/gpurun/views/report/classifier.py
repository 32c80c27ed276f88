"""Where a classifier goes wrong: evaluation.json, checked and made ready to show."""

import base64
import io
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from matplotlib.axes import Axes
from pydantic import Field

from gpurun.contract.errors import InputError
from gpurun.store.records import Json, Record, Whole
from gpurun.views.report import drawing
from gpurun.views.report.logged import data_uri

_MAX_CLASSES = 1000
_MAX_TABULATED_CLASSES = 16
_PAIRS = 12
_MAX_MISTAKES = 48
_MAX_SIDE = 512


class _Confusion(Record):
    split: str
    classes: list[str] = Field(min_length=1)
    confusion: list[list[Annotated[int, Field(ge=0, lt=2**48)]]] | None = None


class _Mistake(Record):
    row: Whole
    target: int = Field(ge=0)
    prediction: int = Field(ge=0)
    confidence: float = Field(ge=0, le=1)
    png: str = ""
    text: str | None = None
    line: Whole | None = None


class _Mistakes(Record):
    classes: list[str]
    mistakes: list[_Mistake] = Field(default=[])


def confusion(stored: Json, path: Path) -> Json | None:
    part = _Confusion.checked(stored, path)
    classes, counts = part.classes, part.confusion
    if counts is None:
        return None
    if len(classes) > _MAX_CLASSES or {len(counts), *map(len, counts)} != {len(classes)}:
        raise InputError(f"{path} is damaged: the confusion matrix does not fit the classes")
    matrix = np.array(counts, dtype=np.int64)
    is_right = np.eye(len(classes), dtype=bool)
    wrong = np.where(is_right, 0, matrix)
    # Errors get their own scale: on the diagonal's, a good model's would all be invisible.
    shades = np.where(is_right, matrix / matrix.sum(1).clip(1), wrong / max(1, wrong.max()))
    found = {"split": part.split, "wrong": int(wrong.sum()), "rows": int(matrix.sum())}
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


def mistakes(stored: Json, path: Path) -> list[Json]:
    part = _Mistakes.checked(stored, path)
    classes, listed = part.classes, part.mistakes[:_MAX_MISTAKES]
    if any(max(each.target, each.prediction) >= len(classes) for each in listed):
        raise InputError(f"{path} is damaged: a mistake names a class that is not listed")
    return [
        {
            "row": each.row,
            "target": classes[each.target],
            "prediction": classes[each.prediction],
            "confidence": each.confidence,
            "text": each.text,
            "line": each.line,
            "uri": each.text is None
            and each.line is None
            and data_uri(partial(_decoded, each.png), path, _MAX_SIDE**2),
        }
        for each in listed
    ]


def _decoded(encoded: str) -> io.BytesIO:
    return io.BytesIO(base64.b64decode(encoded, validate=True))
