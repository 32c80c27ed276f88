"""Cases that would give a plausible, wrong number."""

import importlib
import sys

import pytest
import torch

import gpurun
import toys
from support import cli_json, experiment, resume, run, stopped_at, toy, weights, write

CODE = """
import random
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
import gpurun

class Projected(nn.Linear):
    def __init__(self):
        super().__init__(16, 3)
        self.register_buffer("projection", torch.randn(4, 16), persistent=False)
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.shift = random.random()

    def forward(self, x):
        self.calls += self.training
        return super().forward(x @ self.projection + self.shift) * (1 + self.calls * self.training)

def sliced():
    layer = nn.Linear(4, 3)
    layer.weight = nn.Parameter(torch.randn(3, 8)[:, :4])
    return layer

class AlwaysDrops(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x))

def one_logit(model, batch):
    output = model(batch[0])
    return {"loss": bce_plus_l1(output[:, 0], batch[1]), "output": output}

def bce_plus_l1(output, target):
    return F.binary_cross_entropy_with_logits(output.flatten(), target.flatten().float())

def any_activation():
    return nn.Sequential(nn.Linear(4, 5), random.choice([nn.Tanh, nn.ReLU])(), nn.Linear(5, 3))

def scaled(divisor):
    return gpurun.Data(train=(torch.eye(40), torch.arange(40) % 2), divisor=divisor)

ROWS = torch.randn(40, 4), torch.arange(40) % 3

class Jittered:
    generator = np.random.default_rng(0)

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.tensor(self.generator.normal(size=4)), index % 3
"""


@pytest.fixture(autouse=True)
def code(here):
    (here / "mine.py").write_text(CODE)


def linear(name, outputs):
    return {"name": name, "in_features": 4, "out_features": outputs}


def accuracy(output, labels):
    return pytest.approx((output == labels).float().mean().item())


def test_what_the_state_dict_lacks_is_the_same_after_load_and_resume():
    document, (inputs, labels) = experiment(model="mine.py:Projected"), toys.blobs().test
    result = run(document)
    loss = torch.nn.functional.cross_entropy(gpurun.load(result)(inputs), labels)
    assert loss.item() == pytest.approx(result.metrics["test_loss"], rel=1e-5)
    assert resume(stopped_at(document, 3))["weights_sha256"] == result.weights_sha256


def test_a_parameter_that_is_a_slice_trains_as_with_torchs_optimizer():
    ours, torchs = (
        run(experiment(model="mine.py:sliced", optimizer={"name": name, "lr": 0.1}))
        for name in ("adam", "torch.optim:Adam")
    )
    torch.testing.assert_close(weights(ours.path), weights(torchs.path), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "train",
    [
        {"objective": "mine.py:one_logit"},
        {"loss": "mine.py:bce_plus_l1"},
        {"loss": "torch.nn:BCEWithLogitsLoss"},
    ],
)
def test_one_logit_for_two_classes_is_cut_at_zero(train):
    changes = {"model": linear("torch.nn:Linear", 1), "dataset": toy("blobs", classes=2)}
    result = run(experiment(train=train | {"epochs": 20}, **changes))
    inputs, labels = toys.blobs(classes=2).test
    assert result.metrics["test_accuracy"] == accuracy(
        gpurun.load(result)(inputs)[:, 0] > 0, labels
    )
    assert cli_json("predict", "last", "--values", "0,9,0,0")[0]["prediction"] == "class 1"


@pytest.mark.parametrize("name", ["cross-entropy", "torch.nn:CrossEntropyLoss"])
def test_a_label_that_the_loss_ignores_is_left_out_of_the_accuracy(name):
    result = run(experiment(train={"loss": {"name": name, "ignore_index": 0}}))
    inputs, labels = toys.blobs().test
    predicted = gpurun.load(result)(inputs).argmax(1)
    assert result.metrics["test_accuracy"] == accuracy(predicted[labels > 0], labels[labels > 0])


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"model": linear("mine.py:AlwaysDrops", 3)}, "training=self.training"),
        ({"train": None, "optimizer": None}, "the weights are untrained"),
    ],
)
def test_a_doubtful_model_gets_a_warning(capsys, changes, warning):
    run(experiment())
    assert not capsys.readouterr().err
    run(experiment() | changes)
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    "changes",
    [
        {"model": "mine.py:any_activation"},
        {"model": "mine.py:sliced", "dataset": "mine.py:ROWS"},
        {"dataset": "mine.py:Jittered"},
    ],
)
def test_a_trial_owes_nothing_to_the_seeds_beside_it(here, changes):
    document = experiment(train={"precision": "fp64"}, sweep={"metric": "train_loss"}, **changes)
    for trial in cli_json("sweep", write(here, document), "--seeds", 6)["trials"]:
        alone = run(document, seed=trial["seed"])
        assert trial["metrics"]["train_loss"] == pytest.approx(alone.metrics["train_loss"])


def test_resume_notices_a_change_in_how_rows_are_scaled():
    folder = stopped_at(experiment(dataset={"name": "mine.py:scaled", "divisor": 1}), 2)
    with pytest.raises(gpurun.InputError, match="the data has changed"):
        resume(folder, **{"dataset.divisor": 255})


def test_load_uses_the_runs_copy_of_a_helper_that_a_notebook_has_since_imported(here, monkeypatch):
    (here / "blocks.py").write_text("from torch.nn import ReLU as Activation")
    (here / "net.py").write_text(
        "from torch import nn\nimport blocks\n"
        "net = nn.Sequential(nn.Linear(4, 3), blocks.Activation())"
    )
    result = run(experiment(model="net.py:net"))
    (newer := here / "newer").mkdir()
    (newer / "blocks.py").write_text("from torch.nn import Sigmoid as Activation")
    monkeypatch.syspath_prepend(newer)
    assert "blocks" not in sys.modules
    own = importlib.import_module("blocks")
    assert type(gpurun.load(result)[1]) is torch.nn.ReLU
    assert sys.modules.pop("blocks") is own
