"""Plots the loss, the metrics and the learning rate over training, overlaid across runs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter

from gpurun.views.report import drawing
from gpurun.views.report.series import Points, Series

_TITLES = {"r2": "R²"}
_DASHES = {"train": ":", "validation": "--", "test": "-", "": "-"}
_MAX_LINES_TOGETHER = 6
MAX_MARKED_POINTS = 20
_LOG_FROM_RATIO = 100  # from here on, a log axis has two labelled ticks or more


class _Line(NamedTuple):
    run: int
    """The run's place in the report, which gives the colour."""
    split: str
    points: Points


class Plot(NamedTuple):
    """One panel of curves, which can be drawn on any axes."""

    title: str
    splits: list[str]
    """Those that are told apart by their dashes."""
    draw: Callable[[Axes], None]

    @property
    def svg(self) -> Markup:
        return drawing.svg(self.draw)


def plots(runs: Sequence[Series | None]) -> list[Plot]:
    """Returns the plots of each metric, and of each learning rate that changes."""
    by_run = {run: series for run, series in enumerate(runs) if series}
    # Epochs compare fairly across batch sizes, but only a run that ended one knows their length.
    unit = "step"
    if all(series.epoch_length for series in by_run.values()):
        unit = "epoch"
        by_run = {run: in_epochs(series) for run, series in by_run.items()}
    return _metric_plots(by_run, unit) + _rate_plots(by_run, unit)


def in_epochs(series: Series) -> Series:
    def rescaled(points: Points) -> Points:
        return [(step / series.epoch_length, value) for step, value in points]

    return series._replace(
        points={key: rescaled(points) for key, points in series.points.items()},
        rates={optimizer: rescaled(points) for optimizer, points in series.rates.items()},
    )


def _metric_plots(by_run: dict[int, Series], unit: str) -> list[Plot]:
    """Returns a plot for each metric, or for each metric and split if one would be crowded."""
    lines_by_metric: dict[str, list[_Line]] = {}
    for run, series in by_run.items():
        for (split, metric), points in series.points.items():
            lines = lines_by_metric.setdefault(metric, [])
            if points:
                lines.append(_Line(run, split, points))
    is_crowded = any(len(lines) > _MAX_LINES_TOGETHER for lines in lines_by_metric.values())
    metric_plots = []
    for metric, lines in lines_by_metric.items():
        groups = [lines]
        if is_crowded:
            groups = [_lines_of(split, lines) for split in _DASHES]
        metric_plots += [_metric_plot(metric, group, unit) for group in groups if group]
    return metric_plots


def _lines_of(split: str, lines: list[_Line]) -> list[_Line]:
    return [line for line in lines if line.split == split]


def _metric_plot(metric: str, lines: list[_Line], unit: str) -> Plot:
    splits = [split for split in _DASHES if _lines_of(split, lines)]
    title = _TITLES.get(metric, metric.replace("_", " "))
    is_dashed = len(splits) > 1
    if not is_dashed:
        title = f"{splits[0]} {title}".lstrip()
        splits = []
    is_log = suits_log_axis(metric, _values_in(lines))
    if is_log:
        title += ", log scale"
    draw = partial(_draw, lines, metric=metric, unit=unit, is_dashed=is_dashed, is_log=is_log)
    return Plot(title, splits, draw)


def _rate_plots(by_run: dict[int, Series], unit: str) -> list[Plot]:
    lines_by_optimizer: dict[str, list[_Line]] = {}
    for run, series in by_run.items():
        for optimizer, points in series.rates.items():
            lines = lines_by_optimizer.setdefault(optimizer, [])
            if points:
                lines.append(_Line(run, "train", points))
    rate_plots = []
    for optimizer, lines in lines_by_optimizer.items():
        # One rate throughout is among the settings already.
        if len(set(_values_in(lines))) <= 1:
            continue
        title = "learning rate"
        if optimizer:
            title += f" of {optimizer}"
        draw = partial(_draw, lines, metric="lr", unit=unit, is_dashed=False, is_log=False)
        rate_plots.append(Plot(title, [], draw))
    return rate_plots


def _values_in(lines: list[_Line]) -> list[float]:
    values = []
    for line in lines:
        values += [value for _, value in line.points]
    return values


def suits_log_axis(metric: str, values: Sequence[float]) -> bool:
    """Tells whether an error's values, zeros aside, are positive and spread over decades."""
    if metric not in ("loss", "perplexity", "mae", "rmse"):
        return False
    values = [value for value in values if value]
    return bool(values) and 0 < min(values) * _LOG_FROM_RATIO < max(values)


def _draw(
    lines: list[_Line], axes: Axes, *, metric: str, unit: str, is_dashed: bool, is_log: bool
) -> None:
    for line in lines:
        _draw_line(line, axes, is_dashed)
    set_axes(axes, metric, unit, is_log)


def set_axes(axes: Axes, metric: str, unit: str, is_log: bool) -> None:
    """Scales and labels the axes of a metric over epochs or steps."""
    set_y_axis(axes, metric, is_log)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.12g}")
    axes.set_xlabel(unit)
    axes.grid(axis="y")


def _draw_line(line: _Line, axes: Axes, is_dashed: bool) -> None:
    """Draws a curve, with dots on a lone point or on a few evaluations."""
    marker = ""
    marker_size = 2.5
    if len(line.points) == 1:
        marker = "o"
        marker_size = 5
    elif line.split != "train" and len(line.points) <= MAX_MARKED_POINTS:
        marker = "o"
    dashes = _DASHES[line.split] if is_dashed else "-"
    positions, values = zip(*line.points, strict=True)
    axes.plot(
        positions,
        values,
        label=line.split,
        color=drawing.hue(line.run),
        linestyle=dashes,
        linewidth=1.5,
        marker=marker,
        markersize=marker_size,
    )


def set_y_axis(axes: Axes, metric: str, is_log: bool) -> None:
    if is_log:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(axis="y", which="minor", alpha=0.4)
    elif metric == "accuracy":
        low, high = axes.get_ylim()
        if low < 1:
            # The axis ends just above 100%.
            axes.set_ylim(top=min(high, 1 + (1 - low) / 30))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(lambda y, _: f"{100 * y:g}%")
    elif metric == "lr":
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter("{x:g}")
