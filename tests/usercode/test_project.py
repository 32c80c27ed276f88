"""A run keeps the project's modules wherever they lie, and later commands use that copy."""

import importlib
import shutil
import sys

import pytest
import torch

import gpurun
from support import (
    cli,
    cli_json,
    experiment,
    finish,
    resume,
    run,
    spawn,
    started,
    stopped_at,
    wait_until,
    write,
)

NET = """
import torch
{top}

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x):
        {inner}
        return super().forward(x) * {scale}
"""
ON_THE_PATH = "import pathlib, sys; sys.path.insert(0, str(pathlib.Path(__file__).parent / {!r}))"
INPUTS = torch.arange(8.0).view(2, 4)


def net(top="", inner="", scale="SCALE"):
    return NET.format(top=top, inner=inner, scale=scale)


# The model's name, its file's path and text, and the path of the file with SCALE.
LAYOUTS = {
    "beside": ("net.py:Net", "net.py", net("from sizes import SCALE"), "sizes.py"),
    "own path": (
        "net.py:Net",
        "net.py",
        net(f"{ON_THE_PATH.format('.')}\nfrom sizes import SCALE"),
        "sizes.py",
    ),
    "src": (
        "net.py:Net",
        "net.py",
        net(f"{ON_THE_PATH.format('src')}\nfrom lab.sizes import SCALE"),
        "src/lab/sizes.py",
    ),
    "above": (
        "jobs/net.py:Net",
        "jobs/net.py",
        net(f"{ON_THE_PATH.format('..')}\nfrom sizes import SCALE"),
        "sizes.py",
    ),
    "editable": ("net.py:Net", "net.py", net("from lab import SCALE"), "lib/lab/__init__.py"),
    "installed name": ("lab:Net", "lib/lab.py", net("from sizes import SCALE"), "lib/sizes.py"),
    "in forward": ("net.py:Net", "net.py", net(inner="from sizes import SCALE"), "sizes.py"),
    "computed": (
        "net.py:Net",
        "net.py",
        net("import importlib; SCALE = importlib.import_module('si' + 'zes').SCALE"),
        "sizes.py",
    ),
    "computed in forward": (
        "net.py:Net",
        "net.py",
        net("from importlib import import_module", scale="import_module('si' + 'zes').SCALE"),
        "sizes.py",
    ),
    "listed": (
        "net.py:Net",
        "net.py",
        net(
            "import importlib, pkgutil, lab\n"
            "(found,) = pkgutil.iter_modules(lab.__path__, 'lab.')\n"
            "SCALE = importlib.import_module(found.name).SCALE"
        ),
        "lab/sizes.py",
    ),
    "package file": (
        "nets/small.py:Net",
        "nets/small.py",
        net("from .sizes import SCALE"),
        "nets/sizes.py",
    ),
    "script or package": (
        "nets/small.py:Net",
        "nets/small.py",
        net(
            "try:\n    from . import sizes\nexcept ImportError:\n    pass\nfrom sizes import SCALE"
        ),
        "nets/sizes.py",
    ),
    "folder with a dot": (
        "nets.v2/small.py:Net",
        "nets.v2/small.py",
        net("try:\n    from .sizes import SCALE\nexcept ImportError:\n    from sizes import SCALE"),
        "nets.v2/sizes.py",
    ),
    "package module": (
        "nets.deep.small:Net",
        "nets/deep/small.py",
        net(inner="from ..sizes import SCALE"),
        "nets/sizes.py",
    ),
}


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    importlib.invalidate_caches()


@pytest.fixture
def project(here, monkeypatch):
    """Lays a project out, and returns its experiment and the file that has SCALE."""
    monkeypatch.syspath_prepend(here / "lib")

    def project(layout, scale=2):
        name, path, text, sizes = LAYOUTS[layout]
        put(here / path, text)
        put(here / sizes, f"SCALE = {scale}")
        return experiment(model=name), here / sizes

    return project


def scale_of(model):
    plain = torch.nn.functional.linear(INPUTS, model.weight, model.bias)
    return round((model(INPUTS) / plain).mean().item())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_copy_is_used_after_an_edit_and_after_the_project_has_gone(project, here, layout):
    document, sizes = project(layout)
    modules, path = set(sys.modules), list(sys.path)
    whole, stopped = run(document), stopped_at(document, 3)
    put(sizes, "SCALE = 7")
    second = run(document)
    models = [gpurun.load(whole), gpurun.load(second)]
    assert [scale_of(model) for model in models * 2] == [2, 7, 2, 7]
    for file in list(here.rglob("*.py")):
        file.unlink()
    assert resume(stopped)["weights_sha256"] == whole.weights_sha256
    assert sys.path == path
    assert not {"net", "nets", "lab", "sizes"} & (set(sys.modules) - modules)


@pytest.mark.parametrize("layout", ["beside", "editable", "in forward"])
def test_the_notebooks_own_modules_stay_its_own(project, here, monkeypatch, layout):
    document, sizes = project(layout)
    name = "lab" if layout == "editable" else "sizes"
    monkeypatch.syspath_prepend(here)
    own = importlib.import_module(name)
    try:
        result = run(document)
        own.SCALE = 9
        put(sizes, "SCALE = 9")
        assert scale_of(gpurun.load(result)) == 2
        assert sys.modules[name] is own
        assert own.SCALE == 9
    finally:
        del sys.modules[name]


def test_a_constant_that_the_notebook_has_set_in_a_shared_module_is_kept(project):
    document, _ = project("editable")
    importlib.import_module("lab").SCALE = 5
    try:
        result = run(document)
    finally:
        del sys.modules["lab"]
    assert scale_of(gpurun.load(result.id)) == 5


def test_a_module_that_is_first_imported_late_is_kept(here):
    put(here / "late.py", "WORDS = 'as it was'")
    put(
        here / "watch.py",
        "import gpurun, importlib\n"
        "class Watch(gpurun.Callback):\n"
        "    def on_evaluation(self, run):\n"
        "        run.log_text('words', importlib.import_module('la' + 'te').WORDS)\n",
    )
    result = run(experiment(callbacks=["watch.py:Watch"]))
    put(here / "late.py", "WORDS = 'edited'")
    resume(result.path, **{"train.epochs": 3})
    assert {file.read_text() for file in result.path.glob("logged/*")} == {"as it was"}


@pytest.mark.parametrize("layout", ["src", "package file", "installed name"])
def test_a_sweep_goes_on_with_its_copy(project, layout):
    document, sizes = project(layout)
    document["train"]["validation"] = 0.2
    study = gpurun.sweep(document, seeds=2, quiet=True)
    last = study.path / study.record["trials"][1]["id"]
    wanted = run(document, seed=1).weights_sha256
    shutil.rmtree(last)
    record = study.path / "sweep.json"
    record.write_text(record.read_text().replace('"finished"', '"interrupted"'))
    put(sizes, "SCALE = 7")
    gpurun.resume(study.path, quiet=True)
    assert gpurun.show(last).weights_sha256 == wanted
    assert scale_of(gpurun.load(last)) == 2


DATA = """
import torch
from places import ROOT

def rows(path):
    count = int((ROOT / "count.txt").read_text()) + int(open(path).read())
    inputs = torch.randn(count, 4)
    return inputs, inputs[:, :3].argmax(1)
"""


def test_a_moved_projects_runs_and_sweeps_go_on_after_each_move(here, monkeypatch):
    monkeypatch.delenv("GPURUN_RUNS_DIR")
    first = here / "first"
    put(first / "data.py", DATA)
    put(first / "places.py", "import pathlib\nROOT = pathlib.Path(__file__).parent")
    put(first / "count.txt", "40")
    put(first / "more/count.txt", "30")
    file = write(first, experiment(dataset={"name": "data.py:rows", "path": "more/count.txt"}))
    monkeypatch.chdir(first)
    whole, short = run(file, **{"train.epochs": 4}), run(file)
    study = gpurun.sweep(file, seeds=2, quiet=True)
    trial = study.record["trials"][1]["id"]
    wanted = gpurun.show(trial).weights_sha256
    shutil.rmtree(study.path / trial)
    record = study.path / "sweep.json"
    record.write_text(record.read_text().replace('"finished"', '"interrupted"'))

    monkeypatch.chdir(first.rename(here / "second"))
    cli("resume", short.id, "--set", "train.epochs=3")
    (here / "deeper").mkdir()
    monkeypatch.chdir((here / "second").rename(here / "deeper/third"))
    resumed = cli_json("resume", short.id, "--set", "train.epochs=4")
    assert resumed["weights_sha256"] == whole.weights_sha256
    assert cli_json("resume", study.path.name)["status"] == "finished"
    assert gpurun.show(trial).weights_sha256 == wanted


WORDS = """
import torch
WORDS = [f"word{i}" for i in range(12)]
PLACES = {word: place for place, word in enumerate(set(WORDS))}

def rows():
    return torch.tensor([PLACES[word] for word in WORDS * 8]), torch.arange(12).repeat(8)

def net():
    return torch.nn.Embedding(12, 12)

def read(state, inputs):
    return torch.tensor([PLACES[word] for word in inputs])
"""


@pytest.mark.slow
@pytest.mark.cold
@pytest.mark.windows
@pytest.mark.parametrize("seed", [None, "7"])
def test_a_vocabulary_from_a_set_comes_back_in_its_order(here, monkeypatch, capsys, seed):
    put(here / "words.py", WORDS)
    train = {"epochs": 30}
    document = experiment(model="words.py:net", dataset="words.py:rows", train=train)
    monkeypatch.delenv("PYTHONHASHSEED")
    with monkeypatch.context() as first_day:
        if seed:
            first_day.setenv("PYTHONHASHSEED", seed)
        finish(spawn("exp", write(here, document | {"optimizer": {"lr": 0.2}})))
    output, errors = finish(spawn("predict", "last", "word0", "word5", "word11", "--csv"))
    assert [line.split(",")[1] for line in output.split()[1:]] == ["0", "5", "11"]
    assert not errors
    if seed:
        gpurun.load("last")
        assert "Start Python with PYTHONHASHSEED=7" in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
@pytest.mark.cold
@pytest.mark.windows
def test_killing_a_command_that_has_started_again_ends_its_run(here, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED")
    process, folder = started("exp", write(here, experiment(train={"epochs": 10**6})), "-q")
    assert gpurun.show(folder).record["hashing"]["seed"] == "0"
    process.kill()
    wait_until(lambda: gpurun.show(folder).status == "interrupted")
