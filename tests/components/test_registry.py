import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

import gpurun
from gpurun.cli import cli
from gpurun.components.registry import discover
from gpurun.testing import check_plugin

SOUND = """
import gpurun

def build(options, data):
    from torch import nn
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(data.outputs))

LINEAR = gpurun.Component(name="linear", summary="One layer", build=build)

@gpurun.hookimpl
def gpurun_models():
    return [LINEAR]
"""


def run_xor(model, folder):
    experiment = {"model": {"name": model}, "dataset": {"name": "xor"}}
    return gpurun.run(experiment, {"device.name": "cpu"}, runs_dir=folder / "runs", quiet=True)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise OSError('no driver')", "OSError: no driver"),
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        ("def broken(:", "SyntaxError"),
        ("", "implements none of the hooks"),
        (SOUND.replace("gpurun_models", "gpurun_modles"), "Did you mean 'gpurun_models'"),
        (SOUND.replace("@gpurun.hookimpl", ""), "lacks the decorator"),
        (SOUND.replace("gpurun_models()", "gpurun_models(app)"), "app"),
        (SOUND.replace("[LINEAR]", "42"), "returned 42, not a list"),
        (SOUND.replace("[LINEAR]", "[LINEAR, 'net']"), "'net', not a gpurun.Component"),
        (SOUND.replace("[LINEAR]", "[LINEAR, LINEAR]"), "twice"),
        (SOUND.replace("[LINEAR]", "1 / 0"), "ZeroDivisionError"),
        (SOUND.replace('"linear"', '"a:b"'), "no component name"),
        (SOUND.replace("build=build", "build=build, options=dict"), "not a subclass"),
        (SOUND.replace("build=build", "build='build'"), "neither callable"),
        (SOUND + "@gpurun.hookimpl\ndef gpurun_datasets(): return 7", "gpurun_datasets returned"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_broken_plugin_is_listed_and_spoils_nothing(install, source, cause):
    install("sound", SOUND)
    before = discover().entries
    install("broken", source)
    registry = discover()
    (failure,) = registry.failures
    assert (failure.plugin, failure.distribution) == ("broken", "broken-dist")
    assert cause in failure.cause
    assert registry.entries == before
    assert registry.find("model", "linear").version == "1.0"


def test_a_failure_reaches_the_listing_an_unknown_name_and_the_author(install, tmp_path):
    install("broken", "print('hello'); raise OSError('no driver')")
    listed = CliRunner().invoke(cli, ["plugins", "--json"])
    assert listed.exit_code == 0
    assert json.loads(listed.stdout)["failures"] == [
        {"plugin": "broken", "distribution": "broken-dist", "cause": "OSError: no driver"}
    ]
    assert CliRunner().invoke(cli, ["plugins", "xor", "--check"]).exit_code == 1
    assert run_xor("mlp", tmp_path).status == "finished"
    with pytest.raises(gpurun.InputError, match=r"no model 'linear'.*'broken' failed.*no driver"):
        run_xor("linear", tmp_path)
    with pytest.raises(AssertionError, match="broken failed to load: OSError: no driver"):
        check_plugin("broken-dist")


def test_a_clash_offers_the_full_names(install, tmp_path):
    install("one", SOUND)
    install("two", SOUND)
    with pytest.raises(gpurun.InputError, match="'one-dist/linear' or 'two-dist/linear'"):
        run_xor("linear", tmp_path)
    assert run_xor("two-dist/linear", tmp_path).experiment["model"]["name"] == "two-dist/linear"


def test_a_built_in_keeps_its_name_against_a_plugin(install):
    install("apple", SOUND.replace("gpurun_models", "gpurun_backends").replace('"linear"', '"mps"'))
    assert discover().find("backend", "mps").distribution == "gpurun-torch"
    assert discover().find("backend", "apple-dist/mps").distribution == "apple-dist"
    assert discover().find("backend", "gpurun-torch/mps").distribution == "gpurun-torch"
    assert "'apple-dist/mps'" in CliRunner().invoke(cli, ["plugins"]).stdout


def test_a_disabled_plugin_is_not_imported(install, monkeypatch):
    for name in ("one", "two", "three"):
        install(name, SOUND)
    monkeypatch.setenv("GPURUN_DISABLE_PLUGINS", "one, two-dist")
    assert discover().find("model", "linear").distribution == "three-dist"
    assert not {"one_plugin", "two_plugin"} & set(sys.modules)


@pytest.mark.slow
def test_check_plugin_finds_a_plugin_and_a_heavy_import(install):
    install("light", SOUND)
    install("heavy", "import torch\n" + SOUND.replace('"linear"', '"weighty"'))
    check_plugin("light")
    with pytest.raises(AssertionError, match="heavy imports torch when it is listed"):
        check_plugin("weighty")
    with pytest.raises(AssertionError, match=r"Is it installed.*Did you mean 'light'"):
        check_plugin("ligth")


@pytest.mark.parametrize(
    "call",
    [
        "--help",
        "plugins",
        "plugins csv",
        "runs",
        "show last",
        "schema",
        "watch last",
        "tag last a",
        "rm last --yes",
    ],
)
def test_light_commands_import_no_torch(call, tmp_path):
    run_xor("mlp", tmp_path)
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "gpurun", *call.split()],
        env=os.environ | {"GPURUN_RUNS_DIR": str(tmp_path / "runs")},
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout and "click" in imported and "torch" not in imported
