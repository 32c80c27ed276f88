"""A name in `__main__` stands for the object itself."""

import pytest
import torch

import gpurun
from support import experiment, run, write

CELL = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 3)

    def forward(self, x):
        return self.layer(x).tanh()
"""


def test_a_name_in_main_is_the_same_as_the_object(cell, here):
    notebook = cell(CELL)
    given = run(experiment(model=notebook.Net))
    document = experiment(model="__main__:Net")
    results = [
        run(document),
        run(write(here, document)),
        run(experiment(model={"name": "a.py:Net"}), **{"model.name": "__main__:Net"}),
    ]
    inputs = torch.randn(5, 4)
    outputs = gpurun.load(given)(inputs)
    cell(CELL.replace("tanh", "relu"))
    for result in results:
        assert result.experiment["model"] == {"name": "live/definitions.py:Net"}
        assert result.weights_sha256 == given.weights_sha256
        assert gpurun.load(result.id)(inputs).equal(outputs)


def test_a_name_that_main_lacks_is_refused(cell):
    cell(CELL)
    with pytest.raises(gpurun.InputError, match=r"__main__ has no 'Nett'\. Did you mean 'Net'"):
        run(experiment(model="__main__:Nett"))
