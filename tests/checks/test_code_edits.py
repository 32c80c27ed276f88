"""A notebook's classes cannot be copied into a run, so an edit of them must be noticed."""

import pytest
import torch

import gpurun
from gpurun.usercode.live import LiveObjects
from support import experiment, resume, run, stopped_at

CELL = """
import torch
SCALE = 2

def squash(x):
    return x.relu()

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 8), torch.nn.Linear(8, 3)
        self.middle = torch.nn.Tanh()

    def forward(self, x):
        return self.second(self.middle(squash(self.first(x)))) * SCALE
"""


@pytest.fixture
def execute(cell, monkeypatch):
    """Runs are stored as by release 0.2.0, which kept the name "__main__:Net" and no source."""
    monkeypatch.setattr(LiveObjects, "with_main_objects", lambda self, value, key: value)
    cell(CELL)
    return cell


@pytest.mark.parametrize(
    ("old", "new"),
    [("* SCALE", "/ SCALE"), ("relu", "sigmoid"), ("SCALE = 2", "SCALE = 3"), ("Tanh", "GELU")],
)
def test_an_edited_model_is_refused_until_it_is_as_it_was(execute, old, new):
    document, inputs = experiment(model="__main__:Net"), torch.randn(5, 4)
    result, stopped = run(document), stopped_at(document, 3)
    outputs = gpurun.load(result)(inputs)
    execute(CELL.replace(old, new))
    for use in (lambda: gpurun.load(result), lambda: resume(stopped)):
        with pytest.raises(gpurun.InputError, match="has changed since this run"):
            use()
    run(document, start_from=result.id)
    execute(CELL)
    assert torch.equal(gpurun.load(result)(inputs), outputs)
    assert resume(stopped)["weights_sha256"] == result.weights_sha256


def test_comments_and_new_methods_are_no_change(execute):
    result, inputs = run(experiment(model="__main__:Net")), torch.randn(5, 4)
    outputs = gpurun.load(result)(inputs)
    execute(f"# A note\n\n{CELL}\n    def size(self):\n        return 1")
    assert torch.equal(gpurun.load(result)(inputs), outputs)
