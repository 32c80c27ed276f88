"""Mistakes that would otherwise crash late, or give a wrong result without a word."""

import math

import pytest

import gpurun
import toys
from stand_ins import watching
from support import cli, cli_json, experiment, run, runs_dir, toy, write

CODE = """
import torch
from torch import nn

def labelled(label):
    return torch.zeros(4, 4), torch.tensor([0, 1, 2, label])

def row_by_row(label):
    import gpurun
    rows = [(torch.zeros(4), y) for y in (0, 1, 2, 0, 1, label)]
    return gpurun.Data(train=rows, classes=["a", "b", "c"])

def squashed():
    return nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())

class Squeezed(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze(1)

def strangers(parameters):
    return torch.optim.SGD(nn.Linear(4, 3).parameters())
"""


def linear(outputs):
    return {"name": "torch.nn:Linear", "in_features": 4, "out_features": outputs}


CASES = {
    "label beyond the outputs": (
        {"model": linear(3), "dataset": {"name": "mine.py:labelled", "label": 3}},
        "the label 3, outside 0 to 2",
    ),
    "label that torch would skip": (
        {"dataset": {"name": "mine.py:labelled", "label": -100}},
        "the label -100",
    ),
    "nll on logits": ({"train": {"loss": "nll"}}, "needs log-probabilities"),
    "torch's nll on logits": ({"train": {"loss": "torch.nn:NLLLoss"}}, "needs log-probabilities"),
    "broadcast": ({"model": linear(1), "dataset": toy("numbers")}, "broadcast"),
    "broadcast in torch's loss": (
        {"model": linear(1), "dataset": toy("numbers"), "train": {"loss": "torch.nn:HuberLoss"}},
        "broadcast",
    ),
    "mse on labels": ({"train": {"loss": "mse"}}, 'Set train.loss = "cross-entropy"'),
    "two sigmoids": (
        {"model": "mine.py:squashed", "dataset": toy("numbers", outputs=1, binary=True)},
        "already ends with one",
    ),
    "a loss with weights to train": ({"train": {"loss": "torch.nn:PReLU"}}, "would not be trained"),
    "too large": ({"model": {"name": "mlp", "widths": [10**6, 10**6]}}, "memory"),
    "another copy's optimizer": ({"optimizer": "mine.py:strangers"}, "another copy of the model"),
    "wrong input size": (
        {"dataset": toy("blobs", features=5), "model": linear(3)},
        "(3, 5) float32",
    ),
    "flip on a table": ({"preprocess": {"flip": True}}, "needs (channels, height, width)"),
    "nothing to train": ({"model": "threshold-net", "dataset": "preferences"}, "nothing to train"),
    "a precision that the device lacks": ({"train": {"precision": "tf32"}}, "it has no tf32"),
    "an engine that the device lacks": ({"train": {"engine": "graph"}}, "has no engine 'graph'"),
}


@pytest.fixture(autouse=True)
def code(here):
    (here / "mine.py").write_text(CODE)


@pytest.mark.parametrize("case", CASES)
def test_it_is_refused_before_a_run_folder_exists(here, case):
    changes, expected = CASES[case]
    message = cli("exp", write(here, experiment(**changes)), status=2).stderr
    assert "toy.toml" in message
    assert expected in message
    assert not runs_dir().exists()


def test_a_datasets_bad_label_is_caught_when_its_row_is_read():
    with pytest.raises(gpurun.InputError, match="the label 7, outside 0 to 2"):
        run(experiment(dataset={"name": "mine.py:row_by_row", "label": 7}))


def test_a_model_that_fits_only_until_it_trains_is_refused(stand_in_backends):
    with pytest.raises(gpurun.InputError, match="too large for memory: training it needs"):
        run(experiment(device={"name": "recorder", "free_bytes": 600}))
    with pytest.raises(gpurun.InputError, match="too large for memory: its weights alone"):
        run(experiment(device={"name": "recorder", "free_bytes": 100}))


def test_a_squeezed_output_is_matched_to_its_target_and_never_broadcast():
    squeezed = linear(1) | {"name": "mine.py:Squeezed"}
    data = toy("numbers", outputs=1)
    found = [
        run(experiment(model=m, dataset=data, train={"engine": "eager"}))
        for m in (squeezed, linear(1))
    ]
    assert found[0].weights_sha256 == found[1].weights_sha256


def test_probabilities_are_cut_at_a_half():
    data, train = toy("numbers", outputs=1, binary=True), {"loss": "torch.nn:BCELoss", "epochs": 60}
    result = run(experiment(model="mine.py:squashed", dataset=data, train=train))
    inputs, targets = toys.numbers(outputs=1, binary=True)[1]
    right = (gpurun.load(result)(inputs) >= 0.5) == targets
    assert result.metrics["test_accuracy"] == pytest.approx(right.float().mean().item())
    assert result.metrics["test_accuracy"] > max(targets.mean(), 1 - targets.mean())


def test_a_list_becomes_the_tensor_that_a_torch_loss_asks_for():
    losses = (
        {"name": "torch.nn:CrossEntropyLoss", "weight": [1, 5, 2]},
        {"name": "cross-entropy", "class_weights": [1, 5, 2]},
    )
    assert len({run(experiment(train={"loss": loss})).weights_sha256 for loss in losses}) == 1


def test_a_loss_that_turns_nan_names_its_step(here):
    path = write(here, experiment(model=toy("Fragile", fault="nan", after=5)))
    assert "the loss became nan at step 6" in cli("exp", path, status=1).stderr
    assert cli_json("show", "last")["status"] == "failed"


def test_running_out_of_memory_midway_says_what_to_do(here):
    path = write(here, experiment(model=toy("Fragile", fault="memory")))
    assert "smaller train.batch_size" in cli("exp", path, status=1).stderr


def test_spare_outputs_get_a_warning(here):
    message = cli("exp", write(here, experiment(model=linear(1000))), "--quiet").stderr
    assert "1000 outputs and the data 3 classes" in message


def test_deterministic_weights_that_cannot_fit_are_never_made(stand_in_backends):
    """Deterministic torch fills each new tensor, so merely making one would take the memory."""
    sizes = []

    def see(operation, args, kwargs):
        if operation.overloadpacket.__name__ == "empty" and kwargs["device"].type == "cpu":
            sizes.append(math.prod(args[0]))
        return NotImplemented

    model, device = {"name": "mlp", "widths": [900, 900]}, {"name": "recorder", "free_bytes": 10**6}
    with watching(see), pytest.raises(gpurun.InputError, match="its weights alone need"):
        run(experiment(model=model, device=device, deterministic=True))
    assert 900 * 4 in sizes and 900 * 900 not in sizes


def test_a_meta_tensor_takes_no_room(here):
    (here / "net.py").write_text(
        "import torch\n"
        "def net():\n"
        "    torch.empty(10**6, 10**6, device='meta')\n"
        "    with torch.device('meta'): torch.empty(10**6, 10**6)\n"
        "    return torch.nn.Linear(4, 3)"
    )
    assert run(experiment(model="net.py:net", deterministic=True)).status == "finished"
