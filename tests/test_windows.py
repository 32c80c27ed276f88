"""Whole jobs as real processes, where Windows differs: its names, workers, locks and keys.

`make windows` runs them there. They run on every other system too.
"""

import csv
import json
import os
from pathlib import Path

import psutil
import pytest
from PIL import Image

import gpurun
import keystrokes
from support import (
    XOR,
    assert_same_run,
    cli_json,
    experiment,
    finish,
    given,
    history,
    logged_steps,
    run,
    runs_dir,
    spawn,
    started,
    table,
    toy,
    wait_until,
    wait_until_gone,
    write,
)

pytestmark = pytest.mark.windows

RANDOM_AT_IMPORT = """
import torch
from torch.utils.data import DataLoader, Dataset

X = torch.randn(200, 8)
Y = (X @ torch.randn(8, 4)).argmax(1)

class Points(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, at):
        return X[at], Y[at]

def loader(workers):
    if not workers:
        return DataLoader(Points(), 16, shuffle=True)
    return DataLoader(Points(), 16, shuffle=True, num_workers=1, multiprocessing_context="spawn")
"""

PRESSES_CTRL_C = """
import signal
import gpurun

class PressesCtrlC(gpurun.Callback):
    def on_step(self, run):
        if run.step == 3:
            signal.raise_signal(signal.SIGINT)
"""


def command_json(*arguments):
    output, _ = finish(spawn(*arguments, "--json"))
    return json.loads(output)


@pytest.mark.slow
def test_xor_is_learnt_and_found_by_a_pattern_that_also_fits_files(here):
    (here / "xor.toml").write_bytes(XOR.read_bytes())
    (here / "xor.txt").touch()
    record = command_json("exp", "xor.toml", "--device", "cpu")
    assert [found["id"] for found in command_json("runs", "--name", "xor*")] == [record["id"]]
    rows = command_json("predict", "last", "--values", "0,1", "--values", "1,1")
    assert [str(row["prediction"]) for row in rows] == ["1", "0"]


def test_a_table_with_japanese_names_is_trained_on_predicted_and_reported(here):
    weights = [3 + row % 2 * 20 + row / 100 for row in range(80)]
    kinds = ["猫", "犬"] * 40
    folder = here / "実験 1"
    folder.mkdir()
    (folder / "動物.csv").write_text(table(体重=weights, 種類=kinds), encoding="utf-8")
    document = {
        "model": "table-net",
        "dataset": {"name": "table", "path": "動物.csv", "target": "種類"},
        "device": {"name": "cpu"},
        "train": {"epochs": 30},
    }
    output, _ = finish(spawn("exp", write(folder, document, "分類.toml")))
    assert "分類" in output

    finish(spawn("predict", "last", folder / "動物.csv", "--keep", "体重", "-o", "答え.csv"))
    with (here / "答え.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["体重", "種類"]
    assert [row[1] for row in rows] == kinds

    finish(spawn("report", "last", "-o", "報告.html"))
    page = (here / "報告.html").read_text(encoding="utf-8")
    assert all(word in page for word in ("分類", "猫", "犬"))


def test_pictures_are_trained_on_and_predicted_by_a_pattern(here):
    for shade, name in ((0, "dark"), (240, "light")):
        (here / "pics [1]" / name).mkdir(parents=True)
        for number in range(10):
            picture = Image.new("L", (8, 8), shade + number)
            picture.save(here / "pics [1]" / name / f"{number}.png")
    dataset = {"name": "image-folder", "path": "pics [1]"}
    command_json("exp", write(here, experiment(dataset=dataset, train={"epochs": 30})))
    pattern = Path("pics [1]", "*", "0.png")
    words = [pattern]
    if os.name != "nt":
        # A POSIX shell would have done this.
        words = sorted(Path("pics [1]").glob("*/0.png"))
    rows = command_json("predict", "last", *words)
    assert [row["prediction"] for row in rows] == ["dark", "light"]


def test_data_workers_give_the_weights_of_none(here):
    document = experiment(dataset=given("noisy"))
    record = command_json("exp", write(here, document), "--set", "train.workers=2")
    assert record["weights_sha256"] == run(document).weights_sha256


@pytest.mark.slow
def test_a_spawned_worker_has_the_random_data_that_its_file_made_at_import(here):
    (here / "points.py").write_text(RANDOM_AT_IMPORT)
    file = write(here, experiment(dataset={"name": "points.py:loader", "workers": 0}))
    alone = command_json("exp", file)
    helped = command_json("exp", file, "--set", "dataset.workers=1")
    assert helped["weights_sha256"] == alone["weights_sha256"]


def test_a_killed_run_resumes_to_the_weights_of_one_that_never_stopped(here):
    document = experiment(
        model=toy("Everything"),
        dataset=toy("pictures"),
        train={"epochs": 100, "log_every_steps": 1, "checkpoint_every_seconds": 0},
    )
    process, folder = started("exp", write(here, document), "--quiet")
    wait_until(lambda: logged_steps(folder) >= 8, process)
    assert cli_json("show", folder)["status"] == "running"
    process.kill()
    process.communicate()
    killed = cli_json("show", folder)
    assert killed["status"] == "interrupted"
    assert killed["steps"] > 0
    record = command_json("resume", "last", "--set", "train.checkpoint_every_seconds=60")
    assert_same_run(record, run(document, **{"train.checkpoint_every_seconds": 60}))


@pytest.mark.slow
@pytest.mark.cold
def test_ctrl_break_saves_a_run_that_has_data_workers(here, monkeypatch):
    keystrokes.give_posix_a_break_signal(here, monkeypatch)
    train = {"epochs": 10**6, "workers": 1, "checkpoint_every_seconds": 10**6}
    file = write(here, experiment(dataset=given("noisy"), train=train))
    process, folder = started("exp", file, "--quiet")
    wait_until(lambda: logged_steps(folder), process)
    workers = psutil.Process(process.pid).children(recursive=True)
    assert workers
    _, errors = finish(process, keystrokes.press_ctrl_break(process))
    assert f"gpurun resume {folder.name}" in errors
    assert "Traceback" not in errors
    wait_until_gone(workers)

    saved = cli_json("show", folder)
    assert saved["steps"] > 0
    assert (folder / "checkpoint.safetensors").exists()
    changes = {"train.epochs": saved["epochs"] + 2, "train.workers": 0}
    resumed = gpurun.resume(folder, changes, quiet=True)
    assert resumed.weights_sha256 == run(file, **changes).weights_sha256


@pytest.mark.slow
@pytest.mark.cold
@pytest.mark.parametrize("press", [keystrokes.press_ctrl_c, keystrokes.press_ctrl_break])
def test_a_keystroke_saves_the_trial_in_a_sweeps_worker(here, monkeypatch, press):
    keystrokes.give_posix_a_break_signal(here, monkeypatch)
    file = write(here, experiment(train={"epochs": 10**6, "checkpoint_every_seconds": 10**6}))
    process = spawn("sweep", file, "--seeds", 2, "--jobs", 1)
    (log,) = wait_until(lambda: list(runs_dir().glob("*/*.0/metrics.jsonl")), process)
    workers = psutil.Process(process.pid).children(recursive=True)
    assert workers
    _, errors = finish(process, press(process))
    assert "Stopped and saved" in errors
    assert "Traceback" not in errors
    wait_until_gone(workers)
    assert cli_json("show", log.parent)["steps"] > 0
    assert log.with_name("checkpoint.safetensors").exists()


@pytest.mark.slow
def test_a_sweep_in_two_processes_gives_the_runs_that_exp_gives(here):
    file = write(here, experiment())
    sweep = command_json("sweep", file, "--vary", "optimizer.lr=0.01,0.1", "--jobs", 2)
    assert {trial["settings"]["optimizer.lr"] for trial in sweep["trials"]} == {0.01, 0.1}
    for trial in sweep["trials"]:
        record = cli_json("show", trial["id"])
        alone = run(Path(record["path"], "experiment.toml"))
        assert record["weights_sha256"] == alone.weights_sha256
        assert history(record["path"]) == history(alone.path)


def test_the_python_hint_to_resume_can_be_pasted(here):
    (here / "presses.py").write_text(PRESSES_CTRL_C)
    elsewhere = here / "O'Brien's R&D" / "new runs"
    document = experiment(train={"engine": "eager"})
    with pytest.raises(gpurun.Interrupted) as stopped:
        gpurun.run(
            document, {"callbacks": ["presses.py:PressesCtrlC"]}, runs_dir=elsewhere, quiet=True
        )
    hint = str(stopped.value).splitlines()[-1]
    resumed = eval(hint)
    assert resumed.path.parent == elsewhere
    assert resumed.weights_sha256 == run(document).weights_sha256
