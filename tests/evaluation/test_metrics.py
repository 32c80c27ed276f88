import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import gpurun
import toys
from real_data import skip_or_fail
from support import experiment, history, run, stepping, toy


@pytest.fixture
def reference():
    try:
        from sklearn import metrics
    except ImportError:
        skip_or_fail("scikit-learn is not installed")
    return metrics


@pytest.mark.parametrize("batch_size", [1, 7, 100])
def test_label_metrics_cover_the_whole_test_split(reference, batch_size, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def top(outputs, targets, k):\n    return outputs.flatten().topk(k).values[-1]"
    )
    own = {"name": f"{tmp_path / 'mine.py'}:top", "k": 9, "direction": "max"}
    loss = {"name": "cross-entropy", "class_weights": [1, 5, 2]}
    train = {"batch_size": batch_size, "engine": "eager", "loss": loss}
    result = run(experiment(train=train | {"metrics": ["balanced-accuracy", "macro-f1", own]}))
    inputs, labels = toys.blobs().test
    outputs = gpurun.load(result)(inputs).detach()
    predicted = outputs.argmax(1)
    assert result.metrics == pytest.approx(
        {
            "train_loss": result.metrics["train_loss"],
            "test_loss": F.cross_entropy(outputs, labels, torch.tensor([1.0, 5, 2])).item(),
            "test_accuracy": reference.accuracy_score(labels, predicted),
            "test_balanced_accuracy": reference.balanced_accuracy_score(labels, predicted),
            "test_macro_f1": reference.f1_score(labels, predicted, average="macro"),
            "test_top": outputs.flatten().topk(9).values[-1].item(),
        },
        rel=1e-5,
    )


def test_a_tables_regression_is_scaled_on_training_rows_and_scored_in_its_units(reference, here):
    generator = np.random.default_rng(0)
    size = generator.uniform(30, 200, 260)
    rows = np.stack([size, 1e6 + 3000 * size + generator.normal(0, 5000, 260)], axis=1)
    rows[200:, 0] += 20
    for name, part in (("train.csv", rows[:200]), ("test.csv", rows[200:])):
        np.savetxt(name, part, "%.4f", ",", header="size,price", comments="")
    dataset = {"name": "csv", "path": "train.csv", "test_path": "test.csv", "target": "price"}
    result = run(experiment(dataset=dataset, train={"epochs": 30, "validation": 0.2}))
    predicted = gpurun.load(result)(torch.tensor(rows[200:, :1])).detach().numpy()
    prices = rows[200:, 1]
    assert result.metrics["validation_r2"] > 0.99
    assert [result.metrics[f"test_{name}"] for name in ("mae", "rmse", "r2")] == pytest.approx(
        [
            reference.mean_absolute_error(prices, predicted),
            reference.root_mean_squared_error(prices, predicted),
            reference.r2_score(prices, predicted),
        ],
        rel=1e-4,
    )


def test_the_test_split_is_scored_and_not_the_training_split(here):
    (here / "data.py").write_text(
        "import torch\n"
        "def flipped():\n"
        "    x, y = torch.eye(2).repeat(20, 1), torch.arange(40) % 2\n"
        "    return (x, y), (x, 1 - y)\n"
    )
    metrics = run(experiment(dataset="data.py:flipped", train={"epochs": 40})).metrics
    assert metrics["train_loss"] < 0.1
    assert metrics["test_accuracy"] == 0


def test_early_stopping_keeps_the_best_validation_weights():
    train = {"epochs": 200, "validation": 0.3, "early_stop": {"patience": 4}}
    document = experiment(train=train, optimizer={"name": "adam", "lr": 0.1})
    result = run(document)
    losses = [line["metrics"]["validation_loss"] for line in history(result.path)]
    best = losses.index(min(losses)) + 1
    assert (result.record["best_epoch"], result.epochs) == (best, best + 4)
    assert result.metrics["validation_loss"] == min(losses)
    del document["train"]["early_stop"]
    assert run(document, **{"train.epochs": best}).weights_sha256 == result.weights_sha256


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"train": {"validation": 0.2, "early_stop": {"metric": "test_loss"}}}, "spoil the test"),
        ({"scheduler": {"name": "plateau", "metric": "test_accuracy"}}, "spoil the test"),
        ({"train": {"early_stop": {}}}, "needs validation rows"),
    ],
)
def test_nothing_selects_on_the_test_rows(changes, expected):
    with pytest.raises(gpurun.InputError, match=expected):
        run(experiment(**changes))


def test_how_often_a_run_is_evaluated_or_saved_changes_nothing():
    document = experiment(dataset=toy("Noisy"), train={"epochs": 3, "validation": 0.2})
    other = {"train.evaluate_every_epochs": 9, "train.checkpoint_every_seconds": 0}
    assert run(document).weights_sha256 == run(document, **other).weights_sha256


def test_perplexity_and_top_5_come_from_the_outputs_whatever_the_loss(reference):
    loss = {"name": "cross-entropy", "label_smoothing": 0.3, "ignore_index": 0}
    train = {"metrics": ["perplexity", "top-5-accuracy"], "loss": loss, "batch_size": 7}
    result = run(experiment(dataset=toy("blobs", classes=9), train=train))
    inputs, labels = toys.blobs(classes=9).test
    outputs, labels = gpurun.load(result)(inputs).detach()[labels > 0], labels[labels > 0]
    top = reference.top_k_accuracy_score(labels, outputs, k=5, labels=range(9))
    assert 0 < top < 1 and result.metrics["test_top_5_accuracy"] == pytest.approx(top)
    wanted = torch.nn.functional.cross_entropy(outputs, labels).exp().item()
    assert result.metrics["test_perplexity"] == pytest.approx(wanted)


def test_under_an_objective_with_no_output_the_perplexity_is_of_its_loss():
    result = run(experiment(train={"metrics": ["perplexity"], "objective": stepping("only_loss")}))
    assert result.metrics["test_perplexity"] == pytest.approx(math.exp(result.metrics["test_loss"]))
    assert any("e to your loss" in note for note in result.record["notes"])
    with pytest.raises(gpurun.InputError, match="does not suit a regression"):
        run(experiment(dataset=toy("numbers"), train={"metrics": ["perplexity"]}))


@pytest.mark.parametrize(("classes", "loss"), [(2, None), (2, "bce-with-logits"), (4, None)])
def test_auc_is_scikit_learns(here, reference, classes, loss):
    random = np.random.default_rng(0)
    # Few different rows, so that many scores tie.
    x, y = random.integers(0, 3, (200, 2)).astype("float32"), random.integers(0, classes, 200)
    np.savez(here / "rows.npz", x_train=x[:100], y_train=y[:100], x_test=x[100:], y_test=y[100:])
    train = {"metrics": ["auc"], "batch_size": 100, **({"loss": loss} if loss else {})}
    result = run(experiment(dataset={"name": "npz", "path": "rows.npz"}, train=train))
    output = gpurun.load(result)(torch.from_numpy(x[100:])).detach().double()
    scores = output[:, 0] if loss else output.softmax(1)[:, 1 if classes == 2 else slice(None)]
    expected = reference.roc_auc_score(y[100:], scores.numpy(), multi_class="ovr")
    assert result.metrics["test_auc"] == pytest.approx(expected)
