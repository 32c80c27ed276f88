import math
import random
import runpy

import pytest
from scipy import stats

from gpurun.store.records import Trial
from gpurun.studies import statistics
from gpurun.studies.sweep.ranking import rank
from support import TESTS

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
            metrics={"m": value, "loss": float(seed)},
        )
        for index, values in enumerate(groups)
        for seed, value in enumerate(values)
    ]
    seeds = len(groups[0])
    return rank(
        [trials[start : start + seeds] for start in range(0, len(trials), seeds)], "m", direction
    )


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
        (([1.0, 1.5, 0.5], [1.2, 1.4, 0.7]), False, "is not ahead"),
        (([1.0, 1.0], [1.0, 1.0]), False, "is not ahead"),
        (([1.0], [9.0]), None, "single seed"),
    ],
)
def test_the_verdict_claims_only_what_the_seeds_show(groups, ahead, words):
    result = ranked("min", *groups)
    assert (result.best.settings, result.ahead) == ({"lr": 0}, ahead)
    assert words in result.verdict


@pytest.mark.parametrize("direction", ["min", "max"])
def test_the_verdict_is_scipys_paired_test_against_every_other_setting(direction):
    chance, claimed = random.Random(0), 0
    for _ in range(200):
        luck = [chance.gauss(0, 5) for _ in range(chance.randint(2, 6))]
        leads = [chance.gauss(0, 3) for _ in range(chance.randint(2, 4))]
        result = ranked(direction, *([chance.gauss(x + lead, 1) for x in luck] for lead in leads))
        tests = [stats.ttest_rel(result.best.values, rival.values) for rival in result.groups[1:]]
        assert result.ahead == all(test.pvalue < 0.05 for test in tests)
        low, high = next((t for t in tests if t.pvalue >= 0.05), tests[0]).confidence_interval()
        assert f"{low:.3g} to {high:.3g}" in result.verdict
        claimed += result.ahead
    assert 40 < claimed < 160


def test_scores_are_paired_by_seed_and_not_by_position():
    result = ranked("max", [0.99, 0.52, 0.73, 0.621, 0.825], [None, 0.5, 0.7, 0.6, 0.8])
    paired = stats.ttest_rel([0.52, 0.73, 0.621, 0.825], [0.5, 0.7, 0.6, 0.8])
    low, high = paired.confidence_interval()
    assert result.ahead
    assert f"4 seeds, the 95% interval of their difference is {low:.3g} to {high:.3g}" in (
        result.verdict
    )


@pytest.mark.parametrize(
    ("groups", "ahead", "words"),
    [
        (([0.9, 0.8], [0.85, 0.75]), None, "coarse"),
        (([0.95, 0.9, 0.85], [0.85, 0.8, 0.75]), None, "coarse"),
        (([1.0] * 3, [0.75] * 3), None, "coarse"),
        (([1.0] * 5, [0.75] * 5), True, "0.25 on each of 5 seeds"),
        (([1 + 2e-7, 2 + 3e-7, 3 + 2.5e-7], [1.0, 2.0, 3.0]), False, "to rounding"),
        (([0.9, 0.8, 0.7], [0.88, 0.781, 0.679], [0.6, 0.7, 0.9]), False, "not ahead of #3"),
        (([0.9, 0.8, 0.85, None], [0.5, 0.41, 0.44, 0.3]), None, "may have lost its worst"),
        (([0.9, 0.8, 0.85, None], [0.5, 0.41, 0.44, None]), True, "over 3 seeds"),
        (([0.9, 0.8, 0.7], [0.5, None, None]), None, "fewer than two seeds"),
        (([0.9, 0.8, 0.7], [0.5, 0.41, 0.3], [None] * 3), True, "not tested against the 1"),
        # The higher mean comes from a seed that the other lacks.
        (([9.0, 0.5, 0.6, 0.7], [None, 0.7, 0.81, 0.9]), False, "is not ahead"),
    ],
)
def test_the_verdict_is_not_falsely_certain(groups, ahead, words):
    result = ranked("max", *groups)
    assert (result.best.settings, result.ahead) == ({"lr": 0}, ahead)
    assert words in result.verdict


def test_simulated_sweeps_claim_few_false_leads_and_find_a_steady_one():
    benchmark = runpy.run_path(TESTS.parent / "benchmarks" / "verdicts.py")
    for settings, seeds, rows in [(2, 2, 50), (2, 3, 100), (2, 5, None), (10, 5, None)]:
        assert benchmark["false_claims"](200, [0] * settings, seeds, rows) <= 0.08
    assert benchmark["found"](200, [2, 0]) >= 0.8
