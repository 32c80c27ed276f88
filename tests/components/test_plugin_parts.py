"""Losses, metrics, optimizers, schedulers and callbacks from an installed plugin."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import tomli
import torch
from torch.nn import functional as F

import gpurun
import toys
from gpurun.testing import check_plugin
from support import (
    TESTS,
    built,
    cli,
    cli_json,
    experiment,
    history,
    resume,
    run,
    stopped_at,
    weights,
    write,
)

SOURCE = (TESTS / "toy_plugin.py").read_text(encoding="utf-8")
USE = """
callbacks = ["unit-rows"]
optimizer = "rmsprop"
scheduler = "inverse-root"

[train]
loss = {name = "focal", gamma = 1.0}
metrics = ["top-2"]
"""
NAMES = {
    "loss": "focal",
    "metric": "top-2",
    "optimizer": "rmsprop",
    "scheduler": "inverse-root",
    "callback": "unit-rows",
}
HOOKS = {kind: f"gpurun_{kind}{'es' if kind == 'loss' else 's'}" for kind in NAMES}


def using_all(**train):
    return experiment(**(use := tomli.loads(USE)) | {"train": use["train"] | train})


def offering(kind, build, name="own", more=""):
    return (
        f"import gpurun, sys\n{build}\n"
        f"@gpurun.hookimpl\ndef {HOOKS[kind]}():\n"
        f"    return [gpurun.Component(name={name!r}, summary='', build=build, {more})]\n"
    )


def test_the_plugin_is_listed_checked_and_in_the_schema(install):
    install("parts", SOURCE)
    check_plugin("parts-dist")
    listed = cli_json("plugins")["components"]
    assert {c["kind"]: c["name"] for c in listed if c["distribution"] == "parts-dist"} == NAMES
    assert "easy rows" in cli("plugins", "focal").stdout
    schema = cli_json("schema")
    jsonschema.validate(using_all(), schema)
    for wrong in (using_all(loss={"name": "focal", "gama": 1}), using_all() | {"callbacks": ["x"]}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(wrong, schema)


def test_it_trains_as_a_plain_loop_does(install):
    install("parts", SOURCE)
    document = using_all(shuffle=False, precision="fp64")
    with built(document) as training:
        model = training.learner.model
    optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + step / 4) ** -0.5)
    data = toys.blobs()
    for _ in range(2):
        for x, y in zip(data.train[0].double().split(16), data.train[1].split(16), strict=True):
            optimizer.zero_grad()
            each = F.cross_entropy(model(x), y, reduction="none")
            ((1 - (-each).exp()) * each).mean().backward()
            optimizer.step()
            scheduler.step()
            for layer in (model[1], model[3]):
                layer.weight.data /= layer.weight.data.norm(dim=1, keepdim=True).clamp(min=1)
    result = run(document)
    torch.testing.assert_close(weights(result.path), model.state_dict(), rtol=1e-5, atol=1e-6)
    not_last = model(data.test[0].double()).argmin(1) != data.test[1]
    assert result.metrics["test_top_2"] == pytest.approx(not_last.double().mean().item())
    assert result.record["versions"]["parts-dist"] == "1.0"


def test_it_resumes_and_extends_exactly_and_predicts_without_the_plugin(install, monkeypatch):
    install("parts", SOURCE)
    whole = run(using_all(epochs=3))
    for step in (1, 4, 7):
        resume(folder := stopped_at(using_all(), step))
        assert resume(folder, **{"train.epochs": 3})["weights_sha256"] == whole.weights_sha256
        assert history(folder) == history(whole.path)
    monkeypatch.setenv("GPURUN_DISABLE_PLUGINS", "parts")
    assert cli_json("predict", whole.id, "--values", "1,2,3,4")[0]["prediction"] == "class 2"


def test_an_optimizer_may_ask_for_the_model(install):
    build = "build = lambda o, ps, model: sys.modules['torch'].optim.SGD([model.weight], lr=0.1)"
    install("grouped", offering("optimizer", build))
    check_plugin("grouped")
    document = experiment(model={"name": "torch.nn:Linear", "in_features": 4, "out_features": 3})
    short, long = (run(document | {"optimizer": "own"}, **{"train.epochs": n}) for n in (1, 2))
    same = {k: torch.equal(t, weights(long.path)[k]) for k, t in weights(short.path).items()}
    assert same == {"weight": False, "bias": True}


def test_the_cores_own_keep_the_contract_and_list_without_torch():
    for name in ("cross-entropy", "nll", "mae", "macro-f1", "r2", "sgd", "adamw", "one-cycle"):
        check_plugin(name)
    for command in ("--help", "plugins", "schema"):
        call = [sys.executable, "-X", "importtime", "-m", "gpurun", command]
        done = subprocess.run(call, capture_output=True, text=True, check=True)
        assert not re.search(r"\|\s+torch$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("kind", "name", "build"),
    [
        ("loss", "cross-entropy", "build = lambda options, data: lambda out, y: 0 * out.sum()"),
        ("optimizer", "adam", "build = lambda o, ps: sys.modules['torch'].optim.SGD(ps, lr=0)"),
        ("scheduler", "cosine", "build = lambda options, plan: lambda step, base: 0"),
    ],
)
def test_a_namesake_gets_neither_the_name_nor_the_fast_path(install, kind, name, build):
    """Each of them leaves the weights as they began."""
    key = "train.loss" if kind == "loss" else kind
    before = run(experiment(), **{key: name})
    untrained = run(experiment(), **{"optimizer.lr": 0})
    install("twin", offering(kind, build, name))
    after, own = (run(experiment(), **{key: each}) for each in (name, f"twin-dist/{name}"))
    assert (after.engine, after.weights_sha256) == ("dense", before.weights_sha256)
    assert f"write 'twin-dist/{name}'" in " ".join(after.record["notes"])
    assert own.weights_sha256 == untrained.weights_sha256


def test_a_namesake_metric_stands_beside_the_built_in(install):
    install("twin", offering("metric", "build = lambda o, d: lambda out, y: 7", "accuracy"))
    metrics = run(experiment(train={"metrics": ["twin-dist/accuracy"]})).metrics
    assert metrics["test_accuracy"] <= 1 and metrics["test_twin_dist_accuracy"] == 7


FROZEN = "build = lambda options, plan: lambda step, base: 0"


NOTES_OF_OLD_RUNS = [
    pytest.param([], id="before the built-in came"),
    pytest.param(
        [
            "The scheduler 'constant' is twin-dist's. "
            "For the other of that name, write 'gpurun-torch/constant'."
        ],
        id="release 0.2.0",
    ),
]


def as_an_old_record(record, notes):
    return {key: value for key, value in record.items() if key != "components"} | {"notes": notes}


@pytest.mark.parametrize("notes", NOTES_OF_OLD_RUNS)
def test_a_stored_run_keeps_the_plugin_that_had_the_name(install, notes):
    install("twin", offering("scheduler", FROZEN, "constant"))
    first = run(experiment(scheduler="twin-dist/constant"))
    file = first.path / "experiment.toml"
    file.write_text(file.read_text().replace("twin-dist/constant", "constant"))
    file = first.path / "run.json"
    file.write_text(json.dumps(as_an_old_record(json.loads(file.read_text()), notes)))
    for epochs in (3, 4):
        record = resume(first.path, **{"train.epochs": epochs})
        assert record["epochs"] == epochs
        assert record["weights_sha256"] == first.weights_sha256


def half_done(sweep):
    """Leaves only the sweep's first trial, and returns the folder."""
    folder = Path(sweep["path"])
    record = json.loads((folder / "sweep.json").read_text())
    record["status"] = "interrupted"
    for trial in record["trials"][1:]:
        trial["status"] = "waiting"
        shutil.rmtree(folder / trial["id"])
    (folder / "sweep.json").write_text(json.dumps(record))
    return folder


def weights_of_trials(sweep):
    return [cli_json("show", trial["id"])["weights_sha256"] for trial in sweep["trials"]]


@pytest.mark.parametrize("notes", NOTES_OF_OLD_RUNS)
def test_a_half_done_sweep_keeps_the_plugin_that_had_the_name(here, install, notes):
    install("twin", offering("scheduler", FROZEN, "constant"))
    path = write(here, experiment(scheduler="twin-dist/constant"))
    whole = cli_json("sweep", path, "--seeds", 3)
    wanted = weights_of_trials(whole)
    folder = half_done(whole)
    for file in (folder / "sweep.json", *folder.glob("*/experiment.toml")):
        file.write_text(file.read_text().replace("twin-dist/constant", "constant"))
    (file,) = folder.glob("*/run.json")
    record = json.loads(file.read_text().replace("twin-dist/constant", "constant"))
    # The first trial is reopened too.
    file.write_text(json.dumps(as_an_old_record(record, notes) | {"status": "interrupted"}))
    assert weights_of_trials(cli_json("resume", folder)) == wanted
    last = Path(folder, whole["trials"][-1]["id"])
    assert resume(last, **{"train.epochs": 3})["weights_sha256"] == wanted[-1]


def test_a_half_done_sweep_keeps_the_built_in_beside_the_plugins_other_parts(here, install):
    metrics = offering("metric", "build = lambda o, d: lambda out, y: 7")
    scheduler = offering("scheduler", FROZEN, "constant").replace("build =", "frozen =")
    install("twin", metrics + scheduler.replace("build=build", "build=frozen"))
    path = write(here, experiment(name="constant", train={"metrics": ["own"]}))
    # The one trial that is left has the plugin's metric, and has had no use for the name.
    whole = cli_json("sweep", path, "--vary", "scheduler=cosine,constant")
    wanted = weights_of_trials(whole)
    assert weights_of_trials(cli_json("resume", half_done(whole))) == wanted


@pytest.mark.parametrize("lacks", ["notes", "components"])
def test_a_stored_run_keeps_the_built_in_beside_the_plugins_other_parts(install, lacks):
    metrics = offering("metric", "build = lambda o, d: lambda out, y: 7")
    scheduler = offering("scheduler", FROZEN, "constant").replace("build =", "frozen =")
    install("twin", metrics + scheduler.replace("build=build", "build=frozen"))
    document = experiment(scheduler="constant", train={"metrics": ["own"]})
    whole = run(document, **{"train.epochs": 4})
    first = run(document)
    file = first.path / "run.json"
    stored = json.loads(file.read_text())
    if lacks == "notes":
        stored["notes"] = []
    else:
        stored = as_an_old_record(stored, stored["notes"])
    file.write_text(json.dumps(stored))
    assert "twin-dist" in first.record["versions"]
    resume(first.path, **{"train.epochs": 3})
    assert resume(first.path, **{"train.epochs": 4})["weights_sha256"] == whole.weights_sha256


def test_a_scheduler_that_reads_the_length_cannot_be_extended(install):
    build = "build = lambda o, plan: lambda step, base: base * (1 - step / plan.total_steps)"
    install("linear", offering("scheduler", build))
    first = run(experiment(scheduler="own"))
    assert "start_from" in cli("resume", first.id, "--set", "train.epochs=3", status=2).stderr


@pytest.mark.parametrize("kind", NAMES)
@pytest.mark.parametrize("build", ["build = lambda *given: 1 / 0", "build = lambda *given: 3"])
def test_a_broken_one_costs_only_itself(install, kind, build):
    install("broken", offering(kind, build))
    key = {"loss": "train.loss", "metric": "train.metrics", "callback": "callbacks"}.get(kind, kind)
    with pytest.raises(gpurun.InputError, match=r"broken_plugin\.py|own gave 3"):
        run(experiment(), **{key: "own"})
    assert run(experiment()).engine == "dense"
    with pytest.raises(AssertionError, match=f"{kind} own: "):
        check_plugin("broken")


FORGETFUL_OPTIMIZER = """
def build(options, parameters):
    import torch
    class Own(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["lr"] = 0.1 / next(count)
            super().step()
    count = iter(range(1, 99))
    return Own(parameters)
"""
FORGETFUL_SCHEDULER = """
def build(options, plan):
    calls = []
    return lambda step, base: calls.append(step) or base / len(calls)
"""
SHRINKS = """
class build(gpurun.Callback):
    reads_only, count = {}, 0
    def __init__(self, options): pass
    def on_step(self, run):
        self.count += {}
        next(run.model.parameters()).data.mul_(1 - 0.01 * (1 + self.count))
"""


@pytest.mark.parametrize(
    ("kind", "build", "fault"),
    [
        ("loss", "build = lambda o, d: lambda out, y: out.sum(1)", "one number"),
        ("loss", "build = lambda o, d: lambda out, y: out.detach().sum()", "no gradient"),
        ("loss", "build = lambda o, d: lambda out, y: (0 * out).sqrt().sum()", "not finite"),
        ("metric", "build = lambda o, d: lambda out, y: 1", "no direction"),
        ("metric", "build = lambda o, d: lambda out, y: out", "one number"),
        ("optimizer", FORGETFUL_OPTIMIZER, "resume exactly"),
        ("optimizer", FORGETFUL_OPTIMIZER.replace("0.1 /", "-0.1 /"), "do not lower"),
        (
            "scheduler",
            "build = lambda o, p: lambda step, base: base - step",
            "rate -0.9 for step 1",
        ),
        ("scheduler", FORGETFUL_SCHEDULER, "resume exactly"),
        ("callback", SHRINKS.format(False, 1), "resume exactly"),
        ("callback", SHRINKS.format(True, 0), "its reads_only promises to change nothing"),
    ],
)
def test_check_plugin_finds(install, kind, build, fault):
    install("faulty", offering(kind, build))
    with pytest.raises(AssertionError, match=fault):
        check_plugin("faulty")
