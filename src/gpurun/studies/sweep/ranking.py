"""Ranks a sweep's settings, and says whether the best is ahead, as far as the seeds can show."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

from gpurun.contract import spelling
from gpurun.store.records import Group, Trial
from gpurun.studies import statistics

Scored = Mapping[int, Trial]
"""A setting's finished trials that have a score, by seed."""

# A share of a score. Another engine or thread count moves a float32 result by this much.
_ROUNDING = 1e-5
# Equal leads have no spread, which the t test takes for certainty. A coarse score such as an
# accuracy often gives two or three of them by chance, and five at most one time in 16.
_FEWEST_EQUAL_LEADS = 5
_SAME_RESULTS = (
    "The seeds vary nothing: each gave the same results, so they measure no noise. Let the seed "
    "draw the first weights, the split, or the order of several batches."
)


class Ranking(NamedTuple):
    groups: list[Group]
    """One for each setting, best first."""
    best: Group | None
    ahead: bool | None
    verdict: str


class _Verdict(NamedTuple):
    ahead: bool | None
    """None where the test cannot be made, or cannot be trusted."""
    text: str


@dataclass(frozen=True)
class _Criterion:
    """What the settings are ranked by."""

    metric: str
    direction: str
    folds: int

    @property
    def unit(self) -> str:
        return "fold" if self.folds else "seed"

    def score(self, trial: Trial) -> float:
        return trial.metrics[self.metric] or 0.0

    def gain(self, value: float) -> float:
        """Returns a score, or a difference of two, with the sign that makes more better."""
        return value if self.direction == "max" else -value


def rank(by_setting: Sequence[Sequence[Trial]], metric: str, direction: str) -> Ranking:
    """Ranks the settings, each of which is given by its trials."""
    trials = [trial for its_trials in by_setting for trial in its_trials]
    criterion = _Criterion(metric, direction, _folds_in(trials))
    settings = []
    for its_trials in by_setting:
        scored = _scored(its_trials, metric)
        group = _group(its_trials, metric)
        # No seed is chosen by the test rows.
        if scored and not metric.startswith("test_"):
            best_run = max(scored.values(), key=lambda each: criterion.gain(criterion.score(each)))
            group.run = best_run.id
        settings.append((group, scored))
    settings.sort(key=lambda each: (each[0].mean is None, -criterion.gain(each[0].mean or 0)))
    groups = [group for group, _ in settings]
    with_results = [scored for _, scored in settings if scored]
    if not with_results:
        return Ranking(groups, best=None, ahead=None, verdict=_why_no_result(trials, metric))

    best = groups[0]
    ahead, verdict = _judge(with_results, criterion)
    if best.failed:
        failed = f"{best.failed} of its {criterion.unit}s"
        verdict += f" The best's mean leaves out the {failed} that failed."
    without_results = len(groups) - len(with_results)
    if ahead and without_results:
        verdict += f" It was not tested against the {without_results:,} with no result."
    return Ranking(groups, best, ahead, verdict)


def _scored(trials: Sequence[Trial], metric: str) -> Scored:
    return {
        trial.seed: trial
        for trial in trials
        if trial.status == "finished" and trial.metrics.get(metric) is not None
    }


def listed(by_setting: Sequence[Sequence[Trial]], metric: str) -> list[Group]:
    """Sums up each setting by its own metric, or else by this one."""
    return [_group(trials, trials[0].metric or metric) for trials in by_setting]


def _folds_in(trials: Sequence[Trial]) -> int:
    return max((trial.fold or 0 for trial in trials), default=0)


def _group(trials: Sequence[Trial], metric: str) -> Group:
    """Sums up one setting's trials. Its `run` is the first that has a score."""
    scored = list(_scored(trials, metric).values())
    values = [trial.metrics[metric] or 0.0 for trial in scored]
    group = Group(
        settings=trials[0].settings,
        n=len(values),
        failed=sum(trial.status == "failed" for trial in trials),
        pruned=sum(trial.status == "pruned" for trial in trials),
        mean=None,
        interval=None,
        values=values,
        run=None,
        metric=trials[0].metric,
    )
    if values:
        group.mean = fmean(values)
        group.run = scored[0].id
    interval = statistics.mean_interval(values, _folds_in(trials))
    if interval:
        group.interval = list(interval)
    return group


def _why_no_result(trials: Sequence[Trial], metric: str) -> str:
    if not any(trial.status == "finished" for trial in trials):
        return "No trial has finished."
    if any(metric in trial.metrics for trial in trials):
        return f"Each trial's {metric} is null, so none is ranked. A trial's notes say why."
    if metric != "train_loss":
        known = {name: None for trial in trials for name in trial.metrics}
        return f"No trial has a {metric} to be ranked by. Their numbers are: {', '.join(known)}."
    return (
        f"No trial has a {metric} to be ranked by. Have the step function return a "
        '"loss", or name a train.objective to score by.'
    )


def _judge(ranked: Sequence[Scored], criterion: _Criterion) -> _Verdict:
    """Says whether the first of these settings is ahead of all the others.

    It must beat every one. That needs no correction for their number, since a false claim needs a
    false result in the one test against the setting that is truly best.
    """
    objection = _why_untestable(ranked, criterion)
    if objection:
        return _Verdict(None, objection)
    best, *rivals = ranked
    verdicts = []
    for place, rival in enumerate(rivals, 2):
        verdict = _Comparison(best, rival, f"#{place}", criterion).verdict()
        if not verdict.ahead:
            return verdict
        verdicts.append(verdict)
    if len(rivals) == 1:
        return verdicts[0]
    others = "#3"
    if len(ranked) > 3:
        others = f"each of #3 to #{len(ranked)}"
    return _Verdict(True, f"{verdicts[0].text} It also beats {others}.")


def _why_untestable(ranked: Sequence[Scored], criterion: _Criterion) -> str | None:
    for place, setting in enumerate(ranked, 1):
        if not criterion.folds and _share_first_weights(setting):
            return (
                f"No lead is claimed: the seeds of #{place} share their first weights, so a lead "
                "could be the luck of that one start. The model's code may seed torch, load its "
                "weights, or be one instance for all seeds. Let it draw them afresh, or to share "
                "them on purpose, give them as start_from."
            )
    if len(ranked) == 1:
        text = "Only one setting has a result, so there is nothing to rank."
        if _seeds_vary_nothing(ranked[0]):
            text += f" {_SAME_RESULTS}"
        return text
    if all(len(setting) == 1 for setting in ranked):
        seeds = spelling.option("seeds", 5)
        return (
            f"With a single seed, the best cannot be told from noise. Start a sweep with {seeds}."
        )
    return None


def _share_first_weights(setting: Scored) -> bool:
    digests = [each.first_weights_sha256 for each in setting.values() if each.first_weights_sha256]
    return len(set(digests)) < len(digests)


def _seeds_vary_nothing(setting: Scored) -> bool:
    """Whether all of a setting's seeds gave the same result.

    It compares every metric, since an accuracy may well be the same where the losses are not.
    """
    first, *others = (trial.metrics for trial in setting.values())
    for other in others:
        for name, value in first.items():
            if not math.isclose(value or 0, other.get(name) or 0, rel_tol=_ROUNDING):
                return False
    return bool(others)


class _Comparison:
    """Tests the best setting against one other, on the seeds that both have finished."""

    def __init__(self, best: Scored, rival: Scored, rival_name: str, criterion: _Criterion) -> None:
        self._best = best
        self._rival = rival
        self._name = rival_name
        self._criterion = criterion
        seeds = sorted(best.keys() & rival.keys())
        self._best_scores = [criterion.score(best[seed]) for seed in seeds]
        self._rival_scores = [criterion.score(rival[seed]) for seed in seeds]
        self._differences = [
            ours - theirs
            for ours, theirs in zip(self._best_scores, self._rival_scores, strict=True)
        ]
        self._counted_seeds = f"{len(seeds)} {criterion.unit}s"
        largest = max(map(abs, self._best_scores + self._rival_scores), default=0)
        self._rounding = _ROUNDING * largest

    def verdict(self) -> _Verdict:
        name = self._name
        differences = self._differences
        if len(differences) < 2:
            return self._untold(f"fewer than two {self._criterion.unit}s finished in both.")
        is_constant = _seeds_vary_nothing(self._best) and _seeds_vary_nothing(self._rival)
        if max(map(abs, differences)) <= self._rounding:
            text = f"The best is not ahead of {name}: their scores are the same, to rounding."
            if is_constant:
                text += f" {_SAME_RESULTS}"
            return _Verdict(False, text)
        if is_constant:
            return _Verdict(None, f"No lead over {name} is claimed. {_SAME_RESULTS}")
        if stdev(differences) > self._rounding / 10:
            interval = statistics.mean_interval(differences, self._criterion.folds)
            return self._by_interval("paired", interval)
        return self._by_equal_leads()

    def _by_equal_leads(self) -> _Verdict:
        """Judges a difference that is the same on every seed."""
        evidence = (
            f"their difference is {fmean(self._differences):.3g} on each of {self._counted_seeds}"
        )
        if len(self._differences) >= _FEWEST_EQUAL_LEADS:
            return self._conclude(self._is_ahead(interval=None), evidence)
        # The spread between the seeds is all that is left to measure the noise by.
        if not self._criterion.folds and stdev(self._best_scores) > self._rounding:
            interval = statistics.difference_interval(self._best_scores, self._rival_scores)
            if self._is_ahead(interval):
                return self._by_interval("unpaired", interval)
        return self._untold(
            f"{evidence}, which a coarse score can give by chance. "
            f"It takes {_FEWEST_EQUAL_LEADS} such {self._criterion.unit}s."
        )

    def _by_interval(self, test: str, interval: statistics.Interval | None) -> _Verdict:
        assert interval
        evidence = (
            f"{test} over {self._counted_seeds}, the 95% interval of their difference is "
            f"{interval[0]:.3g} to {interval[1]:.3g}"
        )
        return self._conclude(self._is_ahead(interval), evidence)

    def _is_ahead(self, interval: statistics.Interval | None) -> bool:
        gain = self._criterion.gain
        is_beyond_rounding = gain(fmean(self._differences)) > self._rounding
        return is_beyond_rounding and all(gain(end) > 0 for end in interval or ())

    def _conclude(self, is_ahead: bool, evidence: str) -> _Verdict:
        name = self._name
        if not is_ahead:
            return _Verdict(False, f"The best is not ahead of {name} beyond noise: {evidence}.")
        if self._rival.keys() - self._best.keys():
            return _Verdict(
                None,
                f"No lead is claimed: the best has no result for a {self._criterion.unit} that "
                f"{name} finished, and may have lost its worst. Of the rest, {evidence}.",
            )
        return _Verdict(True, f"The best is ahead of {name} beyond noise: {evidence}.")

    def _untold(self, reason: str) -> _Verdict:
        return _Verdict(None, f"The best cannot be told from {self._name}: {reason}")
