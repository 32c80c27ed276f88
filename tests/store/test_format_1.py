"""What 0.1.0 stored. The fixtures must never be written anew: they stand for users' runs."""

import json
import shutil

import pytest
import torch

from support import TESTS, cli, cli_json, copy_project, history, run, weights

STORED = TESTS / "fixtures" / "format-1"
# What 0.1.0 itself answered for the project's runs.
EXPECTED = json.loads((STORED / "project" / "expected.json").read_text())


@pytest.fixture
def project(here):
    return copy_project(STORED / "project", here)


@pytest.mark.parametrize("name", ["finished", "interrupted"])
def test_runs_open_and_resume(tmp_path, name):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    stored = json.loads((folder / "run.json").read_text())
    shown = cli_json("show", folder)
    assert shown == stored | {"id": name, "path": str(folder)}
    assert shown["status"] == name
    cli("report", folder, "-o", tmp_path / "page.html")
    assert cli_json("predict", folder, "--values", "0,1")[0]["prediction"] == 1
    earlier = history(folder)
    record = cli_json("resume", folder, "--set", "train.epochs=60")
    assert history(folder)[: len(earlier)] == earlier
    fresh = run(folder / "experiment.toml")
    torch.testing.assert_close(weights(folder), weights(fresh.path))
    assert record["steps"] == fresh.steps == 120


@pytest.mark.parametrize("name", ["table", "images", "own-code"])
def test_runs_on_users_files_predict_and_go_on_as_they_did(project, name):
    (folder,), expected = project.glob(f"runs/*-{name}"), EXPECTED[name]
    (project / "net.py").unlink()
    assert cli_json("show", folder) == json.loads((folder / "run.json").read_text())
    cli("report", folder, "-o", "page.html")
    answers = cli_json("predict", folder, *expected["predict"])
    for found, wanted in zip(answers, expected["predictions"], strict=True):
        assert all(found[key] == pytest.approx(value) for key, value in wanted.items())
    earlier, wanted = history(folder), expected["metrics at 15 epochs"]
    metrics = cli_json("resume", folder, "--set", "train.epochs=15")["metrics"]
    assert {key: metrics[key] for key in wanted} == pytest.approx(wanted)
    assert history(folder)[: len(earlier)] == earlier


def test_a_half_done_sweep_predicts_and_ends_as_it_did(project):
    (folder,) = project.glob("runs/*-sweep")
    trials = cli_json("show", folder)["trials"]
    assert [trial["status"] for trial in trials] == ["finished", "interrupted", *["waiting"] * 2]
    cli("report", folder, "-o", "page.html")
    for trial in trials[:2]:
        assert len(cli_json("predict", folder / trial["id"], "new-homes.csv")) == 6
    trials = cli_json("resume", folder)["trials"]
    for trial, wanted in zip(trials, EXPECTED["sweep"]["metrics once resumed"], strict=True):
        assert {key: trial["metrics"][key] for key in wanted} == pytest.approx(wanted)


def test_a_saved_bench_is_still_the_same_work(project):
    (saved,) = json.loads((project / "bench.json").read_text())["cells"]
    flags = ("--contenders", "device.name=cpu", "--repeats", 2, "--against", "bench.json")
    now, then = cli_json("bench", "bench.toml", *flags)["cells"]
    assert (then["contender"], then["samples"]) == ("cpu (bench)", saved["samples"])
    assert now["loss"] == pytest.approx(saved["loss"], rel=1e-4)


def test_early_stopping_and_a_plateau_go_on_from_their_stored_state(tmp_path):
    """It was stopped at step 50, after its best epoch and after the rate had been lowered."""
    folder = shutil.copytree(STORED / "monitored", tmp_path / "monitored")
    unfinished = cli_json("predict", folder, "--values", "0,1,1")
    record = cli_json("resume", folder)
    assert (record["steps"], record["best_epoch"], record["stopped_by"]) == (69, 11, "early_stop")
    assert record["metrics"]["validation_loss"] == pytest.approx(0.06911526658621761)
    # Of a run that never stopped, on the rows that its release held out.
    whole = {
        "lr": 0.23914845000000004,
        "train_loss": 0.008417785237714168,
        "test_loss": 0.340414491055405,
        "test_accuracy": 0.875,
        "validation_loss": 1.337152360361256,
        "validation_accuracy": 0.5,
    }
    assert history(folder)[-1]["metrics"] == pytest.approx(whole)
    assert cli_json("predict", folder, "--values", "0,1,1") == unfinished
