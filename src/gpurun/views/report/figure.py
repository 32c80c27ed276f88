"""One run's curves as a matplotlib Figure."""

import io
import math

import matplotlib as mpl
from matplotlib.figure import Figure

from gpurun.contract.errors import InputError
from gpurun.store import history
from gpurun.store.folder import RunFolder
from gpurun.store.records import is_by_steps
from gpurun.views.report import curves, drawing, series

_COLOURS = {"train": "C0", "validation": "C1", "test": "C2"}
_MOST_COLUMNS = 3


class _Shown(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook draws a plain Figure only once pyplot has been used."""
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def curves_of(folder: RunFolder) -> Figure:
    record = folder.record()
    lines = history.lines(folder.history_file)
    plots = curves.plots([series.read(lines, is_by_steps(record.experiment), record.metrics)])
    if not plots:
        raise InputError(f"{record.id} has logged no step, so there is nothing to plot")
    rows = math.ceil(len(plots) / _MOST_COLUMNS)
    columns = math.ceil(len(plots) / rows)
    with mpl.rc_context(drawing.PLAIN_STYLE):
        figure = _Shown((4.2 * columns, 3.2 * rows), layout="constrained")
        for place, plot in enumerate(plots, 1):
            plot.draw(axes := figure.add_subplot(rows, columns, place))
            for line in axes.lines:
                line.set(color=_COLOURS[str(line.get_label())], linestyle="-")
            axes.set_title(plot.title)
            axes.grid(axis="y", alpha=0.3)
            if plot.splits:
                axes.legend(frameon=False)
    return figure
