"""Shows where a regression goes wrong, from a run's evaluation.json."""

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
_MAX_WORST_ROWS = 12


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
