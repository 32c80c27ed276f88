import importlib.util
import json
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

import gpurun
from gpurun.cli import cli
from gpurun.testing import check_plugin
from real_data import skip_or_fail

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "plugins/gpurun-example"
BUILD_IN_THE_GUIDE = 'build="gpurun_gated_net.net:GatedNet"'


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


def new(*arguments):
    return CliRunner().invoke(cli, ["new", *arguments])


@pytest.mark.parametrize(
    ("arguments", "file", "original"),
    [
        (["mine"], "mine.toml", "xor"),
        (["größe.toml"], "größe.toml", "xor"),
        (["mnist"], "mnist.toml", "mnist"),
        (["mnist", "--from", "threshold"], "mnist.toml", "threshold"),
    ],
)
def test_new_experiment_copies_a_bundled_one(arguments, file, original):
    assert f"gpurun exp {file}" in new("experiment", *arguments).stdout
    assert Path(file).read_text() == (ROOT / f"experiments/{original}.toml").read_text()


@pytest.mark.parametrize(("kind", "path"), [("experiment", "a.toml"), ("plugin", "a")])
def test_json_lists_the_files_and_nothing_is_overwritten(kind, path):
    result = json.loads(new(kind, "a", "--json").stdout)
    files = {file for file in Path.cwd().rglob("*") if file.is_file()}
    assert result["path"] == str(Path.cwd() / path) and set(map(Path, result["files"])) == files
    assert f"gpurun exp {path}" in result["next"]
    for file in files:
        file.write_text("mine")
    again = new(kind, "a")
    assert again.exit_code == 2 and "already exists" in again.stderr
    assert {file.read_text() for file in files} == {"mine"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["experiment", "a", "--from", "mnsit"], "Did you mean 'mnist'"),
        *((["experiment", name], "no experiment name") for name in ("", "a/b", "a b", "a" * 300)),
        *((["plugin", name], "no plugin name") for name in ("", "3d", "a.b", "a-", "é", "a\n")),
        *((["plugin", name], "already uses") for name in ("mlp", "gpurun", "gpurun-torch")),
        (["plugin", "threshold"], "already uses"),
        (["plugin", "npz", "--kind", "dataset"], "already uses"),
        (["plugin", "auto", "--kind", "backend"], "already uses"),
    ],
)
def test_a_bad_name_writes_nothing(arguments, cause):
    result = new(*arguments)
    assert result.exit_code == 2 and cause in result.stderr
    assert not list(Path.cwd().iterdir())


def python(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(package, site):
    if not all(map(importlib.util.find_spec, ("hatchling", "pip"))):
        skip_or_fail("installing a package needs hatchling and pip")
    offline = "--no-build-isolation", "--no-deps", "--no-index", "--disable-pip-version-check"
    python("pip", "install", *offline, "--target", site, package)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["model", "dataset", "backend"])
def test_a_new_plugin_installs_and_passes_its_own_tests(kind, tmp_path, monkeypatch):
    new("plugin", "Wide_Net", "--kind", kind)
    package = Path("Wide_Net").absolute()
    (package / "runs/first").mkdir(parents=True)
    project = tomllib.loads((package / "pyproject.toml").read_text())["project"]
    assert (project["name"], project["dependencies"]) == ("gpurun-wide-net", [])
    install(package, tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    assert "2 passed" in python("pytest", package)


def test_the_example_installs_passes_its_own_tests_and_predicts(tmp_path, monkeypatch):
    install(EXAMPLE, tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    own = runpy.run_path(str(EXAMPLE / "tests/test_example.py"))
    own["test_plugin_keeps_the_contract"]()
    own["test_experiment_learns"](tmp_path / "runs")
    predict = ["predict", "last", "--runs-dir", str(tmp_path / "runs"), "--json", "--values"]
    # Half a turn out, the first arm crosses the negative x axis.
    (row,) = json.loads(CliRunner().invoke(cli, [*predict, "-0.5,0"]).stdout)
    assert row["prediction"] == "arm-0"
    assert "two numbers" in CliRunner().invoke(cli, [*predict, "1,2,3"]).stderr


@pytest.mark.slow
def test_the_guides_plugin_passes_its_tests_and_runs_by_name(tmp_path, monkeypatch):
    page = (ROOT / "docs/guides/plugin.md").read_text(encoding="utf-8")
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    new("plugin", "gated-net")
    module = Path("gated-net/gpurun_gated_net/__init__.py")
    module.write_text(module.read_text().replace("build=build", BUILD_IN_THE_GUIDE))
    assert BUILD_IN_THE_GUIDE in page
    module.with_name("net.py").write_text(blocks["python"])
    module.with_name("gated-wide.toml").write_text(blocks["toml"])
    install(Path("gated-net").absolute(), tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    check_plugin("gpurun-gated-net")
    result = gpurun.run("gated-wide", quiet=True)
    assert result.metrics["test_accuracy"] == 1
    assert gpurun.load(result).gate.out_features == 128


def test_the_manual_mentions_every_public_name():
    page = (ROOT / "docs/reference/plugins.md").read_text(encoding="utf-8")
    page += (ROOT / "docs/reference/python.md").read_text(encoding="utf-8")
    assert [name for name in gpurun.__all__ if not re.search(rf"[`.]{name}\b", page)] == []
