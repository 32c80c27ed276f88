"""One run on two real processes, which talk over loopback."""

import json
import sys

import pytest
import torch

from support import (
    cli_json,
    experiment,
    history,
    run,
    runs_dir,
    torchrun,
    toy,
    two_ranks,
    weights,
    write,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback device"),
]

STOPPABLE = """
import os, signal
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))
        self.steps = 0

    def forward(self, x):
        self.steps += self.training
        if os.environ["RANK"] == "1" and os.environ.get("STOP_AT") == str(self.steps):
            os.kill(os.getpid(), signal.SIGTERM)
        return super().forward(x)
"""


@pytest.mark.parametrize(
    ("rows", "train"),
    [
        pytest.param(46, {"epochs": 5}, id="a last batch of one row"),
        pytest.param(
            50,
            {
                "epochs": 10,
                "accumulate": 3,
                "loss": {"name": "cross-entropy", "class_weights": [1, 5, 0.2]},
            },
            id="an uneven last batch, accumulation and class weights",
        ),
    ],
)
def test_two_ranks_match_one_process(tmp_path, rows, train):
    same = {"batch_size": 15, "precision": "fp64", "engine": "eager", "log_every_steps": 3}
    document = experiment(
        dataset=toy("blobs", rows=rows, test_rows=15),
        # Adam would hide a gradient of the wrong scale.
        optimizer={"name": "sgd", "lr": 0.1, "momentum": 0.9},
        train=same | train,
    )
    output, _ = two_ranks("exp", write(tmp_path, document))
    two = json.loads(output)
    assert [folder.name for folder in runs_dir().iterdir()] == [two["id"]]
    assert (two["status"], two["steps"], two["ranks"]) == ("finished", 20, 2)

    one = cli_json("show", run(document).id)
    torch.testing.assert_close(weights(two["path"]), weights(one["path"]), rtol=0, atol=1e-12)
    assert two["metrics"] == pytest.approx(one["metrics"], abs=1e-12)
    assert len(two["predictions"]) == 15
    for own, alone in zip(two["predictions"], one["predictions"], strict=True):
        assert all(own[key] == alone[key] for key in ("input", "target", "prediction"))
    for own, alone in zip(history(two["path"]), history(one["path"]), strict=True):
        assert own["metrics"] == pytest.approx(alone["metrics"], abs=1e-12)


def test_a_model_without_weights_is_scored_on_fewer_rows_than_ranks(tmp_path):
    document = {
        "model": {"name": "torch.nn:Identity"},
        "dataset": toy("blobs", features=3, test_rows=1),
        "device": {"name": "cpu"},
    }
    two = json.loads(two_ranks("exp", write(tmp_path, document))[0])
    assert two["metrics"] == run(document).metrics


def test_a_signal_to_one_rank_stops_both_and_resuming_changes_no_bit(tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(STOPPABLE)
    file = write(tmp_path, experiment(model={"name": "net.py:Net"}, train={"epochs": 4}))
    straight = json.loads(torchrun("exp", file)[0])
    assert (straight["ranks"], straight["threads"]) == (2, 1)

    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "5")
        output, errors = torchrun("exp", file, status=1)
    stopped = cli_json("show", "last")
    assert (output, stopped["status"], stopped["steps"]) == ("", "interrupted", 5)
    assert errors.count("Stopped and saved at step 5.") == 1
    assert f"torchrun --nproc-per-node 2 -m gpurun resume {stopped['id']}" in errors
    assert "Error: " not in errors.partition("ChildFailedError")[0]

    resumed = json.loads(torchrun("resume", stopped["id"])[0])
    assert (resumed["id"], resumed["status"]) == (stopped["id"], "finished")
    assert resumed["weights_sha256"] == straight["weights_sha256"]
    assert history(resumed["path"]) == history(straight["path"])


def test_a_killed_rank_ends_the_run(tmp_path, monkeypatch):
    # Or torchrun may end the other rank before that has printed its error.
    monkeypatch.setenv("PET_MONITOR_INTERVAL", "5")
    document = experiment(model=toy("Fragile", fault="kill", after=3, rank=1))
    output, errors = torchrun("exp", write(tmp_path, document), status=1)
    assert output == ""
    assert "Error: another rank has stopped" in errors
    record = cli_json("show", "last")
    assert (record["status"], record["steps"]) == ("failed", 3)


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ("1,1", "ranks 0 and 1 would share cards:0"),
        ("2,0", "rank 0 is on cards:0 and rank 1 on cpu"),
    ],
)
def test_ranks_need_a_card_each(tmp_path, stand_in_backends, monkeypatch, cards, expected):
    monkeypatch.setenv("CARDS", cards)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    _, errors = two_ranks("exp", write(tmp_path, experiment(device="auto")), status=2)
    assert expected in errors
    assert not list(runs_dir().glob("*"))


def test_each_rank_takes_its_own_card(tmp_path, stand_in_backends, monkeypatch):
    monkeypatch.setenv("CARDS", "2,2")
    record = json.loads(two_ranks("exp", write(tmp_path, experiment(device="auto")))[0])
    assert (record["status"], record["device"]["id"], record["ranks"]) == ("finished", "cards:0", 2)


def test_wrong_input_is_explained_and_leaves_no_folder(tmp_path):
    document = experiment(train={"loss": {"name": "cross-entropy", "class_weights": [1, 2]}})
    output, errors = two_ranks("exp", file := write(tmp_path, document), status=2)
    assert output == ""
    assert f"Error: {file}: train.loss.class_weights: 2 numbers, 3 classes" in errors
    assert not list(runs_dir().glob("*"))
