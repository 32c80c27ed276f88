"""A callback's change that the training would not follow is an error."""

import pytest
import torch
from torch import nn

import gpurun
from support import run


class Counting(nn.Sequential):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def job(change, reads_only=True, step=4, model=nn.Sequential):
    class Changing(gpurun.Callback):
        def on_step(self, run):
            if run.step == step:
                change(run)

    callback = Changing()
    callback.reads_only = reads_only
    net = model(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 1))
    rows = torch.randn(16, 2), torch.randn(16, 1)
    return {"model": net, "dataset": rows, "callbacks": [callback], "train": {"epochs": 6}}


def set_rate(run):
    run.optimizers["default"].param_groups[0]["lr"] = 0.5


@pytest.mark.parametrize(
    ("change", "step", "named"),
    [
        (lambda run: setattr(run.model[2], "p", 0.0), 3, "model.2.p"),
        (lambda run: run.model[0].requires_grad_(False), 3, "model.0.weight"),
        (lambda run: run.model[3].bias.detach().add_(1), 3, "model.3.bias"),
        (lambda run: run.model[3].bias.data.add_(1), 4, "model.3.bias"),
        (lambda run: run.model[1].running_mean.add_(1), 3, "model.1.running_mean"),
        (lambda run: run.model.__setitem__(2, nn.Identity()), 3, "model.2"),
        (set_rate, 3, r"optimizers\['default'\].param_groups\[0\].lr"),
    ],
)
def test_a_reading_callback_may_change_nothing(change, step, named):
    with pytest.raises(gpurun.RunError, match=f"at step {step}: it has changed {named}, though"):
        run(job(change, step=step))


def test_it_may_call_a_model_that_changes_itself():
    assert run(job(lambda run: run.model(torch.ones(2, 2)), model=Counting)).status == "finished"


def test_a_rate_that_the_scheduler_would_overwrite_is_refused():
    assert run(job(set_rate, reads_only=False)).status == "finished"
    with pytest.raises(gpurun.RunError, match="which the scheduler overwrites"):
        run(job(set_rate, reads_only=False) | {"scheduler": "cosine"})
