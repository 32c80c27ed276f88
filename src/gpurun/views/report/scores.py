"""Plots a sweep's scores: the ranking of its settings, and the score against each varied key."""

import json
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from gpurun.store.records import Group, Json
from gpurun.views import text
from gpurun.views.report import curves, drawing, series
from gpurun.views.table.rows import grouped

_MAX_RANKED = 10
_MAX_PLOTTED = 20
_MAX_LABEL = 56
_MAX_PLOTS = 12
_MAX_TICKS = 8
_MAX_LINES = 40
_LOG_FROM_RATIO = 8


class Result(NamedTuple):
    """One setting's scores."""

    group: Group
    place: int
    label: str
    metric: str

    @property
    def mean(self) -> float:
        return self.group.mean or 0.0

    @property
    def is_plottable(self) -> bool:
        group = self.group
        numbers = [group.mean, *group.values, *(group.interval or ())]
        return all(number is not None and abs(number) < drawing.LARGEST for number in numbers)


# The ranking


def ranking(results: Sequence[Result]) -> Json | None:
    """Returns the plot of the best settings, and how many it has."""
    plotted = [result for result in results if result.is_plottable][:_MAX_RANKED]
    if not plotted:
        return None
    svg = drawing.svg(partial(_draw_ranking, plotted), height=0.5 + 0.52 * len(plotted))
    return {"svg": svg, "plotted": len(plotted)}


def _draw_ranking(results: Sequence[Result], axes: Axes) -> None:
    """Draws a bar for each interval, a diamond for the mean and a dot for each seed."""
    for y, result in enumerate(results):
        color = drawing.hue(0) if result.place == 1 else drawing.MUTED
        if result.group.interval:
            axes.plot(result.group.interval, [y, y], color=color, linewidth=2)
        axes.plot(result.mean, y, "D", color=color, markersize=6)
        _draw_staggered(sorted(result.group.values), y, axes, color)
    _label_rows([f"{result.place}. {result.label}" for result in results], axes)


def _draw_staggered(values: Sequence[float], y: int, axes: Axes, color: str) -> None:
    """Draws dots below a row, staggered so that seeds with equal results stay apart."""
    heights = [y + 0.17 + 0.06 * (index % 3) for index in range(len(values))]
    axes.plot(values, heights, "o", color=color, markersize=3.5, markeredgewidth=0, alpha=0.6)


def _label_rows(labels: Sequence[str], axes: Axes) -> None:
    """Writes each name above its row, where a long one takes no room from the plot."""
    for y, label in enumerate(labels):
        label = text.printable(label).replace("\n", " ")
        if len(label) > _MAX_LABEL:
            label = f"{label[: _MAX_LABEL - 1]}…"
        axes.text(0, y - 0.25, label, transform=axes.get_yaxis_transform(), in_layout=False)
    axes.set(ylim=(len(labels) - 0.55, -0.6), yticks=[])
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(axis="x")


# The score against a key


def by_key(results: Sequence[Result], planned: Sequence[Json], direction: str | None) -> list[Json]:
    """Returns a plot for each varied key and metric.

    `planned` has the settings in their order. `direction` is None where they are not ranked.
    """
    plottable = [result for result in results if result.is_plottable]
    groups = [result.group for result in results]
    without_a_score = [group for group in groups if not group.n and (group.pruned or group.failed)]
    plots: list[Json] = []
    for key in text.all_keys(planned):
        having = [result for result in plottable if key in result.group.settings]
        order = list(dict.fromkeys(json.dumps(each.get(key)) for each in planned))
        given_up = [group.settings.get(key) for group in without_a_score]
        for of_a_metric in grouped(having, lambda result: result.metric):
            plot = _KeyPlot(key, of_a_metric, order, given_up, direction)
            if len(plot.by_value) > 1 and len(plots) < _MAX_PLOTS:
                plots.append(plot.prepared())
    return plots


class _KeyPlot:
    """The scores of some settings against one key: along an axis of numbers, or a row a value."""

    def __init__(
        self,
        key: str,
        results: Sequence[Result],
        order: Sequence[str],
        given_up: Sequence[Any],
        direction: str | None,
    ) -> None:
        """Groups the results by the key's value.

        `order` has the key's values as JSON, and `given_up` those of settings with no score.
        """
        self._given_up = list(filter(_is_number, given_up))
        self._key = key
        self._results = results
        self._direction = direction
        self._metric = results[0].metric
        self._scores = [score for result in results for score in result.group.values]
        self._has_seeds = len(results) <= _MAX_PLOTTED
        groups = grouped(results, lambda result: json.dumps(self._value(result)))
        self.by_value = {json.dumps(self._value(group[0])): group for group in groups}
        self._order = order

    def _value(self, result: Result) -> Any:
        return result.group.settings[self._key]

    def prepared(self) -> Json:
        values = [self._value(group[0]) for group in self.by_value.values()]
        is_log_score = curves.suits_log_axis(series.key_of(self._metric)[1], self._scores)
        remarks = []
        if is_log_score:
            remarks.append("log scale")
        if all(map(_is_number, values)):
            if self._given_up:
                remarks.append("a cross is pruned or failed")
            values = sorted({*values, *self._given_up})
            svg = drawing.svg(partial(self._draw_numbers, values, is_log_score))
        else:
            best = list(self.by_value)[:_MAX_PLOTTED]
            shown = [value for value in self._order if value in best]
            if len(shown) < len(values):
                remarks.append(f"{len(shown)} of {len(values):,} values")
            draw = partial(self._draw_names, shown, is_log_score)
            svg = drawing.svg(draw, height=0.6 + 0.52 * len(shown))
        return {"key": self._key, "metric": self._metric, "remarks": remarks, "svg": svg}

    def _draw_names(self, shown: Sequence[str], is_log_score: bool, axes: Axes) -> None:
        for y, value in enumerate(shown):
            results = self.by_value[value]
            self._draw_means([result.mean for result in results], [y] * len(results), results, axes)
            if self._has_seeds:
                scores = sorted(score for result in results for score in result.group.values)
                _draw_staggered(scores, y, axes, drawing.MUTED)
        _label_rows([text.rounded_value(json.loads(value)) for value in shown], axes)
        if is_log_score:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")

    def _draw_numbers(self, values: Sequence[float], is_log_score: bool, axes: Axes) -> None:
        results = self._results
        lines = [line for line in grouped(results, self._other_keys) if len(line) > 1]
        if len(lines) <= _MAX_LINES:
            for line in lines:
                points = sorted((self._value(result), result.mean) for result in line)
                axes.plot(*zip(*points, strict=True), color=drawing.MUTED, linewidth=0.8, alpha=0.4)
        if self._has_seeds:
            places = [self._value(result) for result in results for _ in result.group.values]
            dots: Json = {"markersize": 3.5, "markeredgewidth": 0, "alpha": 0.5}
            axes.plot(places, self._scores, "o", c=drawing.MUTED, **dots)
        places = [self._value(result) for result in results]
        means = [result.mean for result in results]
        self._draw_means(places, means, results, axes)
        curves.set_y_axis(axes, series.key_of(self._metric)[1], is_log_score)
        if self._given_up:
            # They lie on the edge of the worst scores.
            edge = [int(self._direction == "min")] * len(self._given_up)
            crosses: Json = {"color": drawing.hue(1), "markersize": 5, "clip_on": False}
            axes.plot(self._given_up, edge, "x", transform=axes.get_xaxis_transform(), **crosses)
        _set_x_axis(axes, values)
        axes.grid(axis="y")

    def _other_keys(self, result: Result) -> str:
        return json.dumps(result.group.settings | {self._key: None})

    def _draw_means(
        self, x: Sequence[float], y: Sequence[float], results: Sequence[Result], axes: Axes
    ) -> None:
        """Draws a diamond for each setting. The best comes first among them, and lies on top."""
        size = 6 if self._has_seeds else 4
        axes.plot(x, y, "D", color=drawing.MUTED, markersize=size, markeredgewidth=0, alpha=0.75)
        if self._direction and results[0].place == 1:
            axes.plot(x[0], y[0], "D", color=drawing.hue(0), markersize=7)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < drawing.LARGEST


def _suits_log_axis(values: Sequence[float]) -> bool:
    """Tells whether rising values are spread more evenly by their ratios than by their steps."""
    positive = [value for value in values if value]
    if len(positive) < 2 or values[0] < 0 or positive[-1] < positive[0] * _LOG_FROM_RATIO:
        return False
    if len(positive) == 2:
        return len(values) > 2
    middle = (positive[len(positive) // 2] + positive[(len(positive) - 1) // 2]) / 2
    return middle - positive[0] < (positive[-1] - positive[0]) / 3


def _set_x_axis(axes: Axes, values: Sequence[float]) -> None:
    """Scales the axis for these rising values, and marks each where they are few and far apart."""
    is_log = _suits_log_axis(values)
    if is_log:
        axes.set_xlabel("log scale")
    if is_log and values[0]:
        axes.set_xscale("log")
    elif is_log:
        # A zero, as of a weight decay, gets a place of its own.
        axes.set_xscale("symlog", linthresh=values[1])
    places = axes.xaxis.get_transform().transform(list(map(float, values)))
    gaps = [after - before for before, after in pairwise(places)]
    if min(gaps, default=0) * _MAX_TICKS >= sum(gaps):
        axes.set_xticks(values)
    elif not is_log:
        are_whole = all(isinstance(value, int) for value in values)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=are_whole))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")
    axes.autoscale(axis="x")
