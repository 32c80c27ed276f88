"""Choosing a device, and measuring on it, without the tutorials' mistakes."""

import json
import time

import pytest

from support import cli, cli_json, experiment, finish, run, runs_dir, spawn, write


def test_without_a_gpu_auto_falls_back_and_says_why_but_cuda_is_an_error(here, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    path = write(here, experiment(device="auto"))
    assert "cuda cannot be used: " in finish(spawn("exp", path, "--device", "cuda:0"), 2)[1]
    assert not runs_dir().exists()
    output, errors = finish(spawn("exp", path, "--json"))
    assert json.loads(output)["device"]["backend"] == "cpu"
    assert "cuda cannot be used: " in errors


def test_a_plugins_backend_is_listed_and_used_only_when_named(stand_in_backends):
    wanted = {"backend": "plain", "id": "plain", "name": "a stand-in"}
    assert wanted | {"available": True, "reason": None} in cli_json("devices")
    assert run(experiment(device="plain")).device == wanted
    assert run(experiment(device="auto")).device["backend"] in ("cpu", "cuda")


def test_a_device_that_does_not_exist_lists_those_that_do(here):
    message = cli("exp", write(here, experiment()), "--device", "cpu:3", status=2).stderr
    assert "there is no 'cpu:3'. Choose from: cpu" in message


def test_the_clock_is_read_after_the_device_has_caught_up(stand_in_backends, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "sleep", lambda seconds: now.append(now[-1] + seconds))
    monkeypatch.setattr(time, "perf_counter", lambda: now[-1])
    result = run(experiment(device={"name": "queued", "launch_seconds": 2.0}))
    assert result.seconds["train"] == pytest.approx(2.0 * result.steps)
    assert result.seconds["evaluate"] == 0


def test_the_peak_is_not_the_memory_at_the_end(here):
    (here / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        if self.training:\n"
        "            torch.ones(50_000_000)\n"
        "        return super().forward(x)\n"
    )
    model = {"name": "net.py:Net", "in_features": 4, "out_features": 3}
    path = write(here, experiment(model=model, train={"epochs": 1, "batch_size": 50}))
    memory = json.loads(finish(spawn("exp", path, "--json"))[0])["memory"]
    assert memory["peak_bytes"] - memory["allocated_bytes"] > 150e6
