import math
import shutil
from pathlib import Path

import pytest
import torch

import gpurun
from gpurun.components.registry import discover
from gpurun.contract import messages
from gpurun.inference.predict import predict
from gpurun.inference.trained import open_trained
from gpurun.process.context import RunContext
from gpurun.runner.launch import resume
from gpurun.store.catalog import find_run
from gpurun.usercode.importing import modules_restored

EXAMPLES = Path(__file__).parents[1] / "experiments/examples"


@pytest.fixture
def host(tmp_path):
    return RunContext(registry=discover(), runs_dir=tmp_path / "runs")


@pytest.fixture
def run(host):
    def run(name, overrides=None, folder=EXAMPLES):
        overrides = {"device.name": "cpu", "device.threads": 1, **(overrides or {})}
        return gpurun.run(folder / f"{name}.toml", overrides, runs_dir=host.runs_dir, quiet=True)

    return run


def test_cnn_learns(run):
    assert run("cnn").metrics["test_accuracy"] > 0.98


def test_vae_learns_and_logs_its_parts(run):
    metrics = run("vae").metrics
    # Ignoring the code costs 34.8 nats an image; 64 equally likely images cost at least 4.2.
    assert 4.1 < metrics["test_loss"] < 18
    parts = metrics["test_reconstruction"] + metrics["test_kl"]
    assert metrics["test_loss"] == pytest.approx(parts)


def test_pixels_learn_without_a_test_split(run):
    metrics = run("pixels").metrics
    # The best threshold on a single pixel is right 79% of the time.
    assert metrics["validation_accuracy"] > 0.93 and "test_loss" not in metrics
    assert run("pixels", {"train.validation": 0}).metrics["train_loss"] < 0.2


def test_tokens_learn_and_predict(run, host):
    result = run("tokens")
    assert result.metrics["test_accuracy"] > 0.98
    with modules_restored(), messages.sent_to(lambda message: pytest.fail(message.text)):
        trained = open_trained(find_run(host.runs_dir, result.id), host)
        rows = predict(trained, ["the plot was dull", "witty indeed"], keep=(), lists_classes=False)
    assert [row["prediction"] for row in rows] == ["negative", "positive"]


def test_class_weights_find_the_rare_class(run):
    weighted = run("imbalanced").metrics
    plain = run("imbalanced", {"train.loss": "cross-entropy"}).metrics
    assert weighted["test_recall"] > 0.7 > 0.4 > plain["test_recall"]
    assert weighted["test_balanced_accuracy"] > 0.78 and weighted["test_macro_f1"] > 0.55


def test_the_graph_net_learns_from_the_edges(run):
    # Both classes have two marked nodes, so a net that ignores the edges is right half the time.
    assert run("graphs").metrics["test_accuracy"] > 0.95


@pytest.mark.slow
def test_the_detector_finds_its_squares(run):
    assert run("detector").metrics["test_ap"] > 0.9


def test_lora_turns_the_count_round_and_leaves_the_rest_alone(run):
    result = run("lora")
    untrained = run("lora", {"train.epochs": 0})
    assert result.metrics["test_accuracy"] > 0.98 and untrained.metrics["test_accuracy"] < 0.1
    before, after = (gpurun.load(each).state_dict() for each in (untrained, result))
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed == {name for name in before if name.endswith((".a.weight", ".b.weight"))}


def test_the_net_without_data_finds_the_sine(run):
    result = run("pinn", {"train.steps": 300})
    t = torch.linspace(0, math.pi, 100)[:, None]
    error = (gpurun.load(result)(t) - t.sin()).abs().max().item()
    assert error == pytest.approx(result.metrics["error"], abs=1e-6) and error < 0.01


@pytest.mark.parametrize(
    "name",
    [
        *("cnn", "graphs", "imbalanced", "lora", "pixels", "tokens", "vae"),
        pytest.param("detector", marks=pytest.mark.slow),
    ],
)
def test_resuming_from_the_copied_code_equals_one_run(name, run, host, tmp_path):
    folder = shutil.copytree(EXAMPLES, tmp_path / "mine")
    first = run(name, {"train.epochs": 1}, folder)
    shutil.rmtree(folder)
    resumed = resume(find_run(host.runs_dir, first.id), {"train.epochs": 2}, host)
    straight = run(name, {"train.epochs": 2})
    assert first.weights_sha256 != resumed.weights_sha256 == straight.weights_sha256
    assert resumed.metrics == straight.metrics
