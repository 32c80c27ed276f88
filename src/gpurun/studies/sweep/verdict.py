"""Whether the best setting is ahead, with no more certainty than the seeds allow."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from gpurun.contract import spelling
from gpurun.store.records import Trial
from gpurun.studies import statistics

Finished = Mapping[int, Trial]
"""A setting's trials that have a score, by seed."""

# A share of a score. Another engine or thread count moves a float32 result by this much.
_ROUNDING = 1e-5
# Equal leads have no spread, which the t test takes for certainty. A coarse score such as an
# accuracy often gives two or three of them by chance, and five at most one time in 16.
_FEWEST_EQUAL_LEADS = 5
_SAME_RESULTS = (
    "The seeds vary nothing: each gave the same results, so they measure no noise. Let the seed "
    "draw the first weights, the split, or the order of several batches."
)


class Verdict(NamedTuple):
    ahead: bool | None
    """None where the test cannot be made, or cannot be trusted."""
    text: str


def judge(ranked: Sequence[Finished], metric: str, direction: str, folds: int = 0) -> Verdict:
    """`ranked` has the settings with a result, best first.

    The best must beat every other. That needs no correction for their number, since a false claim
    needs a false result in the one test against the setting that is truly best.
    """
    if not ranked:
        return Verdict(None, "No trial has finished.")
    best, *rivals = ranked
    if not folds and (shared := _shared_start(ranked)):
        return Verdict(None, shared)
    if not rivals:
        alone = "Only one setting has a result, so there is nothing to rank."
        return Verdict(None, f"{alone} {_SAME_RESULTS}" if _varies_nothing(best) else alone)
    if all(len(setting) == 1 for setting in ranked):
        seeds = spelling.option("seeds", 5)
        return Verdict(
            None,
            f"With a single seed, the best cannot be told from noise. Start a sweep with {seeds}.",
        )
    duels = [
        _duel(best, rival, f"#{place}", metric, direction, folds)
        for place, rival in enumerate(rivals, 2)
    ]
    if unbeaten := next((duel for duel in duels if not duel.ahead), None):
        return unbeaten
    if len(rivals) == 1:
        return duels[0]
    others = f"each of #3 to #{len(ranked)}" if len(ranked) > 3 else "#3"
    return Verdict(True, f"{duels[0].text} It also beats {others}.")


def _shared_start(ranked: Sequence[Finished]) -> str | None:
    for place, setting in enumerate(ranked, 1):
        starts = [each for trial in setting.values() if (each := trial.first_weights_sha256)]
        if len(set(starts)) < len(starts):
            return (
                f"No lead is claimed: the seeds of #{place} share their first weights, so a lead "
                "could be the luck of that one start. The model's code may seed torch, load its "
                "weights, or be one instance for all seeds. Let it draw them afresh, or to share "
                "them on purpose, give them as start_from."
            )
    return None


def _varies_nothing(setting: Finished) -> bool:
    """By all the metrics, since an accuracy may well be the same where the losses are not."""
    first, *others = (trial.metrics for trial in setting.values())
    return bool(others) and all(
        math.isclose(value or 0, other.get(name) or 0, rel_tol=_ROUNDING)
        for other in others
        for name, value in first.items()
    )


def _duel(
    best: Finished, rival: Finished, name: str, metric: str, direction: str, folds: int
) -> Verdict:
    seeds, unit = sorted(best.keys() & rival.keys()), "fold" if folds else "seed"
    if len(seeds) < 2:
        return Verdict(
            None, f"The best cannot be told from {name}: fewer than two {unit}s finished in both."
        )
    own, other = ([each[seed].metrics[metric] or 0 for seed in seeds] for each in (best, rival))
    rounding = _ROUNDING * max(map(abs, own + other))
    differences = [a - b for a, b in zip(own, other, strict=True)]
    is_constant = _varies_nothing(best) and _varies_nothing(rival)
    if max(map(abs, differences)) <= rounding:
        tie = f"The best is not ahead of {name}: their scores are the same, to rounding."
        return Verdict(False, f"{tie} {_SAME_RESULTS}" if is_constant else tie)
    if is_constant:
        return Verdict(None, f"No lead over {name} is claimed. {_SAME_RESULTS}")
    sign, mean = 1 if direction == "max" else -1, fmean(differences)
    if stdev(differences) > rounding / 10:
        interval, test = statistics.mean_interval(differences, folds), "paired"
    elif len(seeds) >= _FEWEST_EQUAL_LEADS:
        interval, test = None, ""
    else:
        # The spread between the seeds is all that is left to measure the noise by.
        interval, test = statistics.difference_interval(own, other), "unpaired"
    ahead = sign * mean > rounding and all(sign * end > 0 for end in interval or ())
    evidence = f"their difference is {mean:.3g} on each of {len(seeds)} {unit}s"
    if test == "unpaired" and (folds or not (ahead and stdev(own) > rounding)):
        return Verdict(
            None,
            f"The best cannot be told from {name}: {evidence}, which a coarse score can give by "
            f"chance. It takes {_FEWEST_EQUAL_LEADS} such {unit}s.",
        )
    if interval:
        evidence = (
            f"{test} over {len(seeds)} {unit}s, the 95% interval of their difference is "
            f"{interval[0]:.3g} to {interval[1]:.3g}"
        )
    if ahead and rival.keys() - best.keys():
        return Verdict(
            None,
            f"No lead is claimed: the best has no result for a {unit} that {name} finished, and "
            f"may have lost its worst. Of the rest, {evidence}.",
        )
    return Verdict(
        ahead, f"The best is {'' if ahead else 'not '}ahead of {name} beyond noise: {evidence}."
    )
