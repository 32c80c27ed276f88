"""A Dataset's classes are counted from a sample only where that gives the true count."""

import pytest

import gpurun
from support import built, experiment, run

CODE = """
import torch
from torch import nn

class Rows(torch.utils.data.Dataset):
    def __init__(self, rare=0):
        self.rare, self.seen = rare, set()

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        self.seen.add(index)
        return torch.ones(4), self.rare if index == 501 else index % 3

def fixed(outputs):
    return nn.Linear(4, outputs)

BODY = nn.Sequential(nn.Linear(4, 4))

def grown():
    return BODY.append(nn.Linear(4, 5))

def redrawing(parameters, model):
    nn.init.normal_(model.weight)
    return torch.optim.SGD(parameters, lr=0.1)

def odd_test():
    return Rows(), Rows(rare=3)

def fitted(data):
    return nn.Linear(4, data.outputs)
"""


@pytest.fixture(autouse=True)
def code(here):
    (here / "own.py").write_text(CODE)


def job(model, rare):
    return experiment(model=model, dataset={"name": "own.py:Rows", "rare": rare})


def fixed(outputs):
    return {"name": "own.py:fixed", "outputs": outputs}


@pytest.mark.parametrize(
    ("model", "rare", "classes", "reads_all"),
    [
        (fixed(3), 0, 3, False),
        (fixed(5), 4, 5, True),
        (fixed(5), 0, 3, True),
        ("own.py:fitted", 4, 5, True),
        ("mlp", 4, 5, True),
    ],
)
def test_the_count_is_the_true_one(model, rare, classes, reads_all):
    with built(job(model, rare)) as training:
        seen = training.batch_source.split.dataset.seen
    assert (training.setup.info.outputs, len(seen) == 1000) == (classes, reads_all)


def test_a_label_that_the_sample_missed_is_named():
    with pytest.raises(gpurun.Error, match="train rows have the label 4, outside 0 to 2"):
        run(job(fixed(3), rare=4))


def test_too_few_outputs_are_told_with_the_true_count():
    with pytest.raises(gpurun.InputError, match="2 outputs, and the data has 5 classes"):
        run(job(fixed(2), rare=4))


def test_what_is_made_after_the_model_draws_as_if_nothing_was_sampled():
    def first_weights(cache):
        changes = {"optimizer": "own.py:redrawing", "seed": 3, "train": {"cache": cache}}
        with built(job(fixed(5), rare=4) | changes) as training:
            return training.learner.model.weight.tolist()

    assert first_weights(False) == first_weights(True)


def test_the_model_is_made_once_though_the_sample_fell_short():
    with built(job("own.py:grown", rare=4)) as training:
        assert (len(training.learner.model), training.setup.info.outputs) == (2, 5)


@pytest.mark.parametrize(
    "changes",
    [
        {"dataset": "own.py:odd_test"},
        {"train": {"sampler": "balanced"}},
        {"train": {"validation": 0.2}},
    ],
)
def test_labels_that_are_read_are_checked_before_the_training(changes):
    refusal = pytest.raises(gpurun.InputError, match="3 outputs, and the data has 4 classes")
    with refusal, built(job(fixed(3), rare=3) | changes):
        pass
