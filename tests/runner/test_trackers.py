import importlib
import json
import signal
import struct
from collections import defaultdict
from pathlib import Path

import pytest

import gpurun
from real_data import skip_or_fail
from support import (
    callback,
    experiment,
    finish,
    history,
    posix_only,
    resume,
    run,
    spawn,
    stopped_at,
)


def library(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        return skip_or_fail(f"{name} is not installed")


def test_a_tracker_hears_what_the_history_holds(stand_in_backends, tmp_path):
    result = run(experiment(trackers=[{"name": "diary", "path": tmp_path / "diary"}]))
    heard = [json.loads(line) for line in (tmp_path / "diary").read_text().splitlines()]
    logged = [["log", line["step"], line["metrics"]] for line in history(result.path)]
    assert heard == [["start", "running"], *logged, ["finish", "finished"]]


@pytest.mark.parametrize("method", ["start", "log", "finish"])
def test_a_tracker_that_raises_costs_one_warning(stand_in_backends, tmp_path, capsys, method):
    tracker = {"name": "diary", "path": tmp_path / "diary", "fails_in": method}
    assert run(experiment(trackers=[tracker])).weights_sha256 == run(experiment()).weights_sha256
    assert capsys.readouterr().err.count("the server is away") == 1


def test_a_tracker_that_draws_changes_no_weight(stand_in_backends, tmp_path):
    document = experiment(model={"name": "mlp", "dropout": 0.5}, train={"log_every_steps": 1})
    tracker = {"name": "diary", "path": tmp_path / "diary"}
    assert run(document, trackers=[tracker]).weights_sha256 == run(document).weights_sha256


@pytest.mark.parametrize("method", ["start", "log", "finish"])
def test_a_tracker_that_hangs_holds_up_no_step_and_no_save(
    stand_in_backends, tmp_path, monkeypatch, method
):
    monkeypatch.setattr("gpurun.runner.trackers.PATIENCE_WHEN_STOPPED_SECONDS", 0.2)
    monkeypatch.setattr("gpurun.runner.trackers.PATIENCE_SECONDS", 0.2)
    tracker = {"name": "diary", "path": tmp_path / "diary", "hangs_in": method}
    document = experiment(train={"log_every_steps": 1})
    folder = stopped_at(document | {"trackers": [tracker]}, 5)
    assert "did not answer within 0.2 s" in " ".join(gpurun.show(folder).record["notes"])
    assert resume(folder)["weights_sha256"] == run(document).weights_sha256


def test_a_sweep_tells_once_of_a_tracker_that_fails(stand_in_backends, tmp_path, capsys):
    tracker = {"name": "diary", "path": tmp_path / "diary", "fails_in": "log"}
    study = gpurun.sweep(experiment(trackers=[tracker]), seeds=2, quiet=True)
    assert capsys.readouterr().err.count("The tracker 'diary' failed") == 1
    assert sum("the server is away" in note for note in study.record["notes"]) == 1
    assert [trial["status"] for trial in study.record["trials"]] == ["finished"] * 2


@pytest.mark.slow
def test_a_sweeps_first_trials_share_a_new_database(here):
    mlflow = library("mlflow")
    tracker = {"name": "mlflow", "tracking_uri": "sqlite:///tracked.db"}
    study = gpurun.sweep(experiment(trackers=[tracker]), seeds=2, jobs=2, quiet=True)
    assert not [note for note in study.record["notes"] if "tracker" in note]
    client = mlflow.MlflowClient(f"sqlite:///{here / 'tracked.db'}")
    found = client.search_runs([client.get_experiment_by_name("toy").experiment_id])
    assert [each.info.status for each in found] == ["FINISHED"] * 2


def test_tensorboard_reads_back_the_history_across_a_resume():
    reading = library("tensorboard.backend.event_processing.event_accumulator")
    folder = stopped_at(experiment(trackers=["tensorboard"], train={"epochs": 3}), 5)
    resume(folder)
    points = reading.EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("test_loss")
    wanted = {line["step"]: line["metrics"]["test_loss"] for line in history(folder)}
    assert len(points) == 3
    assert {point.step: point.value for point in points} == pytest.approx(wanted)


def tracked(tracker, **train):
    train = {"epochs": 4, "log_every_steps": 1, **train}
    return experiment(trackers=[tracker], callbacks=[callback("Sampler")], train=train)


def killed_and_resumed(document, tmp_path, between=bool):
    """Killed some steps after its checkpoint, having been stopped by a signal before."""
    kill = callback("KillsOnce", step=10, mark_path=str(tmp_path / "killed"))
    document["callbacks"].append(kill)
    folder = stopped_at(document, 4)
    between()
    finish(spawn("resume", folder), -signal.SIGKILL)
    record = resume(folder)
    assert not [note for note in record["notes"] if "tracker" in note]
    wanted = defaultdict(list)
    for line in history(folder):
        for name, value in line["metrics"].items():
            wanted[name].append((line["step"], value))
    return folder, wanted


@pytest.mark.slow
@posix_only
def test_mlflow_has_one_run_with_each_step_once(here):
    mlflow = library("mlflow")
    tracker = {"name": "mlflow", "tracking_uri": "sqlite:///tracked.db", "tags": {"team": "a"}}
    folder, wanted = killed_and_resumed(tracked(tracker), here)
    client = mlflow.MlflowClient(f"sqlite:///{here / 'tracked.db'}")
    (found,) = client.search_runs([client.get_experiment_by_name("toy").experiment_id])
    run_id, data = found.info.run_id, found.data
    assert (found.info.status, found.info.run_name) == ("FINISHED", folder.name)
    assert (data.params["optimizer.lr"], data.tags["team"]) == ("0.01", "a")
    for name, points in wanted.items():
        assert sorted((p.step, p.value) for p in client.get_metric_history(run_id, name)) == points
    assert data.metrics["final/test_loss"] == wanted["test_loss"][-1][1]
    files = sorted(Path(client.download_artifacts(run_id, "", str(here))).glob("*/0000*"))
    assert [(f.suffix, int(f.stem)) for f in files] == [
        (ending, step) for ending in (".txt", ".png") for step in (4, 8, 12, 16)
    ]
    assert files[0].read_text().startswith("<script>")
    resume(folder, **{"train.epochs": 5})
    assert client.get_run(run_id).data.tags["train.epochs"] == "5"


@posix_only
def test_wandb_has_one_run_with_each_step_once(here):
    wandb = library("wandb")
    try:
        # Or the killed process would share this one's wandb service.
        document, between = tracked({"name": "wandb", "project": "toys"}), wandb.teardown
        folder, wanted = killed_and_resumed(document, here, between)
    finally:
        wandb.teardown()
    logs = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    assert len({log.name for log in logs}) == 1
    records = [record for log in logs for record in wandb_records(log)]
    assert {record.run.project for record in records if record.HasField("run")} == {"toys"}
    settings = {i.key: i.value_json for record in records for i in record.config.update}
    assert json.loads(settings["optimizer"])["lr"] == 0.01
    found = defaultdict(list)
    for row in (record.history for record in records if record.HasField("history")):
        for item in row.item:
            found[item.key or ".".join(item.nested_key)].append(
                (row.step.num, json.loads(item.value_json))
            )
    assert {name: found[name] for name in wanted} == wanted
    assert [step for step, _ in found["samples/noise.path"]] == [4, 8, 12, 16]
    page = next(folder.glob("wandb/offline-run-*/files/media/html/**/*.html")).read_text()
    assert "&lt;script&gt;" in page


def wandb_records(log):
    """The log is in LevelDB's format: pieces with 7-byte headers, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = log.read_bytes(), 7, b""
    while (at := at + (left if (left := -at % 2**15) < 7 else 0)) + 7 <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pieces, at = pieces + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""
