"""Whole scripts in the common styles, from `gpurun exp script.py` on."""

import shutil
from pathlib import Path

import pytest
import tomli
import torch

import gpurun
from support import assert_same_run, cli, cli_json, resume, run, stopped_at

SCRIPTS = Path(__file__).parent / "scripts"


def copied(name, folder):
    return Path(shutil.copy(SCRIPTS / f"{name}.py", folder)).name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "steps", "metric"),
    [
        ("top_level", 30, "test_accuracy"),
        ("functions", 40, "validation_accuracy"),
        ("with_argparse", 48, "test_accuracy"),
        ("tensors", 35, "test_accuracy"),
        ("reshape", 40, "test_accuracy"),
    ],
)
def test_a_script_runs_as_it_is_and_resumes_exactly(here, name, steps, metric):
    script = copied(name, here)
    record = cli_json("exp", script)
    assert (record["status"], record["steps"]) == ("finished", steps)
    assert record["metrics"][metric] > 0.85
    assert not (here / "model.pt").exists()

    cli("new", "experiment", "mine", "--from", script)
    whole = run(here / "mine.toml")
    assert whole.weights_sha256 == record["weights_sha256"]
    stopped = stopped_at(here / "mine.toml", 13)
    (here / script).unlink()
    assert_same_run(resume(stopped), whole)


def test_the_draft_of_a_main_with_arguments(here):
    script = copied("with_argparse", here)
    shown = cli("new", "experiment", "mine", "--from", script, "--", "--epochs", 2, "--width", 8)
    text = (here / "mine.toml").read_text()
    assert "only its first 3 updates were seen" in text
    assert "gpurun exp mine.toml" in shown.stdout
    assert tomli.loads(text) == {
        "script_args": ["--epochs", "2", "--width", "8"],
        "model": {"name": "with_argparse.py:Net", "width": 8},
        "dataset": {
            "train": "with_argparse.py:__main__.train_loader",
            "test": "with_argparse.py:__main__.test_loader",
        },
        "train": {"epochs": 2, "loss": "nll"},
        "optimizer": {"name": "torch.optim:Adadelta", "lr": 2.0},
        "scheduler": {"name": "torch.optim.lr_scheduler:StepLR", "step_size": 1, "gamma": 0.7},
    }
    assert "already exists" in cli("new", "experiment", "mine", "--from", script, status=2).stderr


@pytest.mark.slow
def test_a_draft_is_timed_swept_and_loaded(here):
    script = copied("reshape", here)
    (cell,) = cli_json("bench", script, "--repeats", 2)["cells"]
    assert (cell["steps"], cell["error"]) == (40, None)
    assert "new experiment NAME --from reshape.py" in cli("sweep", script, status=2).stderr

    cli("new", "experiment", "mine", "--from", script)
    trials = cli_json("sweep", "mine.toml", "--vary", "model.hidden_size=4,8")["trials"]
    assert [trial["status"] for trial in trials] == ["finished"] * 2
    model = gpurun.load(gpurun.run(script, {"train.epochs": 1}, quiet=True))
    assert model(torch.zeros(3, 1, 6, 5)).shape == (3, 2)
