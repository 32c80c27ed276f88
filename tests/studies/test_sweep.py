import csv
import importlib.util
import io
import json
import multiprocessing
import os
import signal
import statistics

import psutil
import pytest
import torch

from gpurun.config.files import open_source
from gpurun.contract import spelling
from gpurun.contract.errors import InputError
from gpurun.contract.executor import Slot
from gpurun.studies.sweep import worker
from gpurun.studies.sweep.jobs import Job
from real_data import skip_or_fail
from support import (
    XOR,
    cli,
    cli_json,
    experiment,
    finish,
    history,
    plan_of,
    posix_only,
    run,
    runs_dir,
    spawn,
    toy,
    wait_until,
    wait_until_gone,
    weights,
    write,
)


def test_a_grid_ranks_on_held_out_rows_and_its_trials_are_ordinary_runs(here):
    document = experiment(dataset=toy("blobs", rows=200), sweep={"optimizer": {"lr": [0.0, 0.05]}})
    result = cli_json(
        "sweep",
        write(here, document),
        "--vary",
        "model.widths=[4],[4,4]",
        "--seeds",
        2,
        "--jobs",
        2,
    )
    assert (result["metric"], len(result["trials"])) == ("validation_accuracy", 8)
    assert result["best"]["settings"]["optimizer.lr"] == 0.05
    for group in result["groups"]:
        own = [
            t["metrics"]["validation_accuracy"]
            for t in result["trials"]
            if t["settings"] == group["settings"]
        ]
        assert (group["n"], group["mean"]) == (2, statistics.fmean(own))
    trial = result["trials"][-1]
    shown = cli_json("show", trial["id"])
    alone = run(document, **trial["settings"], seed=1, **{"train.validation": 0.1})
    assert shown["weights_sha256"] == alone.weights_sha256
    assert shown["data"]["rows"] == {"train": 180, "validation": 20, "test": 23}
    assert [r["id"] for r in cli_json("runs")] == [result["id"], alone.id]
    assert len(cli_json("runs", "--trials")) == 9
    assert cli_json("compare", f"{result['id'][:6]}.6", trial["id"])["settings"] == {"seed": [0, 1]}
    assert cli_json("predict", trial["id"], "--values", "5,0,0,0")[0]["prediction"] == "class 0"
    assert "is a sweep" in cli("predict", result["id"], "--values", "1", status=2).stderr
    rows = list(csv.DictReader(io.StringIO(cli("show", result["id"], "--csv").stdout)))
    assert [row["optimizer.lr"] for row in rows] == ["0.0"] * 4 + ["0.05"] * 4


def test_stacked_seeds_match_their_solo_runs():
    settings = {
        "model.hidden": 16,
        "train.epochs": 30,
        "train.precision": "fp64",
        "device.name": "cpu",
    }
    result = cli_json("sweep", XOR, *(f"--set={k}={v}" for k, v in settings.items()), "--seeds", 5)
    assert result["metric"] == "test_accuracy"
    for trial in result["trials"]:
        shown = cli_json("show", trial["id"])
        eager = run(XOR, **settings, seed=trial["seed"], **{"train.engine": "eager"})
        assert shown["engine"] == "stacked"
        torch.testing.assert_close(
            weights(shown["path"]), weights(eager.path), rtol=1e-9, atol=1e-12
        )


def test_with_too_few_rows_the_training_loss_ranks():
    result = cli_json("sweep", XOR, "--vary", "model.hidden=8,16", "--dry-run", "--jobs", 1)
    assert result["metric"] == "train_loss"
    assert "too few rows" in result["notes"][0]


def test_trials_that_fail_in_any_way_are_rows_and_the_rest_go_on(here):
    path = write(here, experiment(model=toy("Fragile")))
    result = cli_json("sweep", path, "--vary", "model.fault=nan,kill,memory,raise,none")
    errors = [trial.get("error", "") for trial in result["trials"]]
    for error, expected in zip(
        errors, ("became nan", "signal 9", "out of memory", "gave up"), strict=False
    ):
        assert expected in error
    assert [trial["status"] for trial in result["trials"]] == ["failed"] * 4 + ["finished"]
    assert result["best"]["settings"] == {"model.fault": "none"}
    assert cli_json("show", result["trials"][1]["id"])["status"] == "failed"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--vary", "optimizer.lr=0.1,-1"], "greater than or equal to 0"),
        (["--vary", "train.loss=cross-entropy,nll"], "with train.loss = nll"),
        (["--vary", "optimizer.lr=1,2", "--seeds", "5001"], "at most 10,000"),
        (["--vary", "optimizer.lr={low=1,high=2}"], "a range needs a search"),
        (["--vary", "seed=1,2"], "--seeds N"),
        (["--set", "sweep.metric=test_accuracy"], "spoil the test rows"),
        (["--executor", "locl"], "Did you mean 'local'"),
    ],
)
def test_nothing_starts_unless_every_trial_is_valid(here, flags, expected):
    assert expected in cli("sweep", write(here, experiment()), *flags, status=2).stderr
    assert not runs_dir().exists()


@pytest.mark.slow
@posix_only
@pytest.mark.cold
def test_a_dead_workers_child_does_not_hang_the_sweep(here):
    (here / "net.py").write_text(
        "import os, time\n"
        "def net():\n"
        "    parent = os.getppid()\n"
        "    if os.fork():\n"
        "        os._exit(3)\n"
        "    while not os.kill(parent, 0):\n"
        "        time.sleep(0.1)\n"
    )
    process = spawn("sweep", write(here, experiment(model="net.py:net")))
    assert process.wait(timeout=120) == 2
    assert "exited with status 3" in finish(process, 2)[1]


def test_a_dry_run_lists_the_trials(here):
    flags = ["--vary", "optimizer.name=sgd,adam", "--seeds", 2, "--set", "seed=7", "--dry-run"]
    trials = cli_json("sweep", write(here, experiment()), *flags)["trials"]
    assert [(t["settings"]["optimizer.name"], t["seed"]) for t in trials] == [
        ("sgd", 7),
        ("sgd", 8),
        ("adam", 7),
        ("adam", 8),
    ]
    assert not runs_dir().exists()


def needs_optuna():
    if not importlib.util.find_spec("optuna"):
        skip_or_fail("optuna is not installed")


def test_a_search_keeps_to_its_ranges_and_budget_and_prunes(here):
    needs_optuna()
    space = {
        "optimizer.lr": {"low": 1e-5, "high": 0.1, "log": True},
        "train.batch_size": {"low": 10, "high": 20},
        "model.widths": [[4], [8]],
    }
    sweep = {"trials": 14, "metric": "validation_loss", **space}
    result = cli_json("sweep", write(here, experiment(train={"epochs": 4}, sweep=sweep)))
    chosen = [trial["settings"] for trial in result["trials"]]
    assert len({settings["optimizer.lr"] for settings in chosen}) == 14
    assert all(
        1e-5 <= s["optimizer.lr"] <= 0.1 and s["train.batch_size"] in range(10, 21) for s in chosen
    )
    pruned = [cli_json("show", t["id"]) for t in result["trials"] if t["status"] == "pruned"]
    assert pruned
    assert all(record["epochs"] < 4 for record in pruned)
    assert result["best"]["settings"]["optimizer.lr"] > 1e-3


def test_a_search_tries_no_setting_twice(here):
    needs_optuna()
    flags = ["--vary", "optimizer.lr=0.1,0.01,0.001", "--vary", "train.epochs={low=1,high=2}"]
    trials = cli_json("sweep", write(here, experiment()), *flags, "--trials", 9)["trials"]
    assert len(trials) == len({repr(trial["settings"]) for trial in trials}) == 6


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize(
    ("number", "flags"),
    [(signal.SIGINT, ["--trials", 2]), (signal.SIGKILL, ["--seeds", 4])],
    ids=["search", "stack"],
)
def test_a_stopped_sweep_leaves_no_worker_and_resumes_exactly(here, number, flags):
    needs_optuna()
    (here / "data.py").write_text(
        "import torch\ndef rows():\n    return torch.eye(60), torch.arange(60) % 2"
    )
    train = {"epochs": 150, "evaluate_every_epochs": 10}
    path = write(here, experiment(dataset="data.py:rows", train=train, sweep={"prune": False}))
    process = spawn("sweep", path, "--vary", "optimizer.lr=0.01,0.02", *flags)
    second = 1 if number == signal.SIGINT else 4
    (log,) = wait_until(lambda: list(runs_dir().glob(f"*/*.{second}/metrics.jsonl")), process)
    workers = psutil.Process(process.pid).children(recursive=True)
    if number == signal.SIGINT:
        os.killpg(process.pid, number)
    else:
        process.kill()
    assert "Traceback" not in finish(process, 130 if number == signal.SIGINT else -number)[1]
    wait_until_gone(workers)
    assert cli_json("show", "last")["status"] == "interrupted"
    assert 0 < json.loads(log.with_name("run.json").read_text())["steps"] < 600
    (first,) = runs_dir().glob("*/*.0/run.json")
    untouched = first.read_bytes()
    (here / "data.py").unlink()
    result = cli_json("resume", "last")
    assert first.read_bytes() == untouched
    assert {trial["status"] for trial in result["trials"]} == {"finished"}
    resumed = cli_json("show", log.parent)
    if resumed["engine"] == "stacked":
        again = cli_json("sweep", log.with_name("experiment.toml"), *flags)["trials"][0]["id"]
        whole = cli_json("show", again)
    else:
        whole = run(log.with_name("experiment.toml")).record
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    assert history(log.parent) == history(whole["path"])


def test_a_job_carries_its_callers_spelling_to_any_worker(here, monkeypatch):
    plan = plan_of(open_source(experiment()))
    with spelling.for_python():
        job = Job(plan=plan, index=0, settings={}, runs_dir=here)

    def refuse(job, slot):
        raise InputError(spelling.switch("profile"))

    monkeypatch.setattr(worker, "_perform", refuse)
    assert str(worker.work(job, Slot()).error) == "profile=True"


def test_a_refused_sweep_leaves_no_worker_behind(here):
    trackers = set(multiprocessing.active_children())
    cli("sweep", write(here, experiment()), "--vary", "seed=1,2", status=2)
    assert set(multiprocessing.active_children()) <= trackers
