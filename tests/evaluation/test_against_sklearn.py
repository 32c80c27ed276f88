"""Each task's metrics equal scikit-learn's, on seeded random outputs and at any batch size."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gpurun
from real_data import skip_or_fail
from support import assert_resumes_exactly, history, run

BY_CLASS = ["balanced-accuracy", "macro-f1", "auc"]
SEEDS = range(12)


@pytest.fixture
def reference():
    try:
        from sklearn import metrics
    except ImportError:
        skip_or_fail("scikit-learn is not installed")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield metrics


def scored(seed, outputs, targets, metrics=(), trained=None, **data):
    """The test metrics and the notes of a model whose outputs are its inputs."""
    test = torch.tensor(outputs, dtype=torch.float32), torch.tensor(targets)
    train = (
        test if trained is None else (test[0][:1].repeat(len(trained), 1), torch.tensor(trained))
    )
    settings = {"epochs": 0, "batch_size": [1, 7, 32, "all"][seed % 4], "metrics": list(metrics)}
    dataset = gpurun.Data(train=train, test=test, **data)
    result = run({"model": nn.Identity(), "dataset": dataset, "train": settings})
    found = {name.removeprefix("test_"): value for name, value in result.metrics.items()}
    del found["loss"]
    return found, " ".join(result.record["notes"])


def softmax(logits):
    return torch.tensor(logits).softmax(-1).numpy()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("form", ["numbers", "one-hot", "one-hot integers"])
def test_classes(reference, seed, form):
    draw = np.random.default_rng(seed)
    labels = draw.permutation(np.r_[np.arange(7), draw.integers(7, size=50)])
    logits = draw.normal(size=(57, 7)).astype("f").astype("d") + np.eye(7)[labels]
    targets = {"numbers": labels, "one-hot": np.eye(7)[labels]}
    targets = targets.get(form, np.eye(7, dtype=int)[labels])
    found, _ = scored(seed, logits, targets, [*BY_CLASS, "top-5-accuracy", "perplexity"])
    said = logits.argmax(1)
    assert found == pytest.approx(
        {
            "accuracy": reference.accuracy_score(labels, said),
            "balanced_accuracy": reference.balanced_accuracy_score(labels, said),
            "macro_f1": reference.f1_score(labels, said, average="macro"),
            "auc": reference.roc_auc_score(labels, softmax(logits), multi_class="ovr"),
            "top_5_accuracy": reference.top_k_accuracy_score(labels, logits, k=5),
            "perplexity": np.exp(reference.log_loss(labels, softmax(logits))),
        },
        rel=1e-5,
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_an_absent_class(reference, seed):
    """One with a single training row is left out, and any other makes the means null."""
    draw = np.random.default_rng(seed)
    labels = draw.integers(3, size=40)
    logits = draw.normal(size=(40, 4))
    said = logits.argmax(1)
    found, _ = scored(seed, logits, labels, BY_CLASS[:2], trained=[0, 0, 1, 1, 2, 2, 3])
    assert found == pytest.approx(
        {
            "accuracy": reference.accuracy_score(labels, said),
            "balanced_accuracy": reference.balanced_accuracy_score(labels, said),
            "macro_f1": reference.f1_score(labels, said, average="macro"),
        }
    )
    found, notes = scored(seed, logits, labels, BY_CLASS, [0, 1, 2, 3] * 2, classes=list("abcd"))
    assert list(found.values()) == [reference.accuracy_score(labels, said), None, None, None]
    assert "test_macro_f1, test_auc, since no row has the class 'd'" in notes


@pytest.mark.parametrize("seed", SEEDS)
def test_yes_or_no(reference, seed):
    draw = np.random.default_rng(seed)
    labels = np.r_[0, 1, draw.integers(2, size=40)]
    logits = (draw.normal(size=42) + labels).round(1) - 0.55
    found, _ = scored(seed, logits[:, None], labels[:, None] * 1.0, BY_CLASS)
    assert found == pytest.approx(
        {
            "accuracy": reference.accuracy_score(labels, logits > 0),
            "balanced_accuracy": reference.balanced_accuracy_score(labels, logits > 0),
            "macro_f1": reference.f1_score(labels, logits > 0, average="macro"),
            "auc": reference.roc_auc_score(labels, logits.astype("f")),
        }
    )
    found, notes = scored(seed, -np.ones((9, 1)), np.zeros((9, 1)), BY_CLASS)
    assert list(found.values()) == [1, None, None, None] and "the same class" in notes


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [float, int, bool])
def test_several_labels(reference, seed, kind):
    draw = np.random.default_rng(seed)
    labels = np.r_[np.eye(4), np.eye(4), draw.random((50, 4)) < [0.5, 0.3, 0.1, 0.05]].astype(int)
    logits = draw.normal(size=labels.shape) + 2 * labels - 1.5
    said = (logits > 0).astype(int)
    found, _ = scored(seed, logits, labels.astype(kind), BY_CLASS)
    recalls = [
        reference.balanced_accuracy_score(*each) for each in zip(labels.T, said.T, strict=True)
    ]
    assert found == pytest.approx(
        {
            "accuracy": reference.accuracy_score(labels, said),
            "balanced_accuracy": np.mean(recalls),
            "macro_f1": reference.f1_score(labels, said, average="macro"),
            "auc": reference.roc_auc_score(labels, logits),
        }
    )
    lacking = (labels * [1, 1, 1, 0]).astype(kind)
    found, notes = scored(seed, logits, lacking, trained=labels.astype(kind))
    assert found["macro_f1"] is None and "no row has the label 3" in notes


@pytest.mark.parametrize("seed", SEEDS)
def test_amounts(reference, seed):
    draw = np.random.default_rng(seed)
    targets = (draw.normal(size=(45, 3)) * [1, 10, 100] + 50)[:, : 1 + seed % 3].astype("f")
    outputs = (targets * draw.normal(1, 0.2, targets.shape)).astype("f")
    found, _ = scored(seed, outputs, targets)
    assert found == pytest.approx(
        {
            "mae": reference.mean_absolute_error(targets, outputs),
            "rmse": reference.root_mean_squared_error(targets, outputs),
            "r2": reference.r2_score(targets, outputs),
        },
        rel=1e-4,
    )
    found, notes = scored(seed, outputs, targets * 0 + 3)
    assert found["r2"] is None and "a target does not vary" in notes


@pytest.mark.parametrize("loss", ["mse", "bce-with-logits", "torch.nn:CrossEntropyLoss"])
def test_one_hot_rows_are_classes_under_any_loss(loss):
    torch.manual_seed(0)
    x = torch.randn(60, 5)
    labels = torch.randint(10, (60,))
    y = F.one_hot(labels, 10).float()
    result = run(
        {"model": "mlp", "dataset": ((x[:40], y[:40]), (x[40:], y[40:])), "train": {"loss": loss}}
    )
    assert (
        result.predict(x[40:]).prediction.eq(labels[40:].numpy()).mean()
        == result.metrics["test_accuracy"]
    )


def test_one_hot_rows_of_a_dataset_resume_exactly(here):
    (here / "d.py").write_text(
        "import torch\n"
        "def rows():\n"
        "    y = torch.eye(3)[torch.arange(30) % 3]\n"
        "    return torch.utils.data.StackDataset(y + torch.randn(30, 3), y)\n"
    )
    train = {"epochs": 2, "batch_size": 8, "validation": 0.2}
    result = assert_resumes_exactly({"model": "mlp", "dataset": "d.py:rows", "train": train}, [2])
    assert result.record["experiment"]["train"]["loss"]["name"] == "cross-entropy"


def test_rows_of_two_classes_stay_a_sequence_for_a_model_that_scores_each_place():
    tokens = torch.randint(2, (40, 6), generator=torch.Generator().manual_seed(0))
    job = {"model": nn.Embedding(2, 2), "dataset": (tokens, tokens), "optimizer": {"lr": 0.5}}
    metrics = run(job | {"train": {"validation": 0.25}}).metrics
    assert metrics["validation_accuracy"] == 1 and "validation_macro_f1" not in metrics


@pytest.mark.parametrize("model", ["mlp", "table-net"])
def test_a_list_of_a_tables_columns_is_multi_label(reference, model, here):
    x = np.random.default_rng(0).normal(size=(400, 2))
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "red": x[:, 0] > 0, "big": x[:, 1] > 1}) * 1
    frame[300:].to_csv("test.csv", index=False)
    dataset = {"name": "table", "frame": frame[:300], "target": ["red", "big"]}
    dataset["test_path"] = "test.csv"
    result = run({"model": model, "dataset": dataset, "train": {"steps": 120}})
    answers = gpurun.predict(result, "test.csv", probabilities=True)
    said = answers[["probability_red", "probability_big"]] > 0.5
    true = frame[300:][["red", "big"]]
    f1 = reference.f1_score(true, said, average="macro")
    assert result.metrics["test_macro_f1"] == pytest.approx(f1) and f1 > 0.7
    assert result.record["baseline"]["test_macro_f1"] < 0.4


@pytest.mark.parametrize(
    "steering",
    [
        {"train.early_stop": {"metric": "auc", "patience": 1}},
        {"scheduler": {"name": "plateau", "metric": "auc", "patience_epochs": 0}},
    ],
)
def test_nothing_steers_or_ranks_by_a_null(steering):
    x = torch.randn(40, 2)
    y = torch.arange(40) % 2
    data = gpurun.Data(train=(x, y), validation=(x[:9] + 1, y[:9] * 0))
    job = {"model": "mlp", "dataset": data, "train": {"epochs": 4, "metrics": ["auc"]}}
    result = run(job, **steering)
    assert result.epochs == 4 and "best_epoch" not in result.record
    assert {line["metrics"].get("lr", 0.001) for line in history(result.path)} == {0.001}
    if "scheduler" in steering:
        study = gpurun.sweep(job, {"sweep.metric": "auc"}, quiet=True)
        assert study.record["best"] is None and "is null" in study.record["verdict"]
