"""The splitter's rules, on seeded random rows."""

from itertools import pairwise

import numpy as np
import pytest

import gpurun
from gpurun.contract.copies import find_copies
from gpurun.contract.splitter import Splitter

SEEDS = range(30)


def held_out(targets, fraction=0.2, seed=0, **keys):
    context = gpurun.Context(seed=seed, data_dir=".")
    rows = gpurun.hold_out(targets, fraction, context, [], **keys)
    return np.isin(np.arange(len(targets)), rows.get("test", []))


def folds(targets, count, seed=0, **keys):
    each = [gpurun.Fold(index=index, count=count, seed=seed) for index in range(count)]
    return np.array([fold.validates(targets, **keys) for fold in each])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_group_is_never_parted_and_the_share_is_near(seed):
    draw = np.random.default_rng(seed)
    groups = draw.integers(draw.integers(40, 200), size=1000)
    targets = draw.integers(3, size=1000) if seed % 2 else draw.normal(size=1000)
    is_test = held_out(targets, seed=seed, groups=groups)
    assert not set(groups[is_test]) & set(groups[~is_test])
    assert 150 <= is_test.sum() <= 250
    parts = folds(targets, 5, seed, groups=groups)
    assert (parts.sum(0) == 1).all() and np.ptp(parts.sum(1)) < 100
    assert sum(len(set(groups[part])) for part in parts) == len(set(groups))


@pytest.mark.parametrize("seed", SEEDS)
def test_times_hold_out_the_latest_and_folds_go_forward(seed):
    draw = np.random.default_rng(seed)
    times = draw.integers(100, size=600).astype("datetime64[D]")
    targets = draw.integers(2, size=600)
    is_test = held_out(targets, seed=seed, times=times)
    assert times[is_test].min() > times[~is_test].max()
    assert 110 <= is_test.sum() <= 130
    parts = folds(targets, 4, seed, times=times)
    stretches = [times[~parts.any(0)], *(times[part] for part in parts)]
    assert all(one.max() < other.min() for one, other in pairwise(stretches))


def test_a_row_without_a_time_is_trained_on():
    times = np.arange(20.0)
    times[[3, 19]] = np.nan
    assert np.flatnonzero(held_out(np.zeros(20), times=times)).tolist() == [15, 16, 17, 18]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_class_with_two_units_is_on_both_sides(seed):
    draw = np.random.default_rng(seed)
    targets = np.concatenate([np.zeros(300, int), *(np.full(n, n) for n in (1, 2, 3, 4))])
    targets = draw.permutation(targets)
    is_test = held_out(targets, 0.1, seed)
    assert set(targets[is_test]) == {0, 2, 3, 4} and set(targets[~is_test]) == {0, 1, 2, 3, 4}
    labels = draw.random((300, 4)) < [0.5, 0.2, 0, 0]
    labels[draw.choice(300, 2, replace=False), 2] = True
    is_test = held_out(labels, 0.1, seed)
    assert labels[is_test].any(0).tolist() == labels[~is_test].any(0).tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("targets", [np.zeros(90), np.arange(90) % 2])
def test_a_few_large_groups_give_one(targets):
    assert held_out(targets, 0.1, groups=np.arange(90) // 30).sum() == 30


def test_one_huge_set_of_copies_is_trained_on():
    inputs = np.random.default_rng(0).normal(size=(1000, 4))
    inputs[:500] = 0
    for seed in SEEDS:
        is_test = held_out(np.zeros(1000), seed=seed, inputs=inputs)
        assert is_test.sum() == 200 and not is_test[:500].any()


def test_rows_without_a_rule_are_those_of_release_0_2():
    """The expected rows are what that release drew."""
    targets = np.arange(20) % 3
    assert np.flatnonzero(held_out(targets, 0.3, seed=5)).tolist() == [6, 7, 10, 11, 15, 17]
    assert np.flatnonzero(folds(targets, 3, seed=5)[1]).tolist() == [1, 3, 5, 14, 16, 18, 19]


@pytest.mark.parametrize("seed", range(10))
def test_few_values_repeat_by_chance_and_many_do_not(seed):
    draw = np.random.default_rng(seed)
    codes = draw.integers(4, size=(800, 3))
    one_hot = np.eye(4)[codes].reshape(800, -1)
    for by_chance in (codes, one_hot, draw.integers(18, 90, 800), draw.integers(2, size=(800, 12))):
        assert find_copies(by_chance) is None
    for width in (2, 12):
        originals = draw.normal(size=(200, width)).round(3)
        assert find_copies(originals) is None
        assert len(set(find_copies(np.tile(originals, (4, 1))))) == 200
        assert len(set(find_copies(np.vstack([originals, originals[:1]])))) == 200


def test_what_cannot_be_split_is_named():
    with pytest.raises(gpurun.InputError, match="3 training groups cannot make 4 folds"):
        folds(np.zeros(30), 4, groups=np.arange(30) % 3)
    with pytest.raises(gpurun.InputError, match="`times` needs one value for each of the 30 rows"):
        Splitter.of(np.zeros(30), times=[1, 2])
    with pytest.raises(gpurun.InputError, match="texts such as 2024-12-31"):
        Splitter.of(np.zeros(2), times=["31/01/2024", "01/02/2024"])
    with pytest.raises(gpurun.InputError, match="28 of 30 rows have the latest time"):
        held_out(np.zeros(30), times=np.arange(30).clip(0, 2))
