"""The bundled experiments reach their marks."""

import pytest

import real_data
from support import EXPERIMENTS, cli, cli_json, experiment, run


def test_threshold_gives_all_eight_rows():
    table = run(EXPERIMENTS / "threshold.toml").predictions
    ones = {"".join(map(str, row["input"])) for row in table if row["prediction"]}
    assert (len(table), ones) == (8, {"001", "011", "101"})
    assert all(row["prediction"] == row["target"] for row in table)
    assert "0 1 1    1         1" in cli("show", "last").stdout


def test_xor():
    result = run(EXPERIMENTS / "xor.toml")
    assert result.metrics["test_accuracy"] == 1
    assert result.metrics["test_loss"] < 1e-6


@pytest.mark.slow
@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "folder", "lowest", "highest"),
    [
        ("mnist", "MNIST", 0.975, 1),
        ("fashion-mnist", "FashionMNIST", 0.69, 0.74),
        ("fashion-mlp", "FashionMNIST", 0.885, 1),
    ],
)
def test_the_image_experiments(name, folder, lowest, highest):
    result = run(EXPERIMENTS / f"{name}.toml", **{"dataset.root": real_data.find(folder)})
    assert lowest <= result.metrics["test_accuracy"] <= highest
    assert result.record["data"]["rows"] == {"train": 60_000, "test": 10_000}


@pytest.mark.slow
@pytest.mark.real_data
def test_the_ablation_gives_its_table_in_two_commands():
    flags = [f"--set=dataset.root={real_data.find('MNIST')}", "--set=train.steps=60"]
    cli("sweep", EXPERIMENTS / "mnist-ablation.toml", *flags)
    rows = cli_json("table", "last")["rows"]
    assert [row["settings"]["variant"] for row in rows] == ["full", "no-dropout", "no-batch-norm"]
    scores = [row["metrics"]["test_accuracy"] for row in rows]
    assert all(score["n"] == 5 and score["mean"] > 0.8 for score in scores)
    assert len({score["mean"] for score in scores}) == 3


@pytest.mark.real_data
def test_penguins_need_only_a_path_and_a_target():
    dataset = {"name": "csv", "path": real_data.find("penguins.csv"), "target": "species"}
    result = run({"model": "mlp", "dataset": dataset, "train": {}})
    assert result.metrics["test_accuracy"] >= 0.95


@pytest.mark.parametrize("model", ["xor-net", "mnist-mlp", "fashion-dnn", "cnn"])
@pytest.mark.parametrize("loss", [None, "cross-entropy"])
def test_a_trainable_model_sizes_itself_to_other_data(model, loss):
    train = {"epochs": 30, "loss": loss}
    document = experiment(model=model, dataset="preferences", train=train, optimizer={"lr": 2e-3})
    assert run(document).metrics["test_accuracy"] > 5 / 8  # what always answering 0 gets
