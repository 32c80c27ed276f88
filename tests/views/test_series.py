import numpy as np

from gpurun.store.records import HistoryLine
from gpurun.views.report import curves, series

STEPS = 40_000


def history(losses, validation):
    for step, loss in enumerate(losses.tolist(), 1):
        metrics = {"recent_loss": loss, "validation_loss": validation.get(step)}
        yield HistoryLine(format=1, step=step, epoch=1, metrics=metrics)


def test_a_long_curve_is_thinned_and_keeps_its_ends_its_spikes_and_its_outline():
    losses = np.random.default_rng(0).uniform(1, 2, STEPS)
    losses[[12_344, 30_001]] = 50, 0.01
    validation = {1: 3.0, 2: 2.5, 3: 2.7, 4: 2.6, 777: 2.0, STEPS: 1.5}
    found = series.read(history(losses, validation))
    points = found.points["train", "loss"]
    assert len(points) < 1000 and points == sorted(points)
    assert all(losses[int(step) - 1] == value for step, value in points)
    assert {(1, losses[0]), (12_345, 50), (30_002, 0.01), (STEPS, losses[-1])} <= set(points)
    for start in range(0, STEPS, 1000):
        near = [value for step, value in points if start - 100 < step <= start + 1100]
        stretch = losses[start : start + 1000]
        assert min(near) <= stretch.min() and stretch.max() <= max(near)
    assert found.points["validation", "loss"] == list(validation.items())
    assert len(curves.plots([found])[0].svg) < 50_000


def test_points_far_apart_outlast_a_dense_start():
    validation = dict.fromkeys(range(1, 2000), 1.0) | {s: 1 / s for s in range(3000, STEPS, 500)}
    points = series.read(history(np.ones(STEPS), validation)).points["validation", "loss"]
    assert [p for p in points if p[0] >= 3000] == [p for p in validation.items() if p[0] >= 3000]
