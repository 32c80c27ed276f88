import math
import random

import pytest
from scipy import stats

from gpurun.store.records import Trial
from gpurun.studies import statistics
from gpurun.studies.sweep.ranking import rank

FIRST, SECOND = [1.2, 1.9, 1.4, 1.6, 1.1], [0.7, 1.3, 0.2]


def test_intervals_match_scipys():
    assert statistics.mean_interval(FIRST) == pytest.approx(
        stats.ttest_1samp(FIRST, 0).confidence_interval()
    )
    welch = stats.ttest_ind(FIRST, SECOND, equal_var=False).confidence_interval()
    assert statistics.difference_interval(FIRST, SECOND) == pytest.approx(welch)
    assert statistics.mean_interval([1.0]) is statistics.difference_interval(FIRST, [1.0]) is None


def test_a_ratios_interval_holds_the_truth_despite_a_drifting_machine():
    chance, held = random.Random(0), 0
    for _ in range(300):
        drift = [chance.uniform(1, 3) for _ in range(9)]
        slow, fast = ([k * d * math.exp(chance.gauss(0, 0.1)) for d in drift] for k in (1.5, 1))
        low, high = statistics.ratio(slow, fast, paired=True)[1]
        held += 1 < low <= 1.5 <= high
    assert held >= 0.95 * 300


def ranked(direction, *groups):
    trials = [
        Trial(
            id=f"{index}.{seed}",
            settings={"lr": index},
            seed=seed,
            status="failed" if value is None else "finished",
            metrics={"m": value},
        )
        for index, values in enumerate(groups)
        for seed, value in enumerate(values)
    ]
    return rank(trials, len(groups[0]), "m", direction)


def test_settings_are_ranked_by_their_mean_with_failures_counted():
    result = ranked("max", [None] * 3, [0.5, 0.99, 0.5], [0.9, None, 0.8])
    summary = [(g.settings["lr"], g.n, g.failed) for g in result.groups]
    assert summary == [(2, 2, 1), (1, 3, 0), (0, 0, 3)]
    assert (result.best.mean, result.best.run) == (pytest.approx(0.85), "2.0")
    assert "1 of its seeds that failed" in result.verdict


@pytest.mark.parametrize(
    ("groups", "ahead", "words"),
    [
        (([1.0, 1.1, 0.9], [2.0, 2.1, 1.9]), True, "is ahead"),
        (([1.0, 1.5, 0.5], [1.2, 1.6, 0.7]), False, "is not ahead"),
        (([1.0, 1.0], [1.0, 1.0]), False, "is not ahead"),
        (([1.0], [9.0]), None, "single seed"),
    ],
)
def test_the_verdict_claims_only_what_the_seeds_show(groups, ahead, words):
    result = ranked("min", *groups)
    assert (result.best.settings, result.ahead) == ({"lr": 0}, ahead)
    assert words in result.verdict
