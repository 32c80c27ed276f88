import json

import pytest

from real_data import skip_or_fail
from support import experiment, history, resume, run, stopped_at


def test_a_tracker_hears_what_the_history_holds(stand_in_backends, tmp_path):
    result = run(experiment(trackers=[{"name": "diary", "path": tmp_path / "diary"}]))
    heard = [json.loads(line) for line in (tmp_path / "diary").read_text().splitlines()]
    logged = [["log", line["step"], line["metrics"]] for line in history(result.path)]
    assert heard == [["start", "running"], *logged, ["finish", "finished"]]


@pytest.mark.parametrize("method", ["start", "log", "finish"])
def test_a_tracker_that_raises_costs_one_warning(stand_in_backends, tmp_path, capsys, method):
    tracker = {"name": "diary", "path": tmp_path / "diary", "fails_in": method}
    assert run(experiment(trackers=[tracker])).weights_sha256 == run(experiment()).weights_sha256
    assert capsys.readouterr().err.count("the server is away") == 1


def test_tensorboard_reads_back_the_history_across_a_resume():
    try:
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    except ImportError:
        skip_or_fail("tensorboard is not installed")
    folder = stopped_at(experiment(trackers=["tensorboard"], train={"epochs": 3}), 5)
    resume(folder)
    points = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("test_loss")
    wanted = {line["step"]: line["metrics"]["test_loss"] for line in history(folder)}
    assert len(points) == 3
    assert {point.step: point.value for point in points} == pytest.approx(wanted)
