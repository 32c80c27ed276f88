"""From trials to a ranking, with no more certainty than the seeds allow."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from gpurun.store.records import Group, Trial
from gpurun.studies import statistics


class Ranking(NamedTuple):
    groups: list[Group]
    best: Group | None
    ahead: bool | None
    verdict: str


def rank(trials: Sequence[Trial], seeds: int, metric: str, direction: str) -> Ranking:
    """The settings, best first. `trials` has each setting's seeds next to each other."""
    sign = -1 if direction == "max" else 1
    groups = [_group(trials[at : at + seeds], metric, sign) for at in range(0, len(trials), seeds)]
    groups.sort(key=lambda group: (group.mean is None, sign * (group.mean or 0)))
    scored = [group for group in groups if group.mean is not None]
    return Ranking(groups, scored[0] if scored else None, *_verdict(scored))


def _group(trials: Sequence[Trial], metric: str, sign: int) -> Group:
    scores = {
        trial.id: score
        for trial in trials
        if trial.status == "finished" and (score := trial.metrics.get(metric)) is not None
    }
    values = list(scores.values())
    interval = statistics.mean_interval(values)
    return Group(
        settings=trials[0].settings,
        n=len(values),
        failed=sum(trial.status == "failed" for trial in trials),
        pruned=sum(trial.status == "pruned" for trial in trials),
        mean=fmean(values) if values else None,
        interval=list(interval) if interval else None,
        values=values,
        run=min(scores, key=lambda trial: sign * scores[trial], default=None),
    )


def _verdict(scored: Sequence[Group]) -> tuple[bool | None, str]:
    """Whether the best is ahead of the next beyond noise; None if that cannot be said."""
    if not scored:
        return None, "No trial has finished."
    best, ahead = scored[0], None
    if len(scored) == 1:
        text = "Only one setting has a result, so there is nothing to rank."
    elif gap := statistics.difference_interval(best.values, scored[1].values):
        ahead = not gap[0] <= 0 <= gap[1]
        span = f"the 95% interval of their difference is {gap[0]:.3g} to {gap[1]:.3g}"
        text = f"The best is {'' if ahead else 'not '}ahead of the next beyond noise: {span}."
    else:
        text = "With a single seed, the best cannot be told from noise. Try --seeds 5."
    if best.failed:
        text += f" Its mean leaves out the {best.failed} of its seeds that failed."
    return ahead, text
