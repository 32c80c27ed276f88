"""The experiments and the commands that plugins ship, and the reference page's plugins."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import gpurun
from gpurun.testing import check_plugin
from support import TESTS, XOR, cli, cli_json, experiment, resume, run, write

PAGE = (TESTS.parent / "docs/reference/plugins.md").read_text(encoding="utf-8")
FOCAL, STEPS, XPU = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
SHIPS = """
import pathlib, gpurun

@gpurun.hookimpl
def gpurun_experiments():
    return pathlib.Path(__file__).with_suffix(".files").glob("*.toml")
"""
SMALL = (
    '# Small and quick. Really.\nmodel = "mlp"\ndataset = "xor"\ndevice = "cpu"\ntrain.epochs = 2\n'
)
NET = "from torch import nn\n\ndef net():\n    return nn.Linear(2, 2)\n"
ROWS = "a,b,y\n" + "".join(f"{n % 7}.5,{n % 5}.5,{'pq'[n % 2]}\n" for n in range(40))
WITH_FILES = """
model = "net.py:net"
dataset = {name = "table", path = "rows.csv", target = "y"}
device = "cpu"
train.epochs = 1
"""


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


@pytest.fixture
def ship(install, tmp_path):
    """Installs NAME-dist with these files, and returns their folder."""

    def ship(name, files):
        install(name, SHIPS)
        folder = tmp_path / f"{name}_plugin.files"
        folder.mkdir()
        for file, text in files.items():
            (folder / file).write_text(text)
        return folder

    return ship


def resolved(*arguments):
    return cli_json("exp", *arguments, "--dry-run")["experiment"]


def test_a_name_gives_what_its_file_gives():
    small = "--set", "model.hidden=4"
    wanted = resolved(XOR, *small)
    Path("xor").mkdir()
    assert resolved("xor", *small) == resolved("gpurun-torch/xor", *small) == wanted
    Path("mine.toml").write_text('extends = "xor"')
    assert resolved("mine.toml", *small) == wanted | {"name": "mine"}


def test_the_users_file_comes_first_and_may_extend_its_namesake():
    Path("xor.toml").write_text('extends = "xor"\nmodel.hidden = 4')
    model = resolved("xor")["model"]
    assert (model["name"], model["hidden"]) == ("xor-net", 4)
    Path("xor").write_text(SMALL)
    assert resolved("xor")["model"]["name"] == "mlp"


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("mnsit", "no such file or installed experiment. Did you mean 'mnist'?"),
        ("mnist.toml", "no such file. Did you mean the installed experiment 'mnist'?"),
        ("mien", "Did you mean 'mine'?"),
    ],
)
def test_an_unknown_name_gets_a_suggestion(name, advice):
    Path("mine.toml").touch()
    assert advice in cli("exp", name, status=2).stderr


def test_they_are_listed_shown_and_copied(ship):
    folder = ship("lab", {"small.toml": SMALL})
    row = {"kind": "experiment", "name": "small", "distribution": "lab-dist"}
    assert row | {"summary": "Small and quick"} in cli_json("plugins")["components"]
    shown = cli("plugins", "small").stdout
    assert SMALL in shown and str(folder / "small.toml") in shown
    cli("new", "experiment", "mine", "--from", "small")
    assert Path("mine.toml").read_text() == SMALL


def test_clashes_and_disabling(ship, monkeypatch):
    ship("one", {"small.toml": SMALL, "threshold.toml": SMALL})
    ship("two", {"small.toml": SMALL.replace("= 2", "= 3")})
    assert "'one-dist/small' or 'two-dist/small'" in cli("exp", "small", status=2).stderr
    assert resolved("two-dist/small")["train"]["epochs"] == 3
    assert resolved("one-dist/threshold")["model"]["name"] == "mlp"
    built_in = cli_json("exp", "threshold", "--dry-run")
    assert built_in["experiment"]["model"]["name"] == "threshold-net"
    assert "'one-dist/threshold'" in " ".join(built_in["notes"])
    monkeypatch.setenv("GPURUN_DISABLE_PLUGINS", "two")
    assert resolved("small")["train"]["epochs"] == 2


def test_a_failed_plugin_is_named_for_an_unknown_experiment(install):
    install("lab", SHIPS.replace("return", "return ['small.toml'] #"))
    assert "not an absolute path" in cli("exp", "small", status=2).stderr


def test_a_run_outlives_the_shipped_file_and_its_code(ship):
    folder = ship("lab", {"own.toml": WITH_FILES, "net.py": NET, "other.py": ""})
    Path("rows.csv").write_text(ROWS)
    whole = run("own", **{"train.epochs": 2})
    first = run("own")
    assert sorted(file.name for file in folder.iterdir()) == ["net.py", "other.py", "own.toml"]
    assert [file.name for file in first.path.glob("code*/**/*.py")] == ["net.py"]
    shutil.rmtree(folder)
    assert resume(first.path, **{"train.epochs": 2})["weights_sha256"] == whole.weights_sha256
    assert len(cli_json("predict", first.id, "rows.csv")) == 40


def test_data_lies_beside_the_file_or_else_with_the_user(ship):
    folder = ship("lab", {"own.toml": WITH_FILES, "net.py": NET})
    assert str(Path("rows.csv").absolute()) in cli("exp", "own", status=2).stderr
    project = Path("project").absolute()
    project.mkdir()
    (project / "mine.toml").write_text('extends = "own"')
    (project / "rows.csv").write_text(ROWS)
    assert resolved("project/mine.toml")["dataset"]["path"] == str(project / "rows.csv")
    (folder / "rows.csv").write_text(ROWS)
    assert resolved("project/mine.toml")["dataset"]["path"] == str(folder / "rows.csv")
    cli("new", "experiment", "own")
    assert resolved("own.toml") == resolved("lab-dist/own")


@pytest.mark.slow
def test_a_sweep_takes_a_name(ship):
    ship("lab", {"own.toml": WITH_FILES + "sweep.'dataset.path' = ['rows.csv']", "net.py": NET})
    Path("rows.csv").write_text(ROWS)
    (trial,) = cli_json("sweep", "own")["trials"]
    assert trial["status"] == "finished"


def test_a_check_resolves_the_experiments(ship):
    ship("lab", {"small.toml": SMALL, "wrong.toml": SMALL + "train.epohcs = 1"})
    cli("plugins", "small", "--check")
    assert "Did you mean 'epochs'" in cli("plugins", "lab-dist", "--check", status=1).stdout


COMMANDS = """
import click, gpurun

@click.command()
@click.argument("how")
def end(how):
    if how == "exit":
        click.get_current_context().exit(7)
    raise {"input": gpurun.InputError, "run": gpurun.RunError, "bug": KeyError}[how]("as asked")

def bare(): ...
"""


def test_the_pages_command_is_imported_only_when_called(install):
    install("tool", STEPS, commands={"steps": "steps"})
    assert re.search(r"steps +From tool-dist", cli("--help").stdout)
    assert "tool-dist" in cli("plugins").stdout
    assert "Did you mean 'steps'" in cli("stpes", status=2).stderr
    assert "tool_plugin" not in sys.modules
    assert "Print how many steps" in cli("steps", "--help").stdout
    gpurun.run(experiment(), runs_dir="elsewhere", quiet=True)
    assert cli("--runs-dir", "elsewhere", "steps", "last").stdout == "8\n"
    cli("steps", "last", status=2)
    check_plugin("tool-dist")


def test_a_commands_errors_and_exit_statuses(install):
    install("tool", COMMANDS, commands={"end": "end"})
    assert cli("end", "input", status=2).stderr == "Error: as asked\n"
    assert cli("end", "run", status=1).stderr == "Error: as asked\n"
    assert cli("end", "exit", status=7).stderr == ""
    assert "tool_plugin.py" in cli("end", "bug", status=1).stderr
    assert "Missing argument" in cli("end", status=2).stderr


def test_broken_and_clashing_commands_spoil_nothing(install, monkeypatch):
    install("one", COMMANDS, commands={"end": "end", "runs": "end", "bare": "bare"})
    install("two", "raise SystemExit('no driver')", commands={"end": "end"})
    listed = cli("--help").stdout
    assert all(name in listed for name in ("one-dist/end", "two-dist/end", "one-dist/runs"))
    assert json.loads(cli("runs", "--json").stdout) == []
    cli("one-dist/runs", "exit", status=7)
    assert "'one-dist/end' or 'two-dist/end'" in cli("end", "exit", status=2).stderr
    assert "no driver" in cli("two-dist/end", status=1).stderr
    assert "no click command" in cli("bare", status=1).stderr
    with pytest.raises(AssertionError, match="no driver"):
        check_plugin("two-dist")
    monkeypatch.setenv("GPURUN_DISABLE_PLUGINS", "two-dist")
    cli("end", "exit", status=7)


@pytest.mark.parametrize(
    ("key", "name", "spelling"),
    [
        ("model", "resnet18", '{name = "torchvision", architecture = "resnet18"}'),
        ("dataset", "cifar-10", '{name = "torchvision", source = "CIFAR10"}'),
        ("optimizer", "rmsprop", '"torch.optim:RMSprop"'),
        ("scheduler", "exponential", '"torch.optim.lr_scheduler:ExponentialLR"'),
        ("train.loss", "huber", '"torch.nn:HuberLoss"'),
        ("train.loss", "linear", "Choose from"),
        ("dataset", "FashionMNIST", "Did you mean 'fashion-mnist'?"),
    ],
)
def test_an_unknown_name_gets_the_spelling_that_works(key, name, spelling):
    assert spelling in cli("exp", "xor", "--set", f"{key}={name}", status=2).stderr


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        ("exp xor --epochs 5", "--set train.epochs=5."),
        ("bench xor --lr=0.1", "--set optimizer.lr=0.1."),
        ("sweep xor --batch-size 64", "--set train.batch_size=64."),
        ("resume last --steps 9", "--set train.steps=9."),
        ("exp xor --model.hidden 8", "--set model.hidden=8."),
        ("exp xor --flip --quiet", "--set preprocess.flip=VALUE."),
        ("exp train.py --epochs 5", "own arguments go after `--`"),
    ],
)
def test_a_flag_that_is_a_key_points_to_set(call, advice):
    assert advice in cli(*call.split(), status=2).stderr


def test_other_unknown_flags_do_not():
    assert "--set" not in cli("runs", "--epochs", 5, status=2).stderr
    assert "--dry-run" in cli("exp", "xor", "--dryrun", status=2).stderr


def test_the_pages_loss_is_cross_entropy_without_its_discount(install):
    install("focal", FOCAL)
    check_plugin("focal-dist")
    own = run(experiment(train={"loss": {"name": "focal", "gamma": 0.0}}))
    assert own.metrics["test_loss"] == pytest.approx(run(experiment()).metrics["test_loss"], 1e-4)


@pytest.mark.skipif(torch.xpu.is_available(), reason="needs a machine without an Intel GPU")
def test_the_pages_backend_says_why_it_cannot_be_used(install):
    install("intel", XPU)
    check_plugin("intel-dist")
    path = write(Path.cwd(), experiment(device="xpu"))
    assert "torch finds no Intel GPU" in cli("exp", path, status=2).stderr


def test_the_pages_backend_trains_with_the_cpu_in_place_of_its_gpu(install, monkeypatch):
    install("intel", XPU.replace('id="xpu"', 'id="xpu", torch_device="cpu"'))
    stand_ins = {
        "is_available": lambda: True,
        "get_device_name": lambda: "A stand-in",
        "synchronize": lambda: None,
        "manual_seed": torch.default_generator.manual_seed,
        "get_rng_state": torch.get_rng_state,
        "set_rng_state": torch.set_rng_state,
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(torch.xpu, name, function)
    check_plugin("intel-dist")
    result = run(experiment(device="xpu"))
    assert result.record["device"]["id"] == "xpu"
    wanted = run(experiment()).metrics["test_loss"]
    assert result.metrics["test_loss"] == pytest.approx(wanted, rel=1e-4)


def test_a_folder_is_not_called_missing():
    Path("results").mkdir()
    assert "results is a folder" in cli("exp", "results", status=2).stderr
