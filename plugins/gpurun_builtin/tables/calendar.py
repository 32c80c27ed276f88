"""A date as the model's inputs: a trend, and its place in each cycle that the rows cover."""

from collections.abc import Sequence

import numpy as np

from gpurun_builtin.common.types import Array

WIDTHS = {"trend": 1, "season": 2, "day of month": 1, "weekday": 7, "time of day": 3}
_DAY = 86_400
_DAYS_A_YEAR = 365.2425


def parts_for(seconds: Array) -> list[str]:
    """A cycle that the rows do not repeat would only mislead the model outside their range."""
    days = np.unique(seconds // _DAY)
    # Monthly or yearly rows fall on the first of a month, or on its last.
    span, are_days = days[-1] - days[0], len(np.unique(_day_of_month(days))) > 4
    is_there = {
        "trend": span > 0,
        "season": span >= 360 and np.ptp(_months(days) % 12) > 0,
        "day of month": span >= 59 and are_days,
        "weekday": span >= 13 and are_days and np.ptp(days % 7) > 0,
        "time of day": np.ptp(seconds % _DAY) > 0,
    }
    return [part for part in WIDTHS if is_there[part]]


def inputs(seconds: Array, origin: float, parts: Sequence[str]) -> list[Array]:
    """NaN for an empty cell, except that it has no weekday."""
    days, hours = seconds // _DAY, seconds % _DAY / 3600
    by_part = {
        "trend": [(seconds - origin) / _DAY],
        "season": _on_a_circle(days / _DAYS_A_YEAR),
        "day of month": [_day_of_month(days)],
        "weekday": [(days + 3) % 7 == weekday for weekday in range(7)],  # 1970 began on a Thursday.
        "time of day": [hours, *_on_a_circle(hours / 24)],
    }
    return [values for part in parts for values in by_part[part]]


def _months(days: Array) -> Array:
    whole = np.nan_to_num(days).astype(np.int64)
    return whole.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)


def _day_of_month(days: Array) -> Array:
    firsts = _months(days).astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)
    return np.asarray(days - firsts + 1)


def _on_a_circle(turns: Array) -> list[Array]:
    # Rounded, since the last bits of a sine differ between machines, and a run's rows must not.
    return [np.round(wave(2 * np.pi * turns), 5) for wave in (np.sin, np.cos)]
