"""Weights that do not train are written once."""

import pytest
import torch

import gpurun
from support import assert_resumes_exactly, experiment, resume, run, stopped_at, weights

PARTS = """
import gpurun, torch
from torch import nn

def net():
    body = nn.Sequential(nn.Linear(4, 700), nn.Linear(700, 700), nn.Linear(700, 4))
    return nn.Sequential(body.requires_grad_(False), nn.Linear(4, 3))

class Drifts(gpurun.Callback):
    def on_step(self, run):
        run.model[0][1].weight.data.mul_(0.99)
"""
FROZEN_BYTES = 4 * 700 * 700
BEST = {"validation": 0.2, "early_stop": {"patience": 9}}


@pytest.fixture(autouse=True)
def parts(here):
    (here / "parts.py").write_text(PARTS)


def size(*files):
    return sum(file.stat().st_size for file in files if file.is_file())


@pytest.mark.parametrize("changes", [{}, {"callbacks": ["ema"], "train": BEST}])
def test_a_save_writes_little_and_the_finished_run_holds_them_once(changes):
    document = experiment(model="parts.py:net", **changes)
    folder = stopped_at(document, 5)
    assert size(folder / "checkpoint.safetensors") < FROZEN_BYTES / 50
    assert FROZEN_BYTES < size(folder / "frozen.safetensors") < 1.05 * FROZEN_BYTES
    assert gpurun.load(folder)[0][1].weight.equal(weights(run(document).path)["0.1.weight"])
    resume(folder)
    assert size(*folder.rglob("*")) < 1.05 * size(folder / "model.safetensors")
    longer = resume(folder, **{"train.epochs": 3})
    assert longer["weights_sha256"] == run(document, **{"train.epochs": 3}).weights_sha256


@pytest.mark.parametrize("callback", ["parts.py:Drifts", {"name": "unfreeze", "after_steps": 3}])
def test_a_frozen_weight_that_changes_after_all_is_saved(callback):
    train = {"checkpoint_every_seconds": 1e-9, **BEST}
    document = experiment(model="parts.py:net", callbacks=[callback], train=train)
    whole = assert_resumes_exactly(document, [2, 5])
    longer = resume(whole.path, **{"train.epochs": 3})
    assert longer["weights_sha256"] == run(document, **{"train.epochs": 3}).weights_sha256


def test_a_checkpoint_without_them_is_refused_by_name():
    folder = stopped_at(experiment(model="parts.py:net"), 5)
    (folder / "frozen.safetensors").unlink()
    with pytest.raises(gpurun.InputError, match="lacks its frozen weights"):
        gpurun.predict(folder, torch.zeros(1, 4))
