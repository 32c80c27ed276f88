"""A rebuilt model must answer as the saved one did."""

import importlib
import shutil
import sys
from importlib import metadata

import pytest
import torch

import gpurun
from gpurun.usercode.live import LiveObjects
from support import EXPERIMENTS, assert_resumes_exactly, cli, experiment, resume, run, stopped_at

CELL = """
import torch
SCALE = 2

def squash(x):
    return x.relu()

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 8), torch.nn.Linear(8, 3)
        self.middle = torch.nn.Tanh()

    def forward(self, x):
        return self.second(self.middle(squash(self.first(x)))) * SCALE
"""


@pytest.fixture
def execute(cell, monkeypatch):
    """Runs are stored as by release 0.2.0, which kept the name "__main__:Net" and no source."""
    monkeypatch.setattr(LiveObjects, "with_main_objects", lambda self, value, key: value)
    cell(CELL)
    return cell


@pytest.mark.parametrize(
    ("old", "new"),
    [("* SCALE", "/ SCALE"), ("relu", "sigmoid"), ("SCALE = 2", "SCALE = 3"), ("Tanh", "GELU")],
)
def test_an_edited_model_is_refused_until_it_is_as_it_was(execute, old, new):
    document, inputs = experiment(model="__main__:Net"), torch.randn(5, 4)
    result, stopped = run(document), stopped_at(document, 3)
    outputs = gpurun.load(result)(inputs)
    execute(CELL.replace(old, new))
    for use in (lambda: gpurun.load(result), lambda: resume(stopped)):
        with pytest.raises(gpurun.InputError, match="not the one that the run saved"):
            use()
    run(document, start_from=result.id)
    execute(CELL)
    assert torch.equal(gpurun.load(result)(inputs), outputs)
    assert resume(stopped)["weights_sha256"] == result.weights_sha256


def test_comments_and_new_methods_are_no_change(execute):
    result, inputs = run(experiment(model="__main__:Net")), torch.randn(5, 4)
    outputs = gpurun.load(result)(inputs)
    execute(f"# A note\n\n{CELL}\n    def size(self):\n        return 1")
    assert torch.equal(gpurun.load(result)(inputs), outputs)


def test_renaming_a_local_is_no_change(execute, capsys):
    result, inputs = run(experiment(model="__main__:Net")), torch.randn(5, 4)
    outputs = gpurun.load(result)(inputs)
    execute(CELL.replace("(x)", "(rows)").replace("x.relu", "rows.relu").replace(" x)", " rows)"))
    capsys.readouterr()
    assert torch.equal(gpurun.load(result)(inputs), outputs)
    assert not capsys.readouterr().err


PARTS = """
import gpurun, torch
from torch import nn
from torch.nn import functional as F
SCALING = {"mean": 0.0}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Linear(16, 3))

    def forward(self, x):
        return self.layers(x - SCALING["mean"])

def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1]) + 0.01 * model.layers[0].weight.norm()

def shifted_rows():
    x = torch.randn(48, 4) + 5
    SCALING["mean"] = float(x.mean())
    return x, x[:, :3].argmax(1)

class Doubles(gpurun.Callback):
    def on_start(self, run):
        run.model.register_forward_hook(lambda model, inputs, output: 2 * output)
"""


def edit_copy(folder, old, new):
    (file := folder / "code/parts.py").write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(("old", "new"), [("Dropout(0.2)", "Dropout(0.6)"), ("0.01 *", "0.1 *")])
def test_an_edit_that_shows_only_in_training_stops_a_resume_and_no_prediction(here, old, new):
    (here / "parts.py").write_text(PARTS)
    document = experiment(model="parts.py:Net", train={"objective": "parts.py:loss"})
    folder = stopped_at(document, 3)
    edit_copy(folder, old, new)
    with pytest.raises(gpurun.InputError, match="in training mode") as refused:
        resume(folder)
    assert "the run's copy of the code was edited" in str(refused.value)
    assert "start_from" in str(refused.value)
    assert gpurun.show(folder).status == "interrupted"
    assert len(gpurun.predict(folder, torch.zeros(2, 4))) == 2
    edit_copy(folder, new, old)
    assert resume(folder)["weights_sha256"] == run(document).weights_sha256


def test_a_global_that_the_data_fills_is_an_error_for_every_use(here):
    (here / "parts.py").write_text(PARTS)
    result = run(experiment(model="parts.py:Net", dataset="parts.py:shifted_rows"))
    for command in (["predict", "--values", "5,5,5,5"], ["export", "-o", here / "net.pt2"]):
        assert "such as a file, or a global" in cli(*command, result.id, status=2).stderr
    assert not (here / "net.pt2").exists()
    assert resume(result.path, **{"train.epochs": 3})["status"] == "finished"


def test_what_a_callback_sets_up_at_the_start_counts_in_a_resume(here):
    (here / "parts.py").write_text(PARTS)
    assert_resumes_exactly(experiment(model="parts.py:Net", callbacks=["parts.py:Doubles"]), [3])


RESTLESS = """
import random, numpy as np, torch
from torch import nn
from torch.nn import functional as F
calls = 0

class Restless(nn.Module):
    made = 0

    def __init__(self):
        super().__init__()
        self.norm, self.out = nn.BatchNorm1d(4), nn.Linear(4, 3)
        self.table = nn.Embedding(3, 4, max_norm=0.5)
        self.own, self.numpy = torch.Generator().manual_seed(0), np.random.default_rng(0)
        self.log, self.centre = [], torch.zeros(4)

    def forward(self, x):
        global calls
        calls += 1
        Restless.made += 1
        self.log.append(len(x))
        self.centre.lerp_(x.mean(0), 0.1)
        self.out.weight.data.mul_(0.99)
        noise = torch.randn(4, generator=self.own) + self.numpy.random() + random.random()
        scale = (calls + Restless.made + len(self.log)) / 100
        return self.out(self.norm(x - self.centre) + scale * noise + self.table(x[:, :3].argmax(1)))
"""


def test_the_check_leaves_no_trace_in_the_training(here, capsys):
    (here / "net.py").write_text(RESTLESS)
    document = experiment(model="net.py:Restless")
    saving_always = run(document, **{"train.checkpoint_every_seconds": 1e-9})
    assert saving_always.weights_sha256 == run(document).weights_sha256
    capsys.readouterr()
    gpurun.load(saving_always)
    assert "its outputs are random, whatever the seed" in capsys.readouterr().err


def test_an_objective_that_reads_an_iterator_is_not_called_by_a_save(here):
    (here / "parts.py").write_text(
        "import itertools, torch\nscales = itertools.count(1)\n"
        "def loss(model, batch):\n"
        "    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1]) * next(scales)"
    )
    document = experiment(train={"objective": "parts.py:loss"})
    saving_always = run(document, **{"train.checkpoint_every_seconds": 1e-9})
    assert saving_always.weights_sha256 == run(document).weights_sha256
    notes = resume(stopped_at(document, 3))["notes"]
    assert "could not compute its loss and outputs in training mode" in " ".join(notes)


def test_a_row_too_large_to_keep_is_not_kept_and_that_is_said(capsys):
    rows = torch.randn(4, 1_100_000), torch.tensor([0, 1, 0, 1])
    result = run(experiment(model={"name": "mlp", "widths": []}, dataset=rows))
    assert (result.path / "check.safetensors").stat().st_size < 10_000
    gpurun.load(result)
    assert "a row is over 4 MB" in " ".join(capsys.readouterr().err.split())


def test_random_outputs_of_another_device_are_not_compared_and_that_is_said(capsys, monkeypatch):
    result = run(EXPERIMENTS / "examples/vae.toml", **{"train.epochs": 1, "device.name": "cpu"})
    capsys.readouterr()
    gpurun.load(result)
    assert not capsys.readouterr().err
    monkeypatch.setattr("platform.machine", lambda: "another")
    gpurun.load(result)
    assert "its outputs are random, and were drawn on" in capsys.readouterr().err


GAIN_NET = """
import gpurun

class Options(gpurun.Options):
    width: int = 4

def build(options, data):
    from torch import nn
    slope = getattr(options, "slope", 0.0)
    return nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(slope), nn.Linear(8, data.outputs))

@gpurun.hookimpl
def gpurun_models():
    return [gpurun.Component(name="gain-net", summary="", options=Options, build=build)]
"""


@pytest.fixture
def upgrade(install, tmp_path):
    """Installs gain-dist 1.0, and gives the function that replaces it with an edited 2.0."""
    install("gain", GAIN_NET)

    def upgrade(old, new):
        info = (tmp_path / "gain_dist-1.0.dist-info").rename(tmp_path / "gain_dist-2.0.dist-info")
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: gain-dist\nVersion: 2.0\n")
        # Longer, or within one second Python would take its bytecode for current.
        (tmp_path / "gain_plugin.py").write_text(GAIN_NET.replace(old, new) + "# 2.0")
        del sys.modules["gain_plugin"]
        importlib.invalidate_caches()
        return info

    return upgrade


def test_an_upgraded_plugin_is_named_and_its_new_option_is_not_written(upgrade):
    result = run(experiment(model="gain-net"))
    upgrade("width: int = 4", "width: int = 4\n    slope: float = 0.0")
    resumed = cli("resume", result.id, "--set", "train.epochs=3")
    assert "made with gain-dist 1.0, and 2.0 is installed" in resumed.stderr
    record = gpurun.show(result).record
    assert record["experiment"]["model"] == {"name": "gain-net", "width": 4}
    assert record["versions"]["gain-dist"] == "2.0"
    assert "gain-dist 1.0" in " ".join(record["notes"])


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("width: int = 4", "width: int = 4\n    slope: float = 0.9", "went from 1.0 to 2.0"),
        ("width", "units", "made with gain-dist 1.0, and 2.0 is installed"),
        (None, None, "made with gain-dist 1.0, and it is missing"),
    ],
)
def test_a_plugin_that_answers_otherwise_or_has_gone_is_named(upgrade, old, new, said):
    result = run(experiment(model="gain-net"))
    info = upgrade(old or "width", new or "width")
    if not old:
        shutil.rmtree(info)
    assert said in cli("predict", result.id, "--values", "1,2,3,4", status=2).stderr


def test_a_run_has_the_version_of_what_was_imported_and_of_nothing_else():
    versions = run(experiment()).record["versions"]
    imported = {
        name
        for package, names in metadata.packages_distributions().items()
        for name in names
        if package in sys.modules and package != "__pycache__"
    }
    assert {"numpy", "pydantic_core", "tomli_w"} <= imported <= versions.keys()
    assert all(versions[name] == metadata.version(name) for name in imported - {"torch"})
    assert "ruff" not in versions


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in EXPERIMENTS.glob("examples/*.toml")))
def test_no_example_raises_a_false_alarm_in_another_precision_or_with_other_threads(name, capsys):
    file = EXPERIMENTS / f"examples/{name}.toml"
    for precision in ("fp32", "bf16", "fp64"):
        settings = {"train.steps": 3, "train.precision": precision, "device.name": "cpu"}
        folder = stopped_at(file, 2, settings | {"device.threads": 2})
        assert resume(folder, **{"device.threads": 1})["status"] == "finished"
        gpurun.load(folder)
        # A checkpoint cannot hold an object's rows, and rounding changes what a detector finds.
        is_unchecked = name in ("gan", "recurrent", "graphs", "detector")
        assert "Nothing shows" not in capsys.readouterr().err or is_unchecked
