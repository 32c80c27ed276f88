"""A new run decides its Setup and stores it. A resume and `predict` read it."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

import gpurun
from gpurun.config.files import open_source
from gpurun.config.resolve import resolve
from gpurun.contract import holding_out
from gpurun.contract.splitter import Splitter
from gpurun.runtime.runtime import open_runtime
from gpurun.setup import deciding, task
from gpurun.setup.outputs.reader import OutputReader
from gpurun.setup.sharing import Shared
from gpurun.training.build import build
from support import assert_same_run, built, experiment, host, resume, run, stopped_at

ADDED_SINCE_0_2 = (
    *("held_out", "raw_shape", "settings", "loss"),
    *("loss_class_axis", "metric_decoder", "doubt"),
)
SOFTMAX = """
import torch
from torch import nn

def rows():
    x = torch.randn(40, 2, 2, generator=torch.Generator().manual_seed(0))
    return x, (x[:, 0, 0] > 0).long()

def net():
    return nn.Sequential(nn.Linear(4, 2), nn.Softmax(1))
"""


@pytest.fixture(params=[{"validation": 0.2}, {"folds": 3}])
def job(request, here):
    """A table whose test rows the data set draws, and whose validation rows are drawn too."""
    draws = random.Random(0)
    rows = [(draws.random(), draws.random()) for _ in range(90)]
    lines = [f"{a},{b},{'yes' if a > b else 'no'}" for a, b in rows]
    (here / "t.csv").write_text("\n".join(["a,b,y", *lines]))
    train = {"epochs": 3, "batch_size": 8, **request.param}
    return experiment(dataset={"name": "table", "path": "t.csv", "target": "y"}, train=train)


def change_the_splitters(monkeypatch):
    lots = Splitter._lots
    monkeypatch.setattr(Splitter, "_lots", lambda self, seed, purpose: lots(self, 99, purpose))


def forbid_inferring(monkeypatch):
    def fail(*arguments, **keywords):
        pytest.fail("something was inferred")

    monkeypatch.setattr(task, "describe", fail)
    monkeypatch.setattr(deciding, "fit_preprocessing", fail)
    monkeypatch.setattr(OutputReader, "read", fail)
    monkeypatch.setattr(Splitter, "_lots", fail)


def as_release_0_2_stored(folder):
    file = folder / "data.json"
    stored = json.loads(file.read_text())
    file.write_text(json.dumps({k: v for k, v in stored.items() if k not in ADDED_SINCE_0_2}))


def test_a_resume_keeps_its_rows_when_the_splitters_have_changed(job, monkeypatch):
    whole = run(job)
    stopped = stopped_at(job, 9)
    change_the_splitters(monkeypatch)
    assert run(job).weights_sha256 != whole.weights_sha256
    assert_same_run(resume(stopped), whole)


def test_a_resume_infers_nothing(job, monkeypatch):
    whole = run(job)
    stopped = stopped_at(job, 9)
    forbid_inferring(monkeypatch)
    assert_same_run(resume(stopped), whole)


def test_an_old_run_draws_its_rows_again_on_a_resume(job, monkeypatch):
    with monkeypatch.context() as patched:
        old_source = lambda document: replace(open_source(document), has_old_rules=True)  # noqa: E731
        patched.setattr("support.open_source", old_source)
        patched.setattr("gpurun.drafting.draft.open_source", old_source)
        whole = run(job)
        stopped = stopped_at(job, 9)
    as_release_0_2_stored(stopped)
    assert_same_run(resume(stopped), whole)


def test_predict_draws_nothing_for_an_old_run(job, monkeypatch):
    whole = run(job)
    before = gpurun.predict(whole, "t.csv")
    as_release_0_2_stored(whole.path)
    forbid_inferring(monkeypatch)
    assert gpurun.predict(whole, "t.csv").equals(before)


def test_more_rows_are_named_before_the_stored_ones_are_applied(job, here):
    stopped = stopped_at(job, 9)
    (here / "t.csv").write_text((here / "t.csv").read_text() + "\n0.5,0.25,yes" * 10)
    with pytest.raises(gpurun.InputError, match=r"the data has changed.*its rows were"):
        resume(stopped)


def test_a_damaged_setup_is_named(job):
    stopped = stopped_at(job, 9)
    file = stopped / "data.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"decoder": {"task": 3}}))
    with pytest.raises(gpurun.InputError, match=r"data\.json is damaged: decoder\.task"):
        resume(stopped)


@pytest.mark.parametrize("rows", [0, 1, 8, 9, 1000])
def test_a_mask_comes_back_whole(rows):
    is_held_out = np.random.default_rng(rows).random(rows) < 0.3
    stored = json.loads(json.dumps(holding_out.Mask.of(is_held_out)))
    assert np.array_equal(holding_out.Mask(*stored).unpacked(), is_held_out)


def test_later_seeds_decide_nothing_and_are_as_if_alone(here, monkeypatch):
    (here / "own.py").write_text(SOFTMAX)
    namespace = {}
    exec(SOFTMAX, namespace)
    document = experiment(model="own.py:net", dataset=namespace["rows"]())

    def outcome(training):
        weights = [each.tolist() for each in training.learner.model.parameters()]
        return training.setup, training.inbox.take(), weights

    with built(document | {"seed": 1}) as training:
        alone = outcome(training)
    assert alone[0].preprocess.flatten and any("softmax" in m.text for m in alone[1])

    context = host()
    shared = Shared()
    first, second = (resolve(open_source(document | {"seed": n}), context.registry) for n in (0, 1))
    with open_runtime(first, context) as runtime:
        build(first, runtime, shared=shared)
        forbid_inferring(monkeypatch)
        assert outcome(build(second, runtime, shared=shared)) == alone


def test_an_old_sweeps_waiting_trial_takes_rows_of_0_and_1_for_a_regression_as_before(here):
    x = np.random.default_rng(0).normal(size=(40, 3))
    np.savez(here / "flags.npz", x=x, y=(x > 0) * 1.0)
    source = open_source(experiment(dataset={"name": "npz", "path": "flags.npz"}))

    def task_of(source):
        context = host()
        resolved = resolve(source, context.registry)
        with open_runtime(resolved, context) as runtime:
            return build(resolved, runtime).setup.info.task

    assert task_of(source) == "multi-label"
    assert task_of(replace(source, has_old_rules=True)) == "regression"
