"""A run's history, reduced to the points that a plot can show."""

from array import array
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpurun.store.records import HistoryLine
from gpurun.views.report import drawing

_METRICS = ("loss", "accuracy", "r2")
_PREFIXES = {"train": ("train", "recent"), "validation": ("validation",), "test": ("test",)}
_COLUMNS = 400  # about one for each pixel across a plot

Points = list[tuple[float, float]]


class Series(NamedTuple):
    points: dict[tuple[str, str], Points]
    """(step, value), by split and metric."""
    epoch_length: float
    """In steps, or 0 if no epoch has ended."""


def read(history: Iterable[HistoryLine]) -> Series | None:
    """None if no step was logged: a run that was only evaluated has one line, at step 0."""
    names = [f"{p}_{metric}" for each in _PREFIXES.values() for p in each for metric in _METRICS]
    logged = {name: array("d") for name in names}
    has_steps, epoch_length = False, 0.0
    for line in history:
        if (step := line.step) <= 0:
            continue
        has_steps = True
        if not epoch_length and "train_loss" in line.metrics and 0 < line.epoch <= step:
            epoch_length = step / line.epoch
        for name, value in line.metrics.items():
            if value is not None and (pairs := logged.get(name)) is not None:
                pairs.append(step)
                pairs.append(value)
    points = {}
    for split, prefixes in _PREFIXES.items():
        for metric in _METRICS:
            # Training is logged by the epoch and every so many steps; the finer one is drawn.
            finer = max((logged[f"{prefix}_{metric}"] for prefix in prefixes), key=len)
            steps, values = np.asarray(finer).reshape(-1, 2).T
            drawable = abs(values) < drawing.LARGEST
            points[split, metric] = _thinned(steps[drawable], values[drawable])
    return Series(points, epoch_length) if has_steps else None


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
