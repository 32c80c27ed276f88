import itertools

import pytest
import torch
from torch import nn

import gpurun


def kinds(model):
    return " ".join(type(layer).__name__ for layer in model)


@pytest.mark.parametrize(
    ("name", "shape", "options", "widths"),
    [
        ("xor-net", (2,), {}, [2, 1024, 1024, 1024, 1024, 1]),
        ("xor-net", (2,), {"hidden": 8, "layers": 2}, [2, 8, 8, 1]),
        ("mnist-mlp", (1, 28, 28), {}, [784, 500, 10]),
        ("fashion-dnn", (1, 28, 28), {}, [784, 512, 512, 10]),
        ("mlp", (5,), {"widths": [4, 3]}, [5, 4, 3, 2]),
        ("mlp", (5,), {"widths": []}, [5, 2]),
    ],
)
def test_mlp_widths(build, name, shape, options, widths):
    model = build(name, shape, widths[-1], **options)
    assert kinds(model) == "Flatten " + "Linear ReLU " * (len(widths) - 2) + "Linear"
    sizes = [(layer.in_features, layer.out_features) for layer in model[1::2]]
    assert sizes == list(itertools.pairwise(widths))


def test_mlp_options(build):
    model = build("mlp", (5,), widths=[4], activation="gelu", dropout=0.3, batch_norm=True)
    assert kinds(model) == "Flatten Linear BatchNorm1d GELU Dropout Linear" and model[4].p == 0.3


def test_cnn_layers(build):
    model = build("cnn", (1, 28, 28))
    weights = [tuple(m.weight.shape) for m in model if isinstance(m, nn.Conv2d | nn.Linear)]
    assert weights == [(32, 1, 3, 3), (64, 32, 3, 3), (128, 64 * 7 * 7), (10, 128)]
    assert kinds(build("cnn", (1, 8, 8), channels=[4], batch_norm=True, dropout=0.5)) == (
        "Conv2d MaxPool2d BatchNorm2d ReLU Flatten Dropout Linear ReLU Dropout Linear"
    )


@pytest.mark.parametrize("name", ["mlp", "xor-net", "mnist-mlp", "fashion-dnn", "cnn"])
@pytest.mark.parametrize("shape", [(), (1,), (7,), (5, 9), (3, 1, 1), (3, 11, 6)])
def test_any_rows_fit(build, name, shape):
    assert build(name, shape, 3)(torch.rand(2, *shape)).shape == (2, 3)


@pytest.mark.parametrize("name", ["mlp", "xor-net", "mnist-mlp", "fashion-dnn", "cnn"])
def test_each_learns_a_table(name, tmp_path):
    experiment = {
        "model": {"name": name} | ({"hidden": 64} if "-" in name else {}),
        "dataset": {"name": "preferences"},
        "device": {"name": "cpu", "threads": 1},
        "train": {"epochs": 100, "evaluate_every_epochs": 100},
        "optimizer": {"lr": 0.01},
    }
    assert gpurun.run(experiment, runs_dir=tmp_path, quiet=True).metrics["test_accuracy"] == 1
