"""From trials to a ranking of their settings."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from gpurun.store.records import Group, Trial
from gpurun.studies import statistics
from gpurun.studies.sweep.verdict import Finished, judge


class Ranking(NamedTuple):
    groups: list[Group]
    best: Group | None
    ahead: bool | None
    verdict: str


def rank(
    trials: Sequence[Trial], seeds: int, metric: str, direction: str, folds: int = 0
) -> Ranking:
    """The settings, best first. `trials` has each setting's seeds next to each other."""
    sign = -1 if direction == "max" else 1
    settings = (trials[at : at + seeds] for at in range(0, len(trials), seeds))
    ranked = [(_group(own, metric, sign, folds), _finished(own, metric)) for own in settings]
    ranked.sort(key=lambda each: (each[0].mean is None, sign * (each[0].mean or 0)))
    groups, scored = [group for group, _ in ranked], [own for _, own in ranked if own]
    best = groups[0] if scored else None
    ahead, text = judge(scored, metric, direction, folds)
    if not scored and any(trial.status == "finished" for trial in trials):
        text = (
            f"No trial has a {metric} to be ranked by. Have the step function return a "
            '"loss", or name a train.objective to score by.'
        )
    if best and best.failed:
        units = "folds" if folds else "seeds"
        text += f" The best's mean leaves out the {best.failed} of its {units} that failed."
    if ahead and (unscored := len(groups) - len(scored)):
        text += f" It was not tested against the {unscored:,} with no result."
    return Ranking(groups, best, ahead, text)


def _finished(trials: Sequence[Trial], metric: str) -> Finished:
    return {
        trial.seed: trial
        for trial in trials
        if trial.status == "finished" and trial.metrics.get(metric) is not None
    }


def _group(trials: Sequence[Trial], metric: str, sign: int, folds: int) -> Group:
    scores = {
        trial.id: trial.metrics[metric] or 0.0 for trial in _finished(trials, metric).values()
    }
    values = list(scores.values())
    interval = statistics.mean_interval(values, folds)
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
