"""The mps backend with torch's answers played, since no Mac is at hand."""

import sys

import pytest
import torch

from gpurun_builtin.backends import machine, mps
from support import cli, cli_json, experiment, run, write


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(mps, "sys", type("sys", (), {"platform": "darwin"}))
    monkeypatch.setattr(machine, "processor_name", lambda: "Apple M2")
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)


def listed():
    return next(device for device in cli_json("devices") if device["id"] == "mps")


@pytest.mark.skipif(sys.platform == "darwin", reason="needs a machine that is no Mac")
def test_elsewhere_it_is_listed_with_the_reason_and_doctor_is_silent(here):
    assert (listed()["available"], listed()["reason"]) == (False, "this is not a Mac")
    assert "not a Mac" in cli("exp", write(here, experiment()), "--device", "mps", status=2).stderr
    assert mps.MpsBackend().diagnose() == []


@pytest.mark.parametrize(("answer", "cause"), [("is_built", "arm64"), ("is_available", "macOS")])
def test_a_mac_that_cannot_use_it_is_told_why(mac, monkeypatch, answer, cause):
    monkeypatch.setattr(torch.backends.mps, answer, lambda: False)
    assert cause in listed()["reason"]
    assert cause in mps.MpsBackend().diagnose()[0].detail


@pytest.mark.skipif(torch.cuda.is_available(), reason="auto would take the card")
def test_auto_mentions_it_and_takes_the_cpu(mac):
    assert (listed()["available"], listed()["name"]) == (True, "Apple M2")
    result = run(experiment(device="auto"))
    assert result.device["id"] == "cpu"
    assert 'device="mps" would use Apple M2' in " ".join(result.record["notes"])
    for other in ({"device": "cpu"}, {"device": "auto", "train": {"precision": "bf16"}}):
        assert "--device mps" not in " ".join(run(experiment(**other)).record["notes"])


def test_it_declares_nothing_that_mps_gets_wrong():
    backend = mps.MpsBackend()
    assert (backend.precisions, backend.channels_last, backend.non_blocking) == (
        ("fp32",),
        (),
        False,
    )
