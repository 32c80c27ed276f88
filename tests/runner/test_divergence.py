"""A run that diverges keeps its best weights, and names the rows."""

import re

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import gpurun
from support import experiment, run


def rows(count=64):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    return inputs, inputs.sum(1, keepdim=True)


class Spike(gpurun.Callback):
    def on_step(self, run):
        if run.epoch == 4:
            run.optimizers["default"].param_groups[0]["lr"] = 1e12


def test_the_best_weights_are_kept_with_their_scores():
    data = gpurun.Data(train=rows(), validation=(scored := rows(20)))
    train = {"epochs": 9, "early_stop": {"patience": 9}}
    optimizer = {"name": "sgd", "lr": 0.05}
    with pytest.raises(gpurun.RunError, match="best weights, of epoch 3, are saved"):
        run(experiment(dataset=data, train=train, optimizer=optimizer, callbacks=[Spike]))
    result = gpurun.show("last")
    loss = F.mse_loss(gpurun.load("last")(scored[0]), scored[1])
    assert result.status == "failed"
    assert loss.item() == pytest.approx(result.metrics["validation_loss"])
    assert result.metrics["validation_loss"] == result.history.validation_loss.min()


class Listed(TensorDataset):
    def __getitem__(self, row):
        return super().__getitem__(row)


@pytest.mark.parametrize("form", [tuple, lambda pair: Listed(*pair)])
@pytest.mark.parametrize(("part", "value"), [("input", torch.inf), ("target", torch.nan)])
def test_the_row_that_is_not_finite_is_named(form, part, value):
    data = rows()
    data[part == "target"][41, 0] = value
    train = {"batch_size": 4, "accumulate": 2, "cache": False, "loss": "mse"}
    with pytest.raises(gpurun.RunError) as failed:
        run(experiment(dataset=form(data), train=train))
    message = str(failed.value)
    assert f"row 41 has {value} at position 0 of its {part}" in message
    assert "optimizer.lr" not in message
    listed = re.search(r"counted from 0: (.*)\.", message)[1].split(", ")
    assert len(listed) == 8
    assert "41" in listed


def test_a_test_row_that_is_not_finite_is_named():
    test = rows(20)
    test[0][7, 2] = -torch.inf
    with pytest.raises(gpurun.RunError, match="in the test data, row 7 has -inf at position 2"):
        run(experiment(dataset=(rows(), test)))
