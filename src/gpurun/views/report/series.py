"""A run's history, reduced to the points that a plot can show."""

from array import array
from collections.abc import Collection, Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpurun.store.records import HistoryLine
from gpurun.views.report import drawing

_METRICS = ("loss", "accuracy", "r2", "perplexity")
_MOST_SCALARS = 7
_PREFIXES = {"train": ("train", "recent"), "validation": ("validation",), "test": ("test",)}
_COLUMNS = 400  # about one for each pixel across a plot

Points = list[tuple[float, float]]


class Series(NamedTuple):
    points: dict[tuple[str, str], Points]
    """(step, value), by split and metric."""
    rates: dict[str, Points]
    """By the optimizer's name, which is empty for [optimizer]."""
    epoch_length: float
    """In steps, or 0 if no epoch has ended or the run goes by steps."""


def read(
    history: Iterable[HistoryLine], by_steps: bool = False, last: Collection[str] = ()
) -> Series | None:
    """None if no step was logged: a run that was only evaluated has one line, at step 0.

    `last` names the run's final metrics, among which are the scalars of the user's own step.
    """
    own = [name.removeprefix("train_") for name in last if name.startswith("train_")]
    metrics = dict.fromkeys((*_METRICS, *own[:_MOST_SCALARS]))
    names = [f"{p}_{metric}" for each in _PREFIXES.values() for p in each for metric in metrics]
    logged = {name: array("d") for name in names}
    rates: dict[str, array[float]] = {}
    has_steps, epoch_length = False, 0.0
    for line in history:
        if (step := line.step) <= 0:
            continue
        has_steps = True
        if not epoch_length and "train_loss" in line.metrics and 0 < line.epoch <= step:
            epoch_length = step / line.epoch
        if not rates and "lr" in line.metrics:
            named = [name for name in line.metrics if name.partition("_")[0] == "lr"]
            rates = {name: array("d") for name in named[:_MOST_SCALARS]}
            logged |= rates
        for name, value in line.metrics.items():
            if value is not None and (pairs := logged.get(name)) is not None:
                pairs.append(step)
                pairs.append(value)
    points = {
        # Training is logged by the epoch and every so many steps; the finer one is drawn.
        (split, metric): _drawable(max((logged[f"{p}_{metric}"] for p in prefixes), key=len))
        for split, prefixes in _PREFIXES.items()
        for metric in metrics
    }
    if any(name != "lr" and pairs == rates["lr"] for name, pairs in rates.items()):
        del rates["lr"]
    drawn = {name[3:]: _drawable(pairs) for name, pairs in rates.items()}
    return Series(points, drawn, 0 if by_steps else epoch_length) if has_steps else None


def _drawable(pairs: "array[float]") -> Points:
    steps, values = np.asarray(pairs).reshape(-1, 2).T
    fits = abs(values) < drawing.LARGEST
    return _thinned(steps[fits], values[fits])


def _thinned(steps: NDArray[np.float64], values: NDArray[np.float64]) -> Points:
    """Keeps both ends, and each column's lowest and highest point, so the outline is the same."""
    if len(steps) > 2 * _COLUMNS:
        order = steps.argsort(kind="stable")
        starts = np.linspace(steps.min(), steps.max(), _COLUMNS, endpoint=False)
        edges = np.unique([*steps.searchsorted(starts, sorter=order), len(steps)])
        kept = {0, len(steps) - 1}
        for start, end in pairwise(edges):
            column = order[start:end]
            kept |= {column[values[column].argmin()], column[values[column].argmax()]}
        steps, values = steps[sorted(kept)], values[sorted(kept)]
    return list(zip(steps.tolist(), values.tolist(), strict=True))
