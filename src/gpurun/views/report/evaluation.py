"""Shows where a classifier or a regression goes wrong, from a run's evaluation.json."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator
from numpy.typing import NDArray
from pydantic import Field

from gpurun.store import files
from gpurun.store.records import Json, Record, Whole
from gpurun.views.report import drawing
from gpurun.views.report.logged import data_uri

_MAX_CLASSES = 1000
_MAX_TABULATED_CLASSES = 16
_MAX_LISTED_CLASSES = 1000
_MAX_PAIRS = 12
_MAX_MISTAKES = 48
_MAX_SIDE = 512
_MAX_WORST_ROWS = 12
_BLUE = (0.23, 0.51, 0.87)
_ORANGE = (0.91, 0.45, 0.16)

_Number = Annotated[float, Field(gt=-drawing.LARGEST, lt=drawing.LARGEST)]
_Point = Annotated[list[_Number], Field(min_length=2, max_length=2)]
"""The true value and the predicted one."""
_Count = Annotated[int, Field(ge=0, lt=2**48)]


class _Confusion(Record):
    split: str
    classes: list[str] = Field(min_length=1)
    confusion: list[list[_Count]] | None = None


class _Counts(Record):
    """For each class: its rows, the answers that name it, and the right ones among those."""

    support: list[_Count]
    predicted: list[_Count]
    hits: list[_Count]


class _ByClass(Record):
    split: str
    classes: list[str]
    by_class: _Counts | None = None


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


class _WorstRow(Record):
    row: Whole
    line: Whole | None
    point: _Point


class _Output(Record):
    name: str
    points: list[_Point] = Field(min_length=1, max_length=5000)
    worst: list[_WorstRow] = Field(min_length=1)


class _Regression(Record):
    split: str
    rows: Whole
    outputs: list[_Output] = Field(max_length=12)


def confusion(stored: Json, path: Path) -> Json | None:
    """Prepares the confusion matrix: a table for a few classes, and otherwise a picture.

    It returns None if the run stored no matrix.
    """
    part = _Confusion.checked(stored, path)
    classes = part.classes
    counts = part.confusion
    if counts is None:
        return None
    side_lengths = {len(counts), *map(len, counts)}
    if len(classes) > _MAX_CLASSES or side_lengths != {len(classes)}:
        raise files.damaged(path, "the confusion matrix does not fit the classes")
    matrix = np.array(counts, dtype=np.int64)
    is_right = np.eye(len(classes), dtype=bool)
    wrong = np.where(is_right, 0, matrix)
    # Errors get their own scale: on the diagonal's, a good model's would all be invisible.
    right_shades = matrix / matrix.sum(1).clip(1)
    wrong_shades = wrong / max(1, wrong.max())
    shades = np.where(is_right, right_shades, wrong_shades)
    totals: Json = {"split": part.split, "wrong": int(wrong.sum()), "rows": int(matrix.sum())}
    totals["counts"] = counts
    if len(classes) <= _MAX_TABULATED_CLASSES:
        return totals | {"classes": classes, "shades": shades.tolist()}
    svg = drawing.svg(partial(_draw_matrix, shades), height=4.7)
    return totals | {"svg": svg, "pairs": _most_confused(wrong, classes)}


def _most_confused(wrong: NDArray[np.int64], classes: list[str]) -> list[tuple[Any, ...]]:
    """Lists the commonest errors: the true class's number and name, the guess's, and a count."""
    pairs = []
    for flat_index in np.argsort(-wrong, axis=None, kind="stable")[:_MAX_PAIRS]:
        target, guess = divmod(int(flat_index), len(classes))
        count = int(wrong[target, guess])
        if count:
            pairs.append((target, classes[target], guess, classes[guess], count))
    return pairs


def _draw_matrix(shades: NDArray[np.float64], axes: Axes) -> None:
    is_right = np.eye(len(shades))[..., None]
    colors = np.where(is_right, _BLUE, _ORANGE)
    axes.imshow(np.dstack([colors, shades]), interpolation="none")
    axes.set(xlabel="predicted class", ylabel="true class")
    axes.locator_params(integer=True)
    axes.spines[:].set_visible(True)


def by_class(stored: Json, path: Path, matrix: Json | None) -> Json | None:
    """Prepares each class's precision and recall. Of many classes, the worst come first.

    A run of 0.2.0 or earlier has only the `matrix` that `confusion` has prepared, or not even that.
    """
    part = _ByClass.checked(stored, path)
    counts = part.by_class
    if not counts and matrix:
        cells = np.array(matrix["counts"])
        counts = _Counts(
            support=cells.sum(1).tolist(),
            predicted=cells.sum(0).tolist(),
            hits=cells.diagonal().tolist(),
        )
    if not counts:
        return None
    if not len(part.classes) >= len(counts.support) == len(counts.predicted) == len(counts.hits):
        raise files.damaged(path, "the counts do not fit the classes")
    columns = zip(part.classes, counts.support, counts.predicted, counts.hits, strict=False)
    rows: list[Json] = [
        {
            "name": name,
            "rows": support,
            "precision": _share(hits, predicted),
            "recall": _share(hits, support),
            "f1": _share(2 * hits, support + predicted),
        }
        for name, support, predicted, hits in columns
        if support or predicted
    ]
    is_sorted = len(rows) > _MAX_TABULATED_CLASSES
    if is_sorted:
        rows.sort(key=lambda row: (row["f1"], -row["rows"]))
    return {
        "split": part.split,
        "rows": rows[:_MAX_LISTED_CLASSES],
        "unfolded": _MAX_TABULATED_CLASSES,
        "is_sorted": is_sorted,
        "cut": max(0, len(rows) - _MAX_LISTED_CLASSES),
        "absent": len(counts.support) - len(rows),
    }


def _share(part: int, whole: int) -> float | None:
    if not whole:
        return None
    return part / whole


def mistakes(stored: Json, path: Path) -> list[Json]:
    """Prepares a classifier's worst mistakes, each with its text, its line or its picture."""
    part = _Mistakes.checked(stored, path)
    listed = part.mistakes[:_MAX_MISTAKES]
    if any(max(mistake.target, mistake.prediction) >= len(part.classes) for mistake in listed):
        raise files.damaged(path, "a mistake names a class that is not listed")
    prepared = []
    for mistake in listed:
        uri = None
        if mistake.text is None and mistake.line is None:
            uri = data_uri(mistake.png, stored_in=path, max_pixels=_MAX_SIDE**2)
        prepared.append(
            {
                "row": mistake.row,
                "target": part.classes[mistake.target],
                "prediction": part.classes[mistake.prediction],
                "confidence": mistake.confidence,
                "text": mistake.text,
                "line": mistake.line,
                "uri": uri,
            }
        )
    return prepared


def outputs(stored: Json, path: Path) -> list[Json]:
    """Prepares each of a regression's outputs: predicted against true, and the worst rows."""
    part = _Regression.checked(stored, path)
    return [
        {
            "name": output.name,
            "split": part.split,
            "rows": part.rows,
            "plotted": len(output.points),
            "svg": drawing.svg(partial(_draw_output, output), height=4.2),
            "worst": output.worst[:_MAX_WORST_ROWS],
        }
        for output in part.outputs
    ]


def _draw_output(output: _Output, axes: Axes) -> None:
    """Draws the rows as dots, round the line on which a perfect model's would lie."""
    lowest = min(map(min, output.points))
    highest = max(map(max, output.points))
    axes.plot([lowest, highest], [lowest, highest], color=drawing.MUTED, linewidth=0.8)
    worst = [row.point for row in output.worst[:_MAX_WORST_ROWS]]
    _draw_dots(output.points, axes, color=drawing.hue(0), alpha=0.45)
    _draw_dots(worst, axes, color=drawing.hue(1), alpha=1)
    axes.set(xlabel="true", ylabel="predicted")
    axes.grid()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))


def _draw_dots(points: list[_Point], axes: Axes, *, color: str, alpha: float) -> None:
    true, predicted = zip(*points, strict=True)
    axes.plot(true, predicted, "o", markersize=4, markeredgewidth=0, color=color, alpha=alpha)
