"""Draws one run's curves as a matplotlib Figure, for `Result.plot`."""

import io
import math

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpurun.contract.errors import InputError
from gpurun.store import history
from gpurun.store.folder import RunFolder
from gpurun.store.records import is_by_steps
from gpurun.views.report import curves, drawing, series

_COLOURS = {"train": "C0", "validation": "C1", "test": "C2"}
_MOST_COLUMNS = 3


class _NotebookFigure(Figure):
    """A Figure that a notebook always draws. A plain one needs pyplot to have been used."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def curves_of(folder: RunFolder) -> Figure:
    """Returns a figure with the report's curves of this run, in a grid."""
    record = folder.record()
    lines = history.lines(folder.history_file)
    run_series = series.read(lines, is_by_steps(record.experiment), record.metrics)
    plots = curves.plots([run_series])
    if not plots:
        raise InputError(f"{record.id} has logged no step, so there is nothing to plot")
    rows = math.ceil(len(plots) / _MOST_COLUMNS)
    columns = math.ceil(len(plots) / rows)
    with mpl.rc_context(drawing.PLAIN_STYLE):
        figure = _NotebookFigure((4.2 * columns, 3.2 * rows), layout="constrained")
        for place, plot in enumerate(plots, 1):
            _draw_panel(plot, figure.add_subplot(rows, columns, place))
    return figure


def _draw_panel(plot: curves.Plot, axes: Axes) -> None:
    """Draws a plot with a colour for each split, where the report has one for each run."""
    plot.draw(axes)
    for line in axes.lines:
        line.set(color=_COLOURS[str(line.get_label())], linestyle="-")
    axes.set_title(plot.title)
    axes.grid(axis="y", alpha=0.3)
    if plot.splits:
        axes.legend(frameon=False)
