"""Reduces a run's history to the points that a plot can show."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Iterable, Mapping
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpurun.store.records import HistoryLine
from gpurun.views.report import drawing

_USUAL_METRICS = ("loss", "accuracy", "r2", "perplexity")
# R² shows the same.
_NOT_DRAWN = ("mae", "rmse")
_MOST_SCALARS = 7
_SPLITS = ("train", "validation", "test")
_COLUMNS = 400  # about one for each pixel across a plot

Points = list[tuple[float, float]]


class Series(NamedTuple):
    """One run's curves."""

    points: dict[tuple[str, str], Points]
    """(step, value), by split and metric. A callback's number has the split ""."""
    rates: dict[str, Points]
    """The learning rates by the optimizer's name, which is empty for [optimizer]."""
    epoch_length: float
    """In steps, or 0 if no epoch has ended or the run goes by steps."""


def read(
    history: Iterable[HistoryLine],
    by_steps: bool = False,
    last: Collection[str] = (),
    also: Collection[str] = (),
) -> Series | None:
    """Collects the curves in one pass over the history, or returns None if no step was logged.

    A run that was only evaluated has one line, at step 0. `last` names the run's final metrics,
    among which are the numbers of the user's own code. `also` names more metrics, without a split.
    """
    metrics = list(dict.fromkeys([*_metrics_to_plot(last), *also]))
    # Each array holds step, value, step, value..., which takes far less memory than tuples.
    logged = {
        f"{prefix}_{metric}": array("d")
        for prefix, metric in product((*_SPLITS, "recent"), metrics)
    }
    callbacks_names = _without_a_split(last)
    logged |= {name: array("d") for name in callbacks_names}
    rates: dict[str, array[float]] = {}
    has_steps = False
    epoch_length = 0.0
    for line in history:
        step = line.step
        if step <= 0:
            continue
        has_steps = True
        if not epoch_length and "train_loss" in line.metrics and 0 < line.epoch <= step:
            epoch_length = step / line.epoch
        if not rates and "lr" in line.metrics:
            rates = {name: array("d") for name in _rate_names(line)}
            logged |= rates
        for name, value in line.metrics.items():
            pairs = logged.get(name)
            if pairs is not None and value is not None:
                pairs.append(step)
                pairs.append(value)
    if not has_steps:
        return None
    if by_steps:
        epoch_length = 0
    points = _metric_points(logged, metrics)
    points |= {("", name): _drawable(logged[name]) for name in callbacks_names}
    return Series(points, _rate_points(rates), epoch_length)


def key_of(name: str) -> tuple[str, str]:
    """Returns the split and the metric in a name such as `validation_loss`."""
    split, _, metric = name.partition("_")
    if split in _SPLITS:
        return split, metric
    return "", name


def _metrics_to_plot(final_metrics: Collection[str]) -> list[str]:
    metrics = list(_USUAL_METRICS)
    for prefix in ("train_", "validation_"):
        names = [name.removeprefix(prefix) for name in final_metrics if name.startswith(prefix)]
        if prefix == "validation_":
            names = [name for name in names if name not in (*metrics, *_NOT_DRAWN)]
        metrics += names[:_MOST_SCALARS]
    return list(dict.fromkeys(metrics))


def _without_a_split(final_metrics: Collection[str]) -> list[str]:
    """Returns the names that callbacks have chosen."""
    prefixes = (*_SPLITS, "stopping", "recent", "lr")
    names = [name for name in final_metrics if name.partition("_")[0] not in prefixes]
    return names[:_MOST_SCALARS]


def _rate_names(line: HistoryLine) -> list[str]:
    """Returns the names of the learning rates: lr, and lr_NAME for each named optimizer."""
    names = [name for name in line.metrics if name.partition("_")[0] == "lr"]
    return names[:_MOST_SCALARS]


def _metric_points(
    logged: Mapping[str, array[float]], metrics: list[str]
) -> dict[tuple[str, str], Points]:
    points = {}
    for split, metric in product(_SPLITS, metrics):
        pairs = logged[f"{split}_{metric}"]
        if split == "train":
            # Training is logged by the epoch and every so many steps; the finer one is drawn.
            pairs = max(pairs, logged[f"recent_{metric}"], key=len)
        points[split, metric] = _drawable(pairs)
    return points


def _rate_points(rates: Mapping[str, array[float]]) -> dict[str, Points]:
    """Returns each optimizer's rates, without `lr` where it only repeats a named one's."""
    named = {name: pairs for name, pairs in rates.items() if name != "lr"}
    if rates.get("lr") in named.values():
        rates = named
    return {name[len("lr_") :]: _drawable(pairs) for name, pairs in rates.items()}


def _drawable(pairs: array[float]) -> Points:
    """Returns the points, without any too large for an axis, and thinned if there are many."""
    steps, values = np.asarray(pairs).reshape(-1, 2).T
    fits = abs(values) < drawing.LARGEST
    steps = steps[fits]
    values = values[fits]
    if len(steps) > 2 * _COLUMNS:
        kept = _outline(steps, values)
        steps = steps[kept]
        values = values[kept]
    return list(zip(steps.tolist(), values.tolist(), strict=True))


def _outline(steps: NDArray[np.float64], values: NDArray[np.float64]) -> list[int]:
    """Returns the indices of both ends, and of each pixel column's lowest and highest point.

    A curve through these alone has the same outline.
    """
    order = steps.argsort(kind="stable")
    starts = np.linspace(steps.min(), steps.max(), _COLUMNS, endpoint=False)
    edges = np.unique([*steps.searchsorted(starts, sorter=order), len(steps)])
    kept = {0, len(steps) - 1}
    for start, end in pairwise(edges):
        column = order[start:end]
        kept.add(column[values[column].argmin()])
        kept.add(column[values[column].argmax()])
    return sorted(kept)
