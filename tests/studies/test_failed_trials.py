"""A trial that fails on a device costs the later ones nothing."""

import pytest

from support import cli, cli_json, experiment, stepping, write

WATCHED = """
import builtins, gc, weakref
import torch

gc.disable()
alive = vars(builtins).setdefault("models_so_far", weakref.WeakSet())

class Net(torch.nn.Linear):
    def __init__(self, fault):
        super().__init__(4, 3)
        self.fault = fault

    def forward(self, x):
        if self.training:
            alive.add(self)
            assert len(alive) == 1, "an earlier trial's model is still there"
            if self.fault == "memory":
                torch.empty(2**50)
        return super().forward(x)
"""

ASSERTS = """
import os
import torch

class Net(torch.nn.Linear):
    def __init__(self, when):
        super().__init__(4, 3)
        self.when = when if torch.initial_seed() == 1 else "never"

    def forward(self, x):
        if self.when == "set-up" or (self.training and self.when != "never"):
            os.environ["ASSERTED"] = "1"
            if self.when == "misnamed":
                raise RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED")
        return super().forward(x)
"""


@pytest.mark.parametrize("kind", [[], ["--trials", 2]], ids=["grid", "search"])
def test_a_trials_tensors_are_gone_before_the_next_trains(here, kind):
    (here / "net.py").write_text(WATCHED)
    path = write(here, experiment(model="net.py:Net"))
    trials = cli_json("sweep", path, "--vary", "model.fault=memory,none", "--seeds", 2, *kind)
    errors = {(t["settings"]["model.fault"], t.get("error", "")[:13]) for t in trials["trials"]}
    assert errors == {("memory", "out of memory"), ("none", "")}


@pytest.mark.parametrize(
    ("when", "kind"), [("misnamed", []), ("step", ["--trials", 1]), ("set-up", ["--trials", 1])]
)
def test_a_worker_whose_device_is_spoilt_is_replaced(here, stand_in_backends, when, kind):
    (here / "net.py").write_text(ASSERTS)
    path = write(here, experiment(model={"name": "net.py:Net", "when": when}, device="brittle"))
    sweep = cli_json("sweep", path, "--vary", "optimizer.lr=0.1", "--seeds", 3, *kind)
    assert [trial["status"] for trial in sweep["trials"]] == ["finished", "failed", "finished"]
    assert "device-side assert" in sweep["trials"][1]["error"]
    assert sweep["status"] == "finished"


def test_trials_that_finish_with_no_score_are_not_called_unfinished(tmp_path):
    path = write(tmp_path, experiment(train={"step_function": stepping("silent")}))
    assert "No trial has a train_loss" in cli("sweep", path, "--seeds", "2").output
