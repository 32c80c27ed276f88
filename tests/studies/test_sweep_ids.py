"""One command starts a sweep, goes on with it, or prints its result."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import gpurun
from support import cli, cli_json, experiment, runs_dir, table, write

CODE = "import torch\ndef Net():\n    return torch.nn.Linear(1, 2)\n"
STOPS_ONCE = """
import os, signal, torch, gpurun
def Net(api_key):
    assert len(api_key) == 12
    return torch.nn.Linear(4, 3)
class Stop(gpurun.Callback):
    def on_step(self, run):
        if run.step == 3:
            signal.raise_signal(signal.SIGTERM)
"""


@pytest.fixture
def command(here):
    (here / "net.py").write_text(CODE)
    (here / "rows.csv").write_text(table(x=range(80), y=[0, 1] * 40))
    dataset = {"name": "table", "path": "rows.csv", "target": "y"}
    variants = {"base": {}, "fast": {"optimizer": {"lr": 0.1}}}
    path = write(here, experiment(model="net.py:Net", dataset=dataset, variants=variants))
    return ["sweep", path, "--jobs", 1]


def stop_halfway(sweep):
    """Leaves a finished sweep as a kill after its first trial would have."""
    stored = json.loads(Path(sweep["path"], "sweep.json").read_text())
    for trial in stored["trials"][1:]:
        shutil.rmtree(Path(sweep["path"], trial["id"]))
        trial["status"] = "waiting"
    Path(sweep["path"], "sweep.json").write_text(json.dumps(stored | {"status": "running"}))


def creation_times(sweep):
    return [cli_json("show", trial["id"])["created"] for trial in sweep["trials"]]


def test_it_starts_goes_on_and_prints(command):
    first = cli_json(*command, "--id", "paper")
    assert [trial["id"] for trial in first["trials"]] == ["paper.0", "paper.1"]
    times = creation_times(first)
    assert cli_json(*command, "--id", "paper")["groups"] == first["groups"]
    assert creation_times(first) == times
    stop_halfway(first)
    again = cli_json(*command, "--id", "paper", "--device", "auto")
    assert again["trials"] == first["trials"]
    kept, redone = creation_times(again)
    assert (kept == times[0], redone > times[1]) == (True, True)
    assert [path.name for path in runs_dir().iterdir()] == ["paper"]


def test_other_settings_code_or_data_are_refused(command, here):
    cli(*command, "--id", "paper")

    def refusal(*flags):
        return cli(*command, "--id", "paper", *flags, status=2).stderr

    assert "base.sweep.seeds is 1, not 2" in refusal("--seeds", 2)
    assert "fast.train.epochs is 2, not 3" in refusal("--set", "train.epochs=3")
    assert "sweep.train.batch_size is unset, not [16, 8]" in refusal(
        "--vary", "train.batch_size=16,8"
    )
    assert "has other settings" in refusal("--variant", "base", "--dry-run")
    assert "paper is a sweep" in cli("exp", command[1], "--id", "paper", status=2).stderr
    (here / "rows.csv").write_text(table(x=range(1, 81), y=[0, 1] * 40))
    assert "the data has changed" in refusal()
    (here / "net.py").write_text(CODE.replace("2)", "2, bias=False)"))
    assert "other code in net.py" in refusal()
    cli("exp", command[1], "--id", "run")
    assert "run is one run" in cli(*command, "--id", "run", status=2).stderr


def test_a_secret_in_the_file_lets_a_half_done_trial_go_on(here):
    (here / "net.py").write_text(STOPS_ONCE)
    model = {"name": "net.py:Net", "api_key": 'sesame"12345'}
    path = write(here, experiment(model=model, callbacks=["net.py:Stop"], variants={"plain": {}}))
    command = ["sweep", path, "--id", "a", "--jobs", 1]
    cli(*command, status=1)
    assert 0 < cli_json("show", "a.0")["steps"] < 8
    assert "GPURUN_SECRET_MODEL_API_KEY" in cli("resume", "a", status=2).stderr
    assert cli_json(*command)["trials"][0]["status"] == "finished"
    stored = [file.read_bytes() for file in runs_dir().rglob("*") if file.is_file()]
    assert not any(b"sesame" in content for content in stored)


@pytest.mark.parametrize("kind", ["exp", "sweep"])
def test_other_first_weights_are_refused(here, kind):
    def replace_weights(seed):
        trained = gpurun.run(experiment(seed=seed), quiet=True)
        shutil.copy(trained.path / "model.safetensors", here / "first.safetensors")

    path = write(here, experiment(start_from="first.safetensors"))
    replace_weights(1)
    assert (
        cli_json(kind, path, "--id", "a")["created"] == cli_json(kind, path, "--id", "a")["created"]
    )
    replace_weights(2)
    assert "have changed since" in cli(kind, path, "--id", "a", status=2).stderr


def test_last_stays_the_run_that_it_was_when_the_sweep_began(here):
    trained = gpurun.run(experiment(), quiet=True)
    path = write(here, experiment(start_from="last"))
    command = ["sweep", path, "--id", "a", "--seeds", 2, "--jobs", 1]
    first = cli_json(*command)
    stop_halfway(first)
    assert cli_json(*command)["trials"] == first["trials"]
    assert cli_json("show", "a.1")["experiment"]["start_from"] == str(trained.path)


def test_a_callers_other_tensors_are_refused():
    def sweep(shift):
        inputs = torch.arange(16.0).reshape(8, 2)
        document = experiment(dataset=(inputs + shift, torch.arange(8) % 2))
        return gpurun.sweep(document, seeds=2, id="mine", jobs=1, quiet=True)

    assert sweep(0).record["trials"] == sweep(0).record["trials"]
    with pytest.raises(gpurun.InputError, match="the data has changed"):
        sweep(1)


def test_a_requeued_job_goes_on_with_no_id(command, monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda descriptor: False)
    monkeypatch.delenv("JPY_PARENT_PID", raising=False)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    first = cli_json(*command)
    stop_halfway(first)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    again = cli_json(*command)
    assert (again["id"], again["trials"]) == (first["id"], first["trials"])
    assert cli_json(*command)["id"] != first["id"]
