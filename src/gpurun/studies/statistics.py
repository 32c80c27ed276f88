"""95% intervals from Student's t. Each is None where there are too few samples for one."""

import importlib
import math
import threading
from collections.abc import Sequence
from statistics import fmean, variance

Interval = tuple[float, float]

# Two processes differ a little for their whole lives, by where their memory lies. Repeating a
# timing cannot average that out, so a ratio's interval is widened by this share.
PROCESS_NOISE = 0.03


def preload() -> None:
    """Imports SciPy in the background, for a caller that is about to wait anyway."""
    threading.Thread(target=importlib.import_module, args=("scipy.special",)).start()


def _around(centre: float, squared_error: float, freedom: float) -> Interval:
    from scipy.special import stdtrit  # scipy.stats takes ten times as long to import.

    margin = float(stdtrit(freedom, 0.975)) * math.sqrt(squared_error)
    return centre - margin, centre + margin


def mean_interval(values: Sequence[float], folds: int = 0) -> Interval | None:
    """Folds share most of their training rows, so they vary less than new data would. Nadeau and
    Bengio's correction (2003) widens their interval for that."""
    if len(values) < 2:
        return None
    share = 1 / len(values) + (1 / (folds - 1) if folds else 0)
    return _around(fmean(values), variance(values) * share, len(values) - 1)


def difference_interval(first: Sequence[float], second: Sequence[float]) -> Interval | None:
    """Of mean(first) - mean(second), by Welch's method."""
    if min(len(first), len(second)) < 2:
        return None
    errors = [variance(values) / len(values) for values in (first, second)]
    total = sum(errors)
    shares = [error / total if total else 0.5 for error in errors]
    freedom = 1 / (shares[0] ** 2 / (len(first) - 1) + shares[1] ** 2 / (len(second) - 1))
    return _around(fmean(first) - fmean(second), total, freedom)


def ratio(
    first: Sequence[float], second: Sequence[float], paired: bool
) -> tuple[float, Interval | None]:
    """How many times longer `first` takes. `paired` samples were taken in turns."""
    logs = [[math.log(value) for value in values] for values in (first, second)]
    if paired:
        differences = [a - b for a, b in zip(*logs, strict=False)]
        centre, interval = fmean(differences), mean_interval(differences)
    else:
        centre, interval = fmean(logs[0]) - fmean(logs[1]), difference_interval(*logs)
    if interval is None:
        return math.exp(centre), None
    low, high = interval[0] - PROCESS_NOISE, interval[1] + PROCESS_NOISE
    return math.exp(centre), (math.exp(low), math.exp(min(high, 700)))
