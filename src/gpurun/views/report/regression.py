"""Where a regression goes wrong: evaluation.json, checked and made ready to show."""

from functools import partial
from pathlib import Path
from typing import Annotated

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator
from pydantic import Field

from gpurun.store.records import Json, Record, Whole
from gpurun.views.report import drawing

_Number = Annotated[float, Field(gt=-drawing.LARGEST, lt=drawing.LARGEST)]
_Point = Annotated[list[_Number], Field(min_length=2, max_length=2)]
"""The true value and the predicted one."""
_LISTED = 12


class _Row(Record):
    row: Whole
    line: Whole | None
    point: _Point


class _Output(Record):
    name: str
    points: list[_Point] = Field(min_length=1, max_length=5000)
    worst: list[_Row] = Field(min_length=1)


class _Regression(Record):
    split: str
    rows: Whole
    outputs: list[_Output] = Field(max_length=12)


def outputs(stored: Json, path: Path) -> list[Json]:
    part = _Regression.checked(stored, path)
    return [
        {
            "name": output.name,
            "split": part.split,
            "rows": part.rows,
            "plotted": len(output.points),
            "svg": drawing.svg(partial(_draw, output), height=4.2),
            "worst": output.worst[:_LISTED],
        }
        for output in part.outputs
    ]


def _draw(output: _Output, axes: Axes) -> None:
    ends = [end(value for point in output.points for value in point) for end in (min, max)]
    axes.plot(ends, ends, color=drawing.MUTED, linewidth=0.8)
    worst = [row.point for row in output.worst[:_LISTED]]
    for points, hue, alpha in ((output.points, 0, 0.45), (worst, 1, 1)):
        true, predicted = zip(*points, strict=True)
        axes.plot(true, predicted, "o", markersize=4, mew=0, color=drawing.hue(hue), alpha=alpha)
    axes.set(xlabel="true", ylabel="predicted")
    axes.grid()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
