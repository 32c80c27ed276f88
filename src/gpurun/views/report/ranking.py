"""Prepares a sweep's part of the report: its settings, best first, with means and intervals."""

import re
from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gpurun.store.records import Group, Json, SweepRecord
from gpurun.views import sweeps, text
from gpurun.views.report import drawing

_MAX_PLOTTED = 20
_MAX_LABEL = 56


def section(record: SweepRecord) -> Json:
    """Returns the sweep's record, with the table's rows and the plot that its template needs."""
    rows = [_row(group, rank) for rank, group in enumerate(record.groups, 1)]
    plotted = [row for row in rows if _is_plottable(row)][:_MAX_PLOTTED]
    svg = None
    if plotted:
        svg = drawing.svg(partial(_draw, plotted), height=0.5 + 0.52 * len(plotted))
    unit = "fold" if record.has_folds else "seed"
    return record.as_json() | {
        "rows": rows,
        "unit": unit,
        "plotted": len(plotted),
        "svg": svg,
        "counts": sweeps.status_counts(record),
    }


def _row(group: Group, rank: int) -> Json:
    label = text.settings(group.settings) or "as in the file"
    # A line may end after a space or "=", and never inside a number.
    words = re.split(r"(?<=[ =])", label)
    return group.as_json() | {"rank": rank, "label": label, "words": words}


def _is_plottable(row: Json) -> bool:
    numbers = [row["mean"], *row["values"], *(row["interval"] or ())]
    return all(number is not None and abs(number) < drawing.LARGEST for number in numbers)


def _draw(rows: list[Json], axes: Axes) -> None:
    for y, row in enumerate(rows):
        _draw_label(row, y, axes)
        _draw_results(row, y, axes)
    axes.set(ylim=(len(rows) - 0.55, -0.6), yticks=[])
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(axis="x")


def _draw_label(row: Json, y: int, axes: Axes) -> None:
    label = text.printable(f"{row['rank']}. {row['label']}").replace("\n", " ")
    if len(label) > _MAX_LABEL:
        label = f"{label[: _MAX_LABEL - 1]}…"
    axes.text(0, y - 0.25, label, transform=axes.get_yaxis_transform(), in_layout=False)


def _draw_results(row: Json, y: int, axes: Axes) -> None:
    """Draws a bar for the interval, a diamond for the mean and a dot for each seed."""
    color = drawing.MUTED
    if row["rank"] == 1:
        color = drawing.hue(0)
    if row["interval"]:
        axes.plot(list(map(float, row["interval"])), [y, y], color=color, linewidth=2)
    axes.plot(float(row["mean"]), y, "D", color=color, markersize=6)
    values = sorted(map(float, row["values"]))
    # Staggered, so that seeds with equal results stay apart.
    heights = [y + 0.17 + 0.06 * (index % 3) for index in range(len(values))]
    axes.plot(values, heights, "o", color=color, markersize=3.5, markeredgewidth=0, alpha=0.6)
