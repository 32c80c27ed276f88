"""What 0.2.0 stored. The fixtures must never be written anew: they stand for users' runs."""

import json

import pytest
import torch

import gpurun
from support import TESTS, cli, cli_json, copy_project, history

STORED = TESTS / "fixtures" / "format-2"
# What 0.2.0 itself answered for these runs.
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def project(here):
    return copy_project(STORED, here)


def opened(project, name, status):
    (folder,) = project.glob(f"runs/*-{name}")
    shown = cli_json("show", folder)
    assert shown == json.loads((folder / "run.json").read_text())
    assert shown["status"] == status
    cli("report", folder, "-o", "page.html")
    return folder


def assert_holds(found, wanted):
    """A later release may add keys."""
    for key, value in wanted.items():
        assert found[key] == pytest.approx(value), key


def assert_predicts(folder, arguments, expected):
    for found, wanted in zip(cli_json("predict", folder, *arguments), expected, strict=True):
        assert_holds(found, wanted)


@pytest.mark.parametrize(
    ("name", "status", "flags"),
    [
        ("table", "finished", ["--set", "train.epochs=9"]),
        ("images", "interrupted", []),
        ("averaged", "interrupted", []),
        ("stream", "interrupted", []),
        ("transformer", "interrupted", []),
    ],
)
def test_a_run_predicts_and_goes_on_as_it_did(project, name, status, flags):
    (project / "parts.py").unlink()
    folder = opened(project, name, status)
    expected = EXPECTED[name]
    assert_predicts(folder, expected["predict"], expected["predictions"])
    earlier = history(folder)
    record = cli_json("resume", folder, *flags)
    assert_holds(record["metrics"], expected["metrics once resumed"])
    assert history(folder)[: len(earlier)] == earlier
    assert not any("changed the state that was just restored" in note for note in record["notes"])


def test_a_notebooks_class_predicts_alone_and_goes_on_with_its_data(project, cell):
    folder = opened(project, "notebook", "finished")
    expected = EXPECTED["notebook"]
    assert_predicts(folder, expected["predict"], expected["predictions"])
    notebook = cell((project / "notebook.py").read_text())
    rows = notebook.x, notebook.y
    result = gpurun.resume(folder, {"train.epochs": 9}, dataset=rows, quiet=True)
    assert_holds(result.metrics, expected["metrics once resumed"])


def test_a_notebooks_module_loads_and_goes_on(project, cell):
    folder = opened(project, "instance", "finished")
    expected = EXPECTED["instance"]
    notebook = cell((project / "notebook.py").read_text())
    outputs = gpurun.load(folder, model=notebook.Small())(notebook.x[:2].double())
    torch.testing.assert_close(outputs, outputs.new_tensor(expected["outputs"]))
    objects = {"model": notebook.Small(), "dataset": (notebook.x, notebook.y)}
    result = gpurun.resume(folder, {"train.epochs": 9}, quiet=True, **objects)
    assert_holds(result.metrics, expected["metrics once resumed"])


def test_a_half_done_sweep_with_folds_predicts_and_ends_as_it_did(project):
    (folder,) = project.glob("runs/*-sweep")
    expected = EXPECTED["sweep"]
    trials = cli_json("show", folder)["trials"]
    assert [trial["status"] for trial in trials] == ["finished", "interrupted", *["waiting"] * 2]
    assert [trial["fold"] for trial in trials] == [1, 2, 1, 2]
    cli("report", folder, "-o", "page.html")
    for trial, wanted in zip(trials[:2], expected["predictions"], strict=True):
        assert_predicts(folder / trial["id"], ["new-sales.csv"], wanted)
    trials = cli_json("resume", folder)["trials"]
    for trial, wanted in zip(trials, expected["metrics once resumed"], strict=True):
        assert_holds(trial["metrics"], wanted)
