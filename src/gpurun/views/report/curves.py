"""Loss, accuracy and the learning rate over the course of training, overlaid across runs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter

from gpurun.views.report import drawing
from gpurun.views.report.series import Points, Series

_TITLES = {"r2": "R²"}
_DASHES = {"train": ":", "validation": "--", "test": "-"}
_MAX_LINES_TOGETHER = 6
_MAX_MARKED_POINTS = 20
_LOG_FROM_RATIO = 100  # from here on, a log axis has two labelled ticks or more


class _Line(NamedTuple):
    run: int
    split: str
    points: Points


class Plot(NamedTuple):
    title: str
    splits: list[str]
    """Those that are told apart by their dashes."""
    draw: Callable[[Axes], None]

    @property
    def svg(self) -> Markup:
        return drawing.svg(self.draw)


def plots(runs: Sequence[Series | None]) -> list[Plot]:
    drawn = {run: series for run, series in enumerate(runs) if series}
    # Epochs compare fairly across batch sizes, but only a run that ended one knows their length.
    in_epochs = all(series.epoch_length for series in drawn.values())
    units = {run: series.epoch_length if in_epochs else 1 for run, series in drawn.items()}
    unit = "epoch" if in_epochs else "step"

    def line(run: int, split: str, points: Points) -> _Line:
        return _Line(run, split, [(step / units[run], value) for step, value in points])

    found = {
        metric: [
            line(run, split, points)
            for run, series in drawn.items()
            for split in _DASHES
            if (points := series.points.get((split, metric)))
        ]
        for metric in dict.fromkeys(m for series in drawn.values() for _, m in series.points)
    }
    together = max(map(len, found.values()), default=0) <= _MAX_LINES_TOGETHER
    made = []
    for metric, lines in found.items():
        apart = [[each for each in lines if each.split == split] for split in _DASHES]
        for shown in filter(None, [lines] if together else apart):
            splits = [split for split in _DASHES if any(each.split == split for each in shown)]
            dashed = len(splits) > 1
            name = _TITLES.get(metric, metric.replace("_", " "))
            title = name if dashed else f"{splits[0]} {name}"
            log = metric in ("loss", "perplexity") and _spans_decades(shown)
            draw = partial(_draw, shown, metric, unit, dashed, log)
            title += ", log scale" if log else ""
            made.append(Plot(title, splits if dashed else [], draw))
    for owner in dict.fromkeys(owner for series in drawn.values() for owner in series.rates):
        rates = [
            line(run, "train", s.rates[owner]) for run, s in drawn.items() if s.rates.get(owner)
        ]
        # One rate throughout is among the settings already.
        if len({rate for each in rates for _, rate in each.points}) > 1:
            title = f"learning rate of {owner}" if owner else "learning rate"
            made.append(Plot(title, [], partial(_draw, rates, "lr", unit, False, False)))
    return made


def _spans_decades(lines: list[_Line]) -> bool:
    values = [y for line in lines for _, y in line.points if y]
    return bool(values) and 0 < min(values) * _LOG_FROM_RATIO < max(values)


def _draw(lines: list[_Line], metric: str, unit: str, dashed: bool, log: bool, axes: Axes) -> None:
    for run, split, points in lines:
        marked = len(points) == 1 or (split != "train" and len(points) <= _MAX_MARKED_POINTS)
        axes.plot(
            *zip(*points, strict=True),
            label=split,
            color=drawing.hue(run),
            linestyle=_DASHES[split] if dashed else "-",
            linewidth=1.5,
            marker="o" if marked else "",
            markersize=2.5 if len(points) > 1 else 5,
        )
    if log:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(axis="y", which="minor", alpha=0.4)
    elif metric == "accuracy":
        low, high = axes.get_ylim()
        if low < 1:
            axes.set_ylim(top=min(high, 1 + (1 - low) / 30))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(lambda y, _: f"{100 * y:g}%")
    elif metric == "lr":
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter("{x:g}")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.12g}")
    axes.set_xlabel(unit)
    axes.grid(axis="y")
