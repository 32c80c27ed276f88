"""A notebook's model that a run keeps whole: torch's layers, and a class that names `device`."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import gpurun
from support import cli_json, experiment, run, weights

IMAGES = torch.randn(24, 2, 6, 6, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(24) % 3


def convolutions():
    stem = nn.Conv2d(2, 4, 3, padding=1, bias=False, padding_mode="reflect")
    body = nn.Sequential(nn.BatchNorm2d(4, momentum=0.3), nn.LeakyReLU(0.2), nn.MaxPool2d(2))
    return nn.Sequential(stem, body, nn.Flatten(), nn.Dropout(0.1), nn.Linear(36, 3))


def named():
    frozen = nn.Linear(72, 8).requires_grad_(False)
    layers = {
        "flat": nn.Flatten(),
        "body": frozen,
        "norm": nn.LayerNorm(8),
        "head": nn.Linear(8, 3),
    }
    return nn.Sequential(OrderedDict(layers))


def lazy():
    return nn.Sequential(nn.LazyConv2d(4, 3), nn.GELU("tanh"), nn.Flatten(), nn.LazyLinear(3))


@pytest.mark.parametrize("make", [convolutions, named, lazy])
def test_a_sequential_loads_and_resumes_by_its_id_alone(make):
    torch.manual_seed(0)
    whole = run(experiment(model=make(), dataset=(IMAGES, LABELS), train={"epochs": 3}))
    torch.manual_seed(0)
    result = run(experiment(model=(net := make()), dataset=(IMAGES, LABELS)))
    torch.testing.assert_close(gpurun.load(result.id)(IMAGES), net.eval()(IMAGES))
    longer = gpurun.resume(result.id, {"train.epochs": 3}, dataset=(IMAGES, LABELS), quiet=True)
    assert longer.weights_sha256 == whole.weights_sha256


def tied():
    layer = nn.Linear(3, 3)
    return nn.Sequential(nn.Linear(4, 3), layer, nn.Tanh(), layer)


def hooked():
    net = nn.Sequential(nn.Linear(4, 3))
    net[0].register_forward_hook(lambda layer, inputs, output: 2 * output)
    return net


def half_frozen():
    net = nn.Sequential(nn.Linear(4, 3))
    net[0].bias.requires_grad_(False)
    return net


@pytest.mark.parametrize("make", [tied, hooked, half_frozen])
def test_layers_that_an_expression_would_not_give_again_must_be_passed(make):
    result = run(experiment(model=make()))
    assert result.experiment["model"]["name"] == "<live>:Sequential"


@pytest.mark.parametrize("device", ["torch.device('cpu')", "'cpu'"])
def test_a_global_device_stands_for_the_one_that_the_model_is_on(cell, device):
    notebook = cell(
        f"import torch\ndevice = {device}\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self):\n        super().__init__(4, 3)\n"
        "    def forward(self, x):\n        return super().forward(x.to(device)).tanh()\n"
    )
    result = run(experiment(model=notebook.Net))
    assert "cpu" not in (result.path / "live/definitions.py").read_text()
    cell("device = 'cuda:9'\ndel Net")
    saved = weights(result.path)
    wanted = (saved["weight"].sum(1) + saved["bias"]).tanh()
    torch.testing.assert_close(gpurun.load(result.id)(torch.ones(4)), wanted)
    assert cli_json("predict", result.id, "--values", "1,1,1,1")
