"""Computes 95% intervals by Student's t. Each is None where there are too few samples for one."""

import importlib
import math
import threading
import warnings
from collections.abc import Sequence
from statistics import fmean, variance

Interval = tuple[float, float]

# Two processes differ a little for their whole lives, by where their memory lies. Repeating a
# timing cannot average that out, so a ratio's interval is widened by this share.
PROCESS_NOISE = 0.03
# math.exp overflows a little above this.
_LARGEST_EXPONENT = 700


def preload() -> None:
    """Imports SciPy in the background, for a caller that is about to wait anyway."""
    threading.Thread(target=importlib.import_module, args=("scipy.special",)).start()


def mean_interval(values: Sequence[float], folds: int = 0) -> Interval | None:
    """Returns the interval of the mean.

    Folds share most of their training rows, so they vary less than new data would. Nadeau and
    Bengio's correction (2003) widens their interval for that.
    """
    if len(values) < 2:
        return None
    # Every sweep comes here, and scipy.stats takes a second longer to import.
    from scipy.special import stdtrit

    share = 1 / len(values)
    if folds:
        share += 1 / (folds - 1)
    margin = float(stdtrit(len(values) - 1, 0.975)) * math.sqrt(variance(values) * share)
    mean = fmean(values)
    return mean - margin, mean + margin


def difference_interval(first: Sequence[float], second: Sequence[float]) -> Interval | None:
    """Returns the interval of mean(first) - mean(second), by Welch's method."""
    if min(len(first), len(second)) < 2:
        return None
    if not (variance(first) or variance(second)):
        # With no spread at all, SciPy's interval would be NaN.
        difference = fmean(first) - fmean(second)
        return difference, difference
    from scipy.stats import ttest_ind

    # It warns of a sample whose values are all nearly the same, as a coarse score's often are.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        low, high = ttest_ind(first, second, equal_var=False).confidence_interval()
    return float(low), float(high)


def ratio(
    first: Sequence[float], second: Sequence[float], paired: bool
) -> tuple[float, Interval | None]:
    """Returns how many times longer `first` takes. `paired` samples were taken in turns."""
    first_logs = [math.log(value) for value in first]
    second_logs = [math.log(value) for value in second]
    if paired:
        differences = [a - b for a, b in zip(first_logs, second_logs, strict=False)]
        centre = fmean(differences)
        interval = mean_interval(differences)
    else:
        centre = fmean(first_logs) - fmean(second_logs)
        interval = difference_interval(first_logs, second_logs)
    if interval is None:
        return math.exp(centre), None
    low = interval[0] - PROCESS_NOISE
    high = min(interval[1] + PROCESS_NOISE, _LARGEST_EXPONENT)
    return math.exp(centre), (math.exp(low), math.exp(high))
