"""Plots a sweep's learning curves: each setting's mean over its seeds, in a band of their range."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from gpurun.views.report import curves, drawing, series

_MOST_POINTS = 200

Numbers = NDArray[np.float64]


class Seeds(NamedTuple):
    """One setting's histories, and the metric that it is scored by."""

    metric: str
    histories: list[series.Series]


class Band(NamedTuple):
    """The mean, lowest and highest of some curves."""

    positions: Numbers
    mean: Numbers
    low: Numbers
    high: Numbers
    has_all: NDArray[np.bool_]
    """False where a seed has ended, or not yet begun."""


def plots(settings: Sequence[Seeds]) -> list[curves.Plot]:
    """Returns a plot of each metric that scores a setting, and of the losses.

    A test score is drawn only for a setting that is scored by it, which nothing then chooses by.
    """
    unit = "step"
    if all(history.epoch_length for seeds in settings for history in seeds.histories):
        unit = "epoch"
    names = [*(seeds.metric for seeds in settings), "train_loss", "validation_loss"]
    found = []
    for name in dict.fromkeys(names):
        bands = {}
        for number, seeds in enumerate(settings):
            lines = _lines(seeds, name, unit)
            if lines and (name == seeds.metric or not name.startswith("test_")):
                bands[number] = band(lines)
        if bands:
            found.append(_plot(name, bands, unit))
    return found


def _lines(seeds: Seeds, name: str, unit: str) -> list[series.Points]:
    lines = []
    for history in seeds.histories:
        if unit == "epoch":
            history = curves.in_epochs(history)
        points = history.points.get(series.key_of(name))
        if points:
            lines.append(points)
    return lines


def band(lines: Sequence[series.Points]) -> Band:
    """Joins curves that may be logged at other places, and may end early."""
    arrays = [np.array(line).T for line in lines]
    positions = np.unique(np.concatenate([places for places, _ in arrays]))
    if len(positions) > _MOST_POINTS:
        positions = positions[np.linspace(0, len(positions) - 1, _MOST_POINTS).round().astype(int)]
    values = np.array([np.interp(positions, x, y, left=np.nan, right=np.nan) for x, y in arrays])
    return Band(
        positions=positions,
        mean=np.nanmean(values, axis=0),
        low=np.nanmin(values, axis=0),
        high=np.nanmax(values, axis=0),
        has_all=np.isfinite(values).all(axis=0),
    )


def _plot(name: str, bands: dict[int, Band], unit: str) -> curves.Plot:
    values = np.concatenate([ends for each in bands.values() for ends in (each.low, each.high)])
    metric = series.key_of(name)[1]
    is_log = curves.suits_log_axis(metric, values.tolist())
    title = name
    if is_log:
        title += ", log scale"
    return curves.Plot(title, [], partial(_draw, bands, metric=metric, unit=unit, is_log=is_log))


def _draw(bands: dict[int, Band], axes: Axes, *, metric: str, unit: str, is_log: bool) -> None:
    # The best setting is drawn last, on top of the others.
    for number, each in reversed(bands.items()):
        color = drawing.hue(number)
        positions = each.positions
        if len(positions) == 1:
            axes.vlines(positions, each.low, each.high, color=color, alpha=0.3, linewidth=6)
        else:
            axes.fill_between(positions, each.low, each.high, color=color, alpha=0.13, linewidth=0)
        if not each.has_all.all():
            axes.plot(positions, each.mean, ":", color=color, linewidth=1.2)
        marker = "o" if len(positions) <= curves.MAX_MARKED_POINTS else ""
        of_all = np.where(each.has_all, each.mean, np.nan)
        axes.plot(positions, of_all, color=color, linewidth=1.5, marker=marker, markersize=3)
    curves.set_axes(axes, metric, unit, is_log)
    lowest_mean = min(each.mean.min() for each in bands.values())
    if is_log and lowest_mean > 0:
        # One seed's loss near zero would otherwise take most of the axis.
        axes.set_ylim(bottom=max(axes.get_ylim()[0], lowest_mean / 10))
