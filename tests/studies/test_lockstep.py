"""A stack that runs ahead leaves each seed as if it had been given a turn at every step."""

import time
from contextlib import ExitStack

import pytest

from gpurun.data.indexed_batches import TensorBatches
from gpurun.process.signals import Stop
from gpurun.runner.recorder import Recorder
from gpurun.studies.sweep import lockstep
from gpurun.training import loop
from support import built, experiment, history, toy

SETTINGS = {
    "uneven batches": {"train": {"log_every_steps": 7, "evaluate_every_epochs": 2}},
    "by steps": {"train": {"steps": 43, "evaluate_every_steps": 12, "log_every_steps": 200}},
    "warm-up": {"scheduler": {"name": "cosine", "warmup_steps": 3}},
    "early stop": {"train": {"validation": 0.2, "early_stop": {"patience": 1}, "epochs": 30}},
    "diverging": {"optimizer": {"name": "sgd", "lr": 1e30}},
}


def trained(stop=None, **changes):
    """Trains three seeds as a stack, and returns all that they have stored of the training."""
    train = {"epochs": 5, "engine": "stacked", **changes.pop("train", {})}
    document = experiment(dataset=toy("blobs", rows=100), train=train, **changes)
    recorders = []
    with ExitStack() as cleanup:
        for seed in range(3):
            training = cleanup.enter_context(built(document | {"seed": seed}))
            recorder = Recorder.create(training, {}, time.perf_counter())
            recorders.append(cleanup.enter_context(recorder))
        lockstep.train(recorders, stop or Stop())
    return [stored_by(recorder) for recorder in recorders]


def stored_by(recorder):
    record = recorder.folder.record()
    stored = {key: getattr(record, key) for key in ("status", "steps", "metrics", "error")}
    stored["history"] = history(record.path)
    for file in recorder.folder.path.glob("*.safetensors"):
        stored[file.name] = file.read_bytes()
    return stored


def assert_same_without_running_ahead(monkeypatch, train):
    found = train()
    monkeypatch.setattr(loop, "_MOST_QUIET_STEPS", 0)
    assert found == train()
    return found


@pytest.mark.parametrize("name", SETTINGS)
def test_running_ahead_changes_nothing_that_is_stored(monkeypatch, name):
    found = assert_same_without_running_ahead(monkeypatch, lambda: trained(**SETTINGS[name]))
    status = "failed" if name == "diverging" else "finished"
    assert {seed["status"] for seed in found} == {status}


def before_reading(monkeypatch, step, action):
    read = TensorBatches._begin_epoch

    def begin_epoch(source, number):
        if number * source.steps_per_epoch == step:
            action()
        read(source, number)

    monkeypatch.setattr(TensorBatches, "_begin_epoch", begin_epoch)


def test_a_stop_request_does_not_wait_for_the_next_logged_step(monkeypatch):
    stop = Stop()
    before_reading(monkeypatch, 14, lambda: setattr(stop, "signal_number", 15))
    for seed in trained(stop, train={"evaluate_every_epochs": 5}):
        assert (seed["status"], seed["steps"]) == ("interrupted", 16)


def test_a_failure_among_quiet_steps_is_saved_at_its_own_step(monkeypatch):
    before_reading(monkeypatch, 14, lambda: 1 / 0)
    first, *others = assert_same_without_running_ahead(
        monkeypatch, lambda: trained(train={"evaluate_every_epochs": 5})
    )
    assert "ZeroDivisionError" in first["error"]
    assert (first["steps"], "checkpoint.safetensors" in first) == (14, True)
    assert all("another seed's turn" in seed["error"] for seed in others)
