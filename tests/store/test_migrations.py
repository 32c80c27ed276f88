"""A half-done sweep goes on with the table coding that it began with."""

import json
import shutil
from pathlib import Path

import pytest

from gpurun.studies.sweep.plan import Plan
from support import TESTS, as_released, cli_json

PROJECT = TESTS / "fixtures" / "format-1" / "project"


def codings(sweep_folder):
    paths = sorted(sweep_folder.glob("*/data.json"))
    return [json.loads(path.read_text())["state"].get("coding", 1) for path in paths]


@pytest.mark.parametrize(
    ("began_with", "source_of_release"),
    [
        pytest.param(1, {}, id="0.1.0"),
        pytest.param(1, {"is_stored": False, "is_legacy": False}, id="0.2.0, coding 1"),
        pytest.param(2, {"is_stored": False, "is_legacy": False}, id="0.2.0, coding 2"),
    ],
)
def test_a_half_done_sweep_keeps_its_coding(here, began_with, source_of_release):
    shutil.copy(PROJECT / "homes.csv", here)
    shutil.copy(PROJECT / "sweep.toml", here)
    flags = ["--set", "train.epochs=2", "--jobs", 1]
    if began_with == 1:
        flags += ["--set", "dataset.coding=1"]
    whole = cli_json("sweep", "sweep.toml", *flags)

    # Leaves it as that release would have, halfway through: no plan of theirs names a coding.
    folder = Path(whole["path"])
    record = json.loads((folder / "sweep.json").read_text())
    record["status"] = "interrupted"
    for trial in record["trials"][2:]:
        trial["status"] = "waiting"
        shutil.rmtree(folder / trial["id"])
    record["plan"] = as_released(record["plan"])
    source = record["plan"]["source"]
    source["overrides"] = [each for each in source["overrides"] if each["key"] != "dataset.coding"]
    del source["is_stored"]
    source.update(source_of_release)
    (folder / "sweep.json").write_text(json.dumps(record))

    resumed = cli_json("resume", folder)
    assert codings(folder) == [began_with] * 4
    for trial, wanted in zip(resumed["trials"], whole["trials"], strict=True):
        assert trial["metrics"] == wanted["metrics"]


def test_of_varied_data_sets_only_csv_gets_a_coding():
    (path,) = PROJECT.glob("runs/*-sweep/sweep.json")
    plan = Plan.from_stored(json.loads(path.read_text())["plan"])
    table = {"name": "csv", "path": "other.csv", "target": "y"}
    assert plan.source_for({"dataset": table}).merged()["dataset"] == table | {"coding": 1}
    assert plan.source_for({"dataset": "xor"}).merged()["dataset"] == "xor"
