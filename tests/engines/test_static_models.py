"""Which `forward`s the reader takes for the same at every step."""

import textwrap

import pytest
import torch

from gpurun.engines import Declined
from gpurun.engines.static_models import check_static
from support import built, experiment, run, toy, weights

MODEL = """
import random
import knobs
import torch
from torch import nn

class Shifty(nn.ModuleList):
    def __iter__(self):
        return iter(random.sample(list(super().__iter__()), len(self)))

WIDTH, EPOCH = 4, 0

def set_epoch(epoch):
    global EPOCH
    EPOCH = epoch

class Net(nn.Module):
    share = 0.0

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.norms = nn.ModuleList(nn.LayerNorm(4) for _ in range(3))
        self.head, self.extra, self.skips, self.calls = nn.Linear(4, 3), None, True, 0
        self.register_buffer("mean", torch.ones(4))
        {setup}

    @property
    def sometimes(self):
        return self.blocks[0] if random.random() < 0.5 else None

    def residual(self, block, x):
        return x + block(x)

    def halved(self, x):
        return x / 2

    def counted(self, x):
        self.calls += 1
        return x

    def forward(self, x):
{body}
        for norm, block in zip(self.norms, self.blocks):
            x = block(norm(x))
        return self.head(x)
"""


def net(folder, body, setup="pass"):
    text = MODEL.format(setup=setup, body=textwrap.indent(body, " " * 8))
    (folder / "net.py").write_text(text)
    (folder / "knobs.py").write_text(
        "SIZE = GAIN = 2\ndef turn():\n    global GAIN\n    GAIN += 1\n"
    )
    return "net.py:Net"


def assert_replays_as_eager(document):
    document = document | {"device": "recorder"}
    document["train"] |= {"precision": "fp64", "epochs": 3}
    graph, eager = run(document), run(document, **{"train.engine": "eager"})
    assert graph.engine == "graph", graph.record["notes"]
    torch.testing.assert_close(weights(graph.path), weights(eager.path), rtol=1e-8, atol=1e-10)


@pytest.mark.usefixtures("stand_in_backends")
@pytest.mark.parametrize(
    "body",
    [
        "for block in self.blocks:\n    x = x + block(x)",
        "for block in self.blocks[:-1]:\n    x = block(x).relu()",
        "for block in reversed(self.blocks):\n    x = block(x)",
        "for n in range(len(self.blocks)):\n    x = self.blocks[n](x)",
        "for n, block in enumerate(self.blocks):\n    if n % 2 == 0:\n        x = block(x)",
        "if self.extra is not None:\n    x = self.extra(x)",
        "if self.extra is None:\n    x = x - self.mean",
        "if self.head.bias is None:\n    x = x * random.random()",
        "out = self.blocks[0](x)\nif self.skips:\n    out += x\nx = out",
        "x = self.halved(x)",
        "x = x / knobs.SIZE",
        "if self.extra is None:\n    return self.head(x)\nfor f in self.extra:\n    x = f(x)",
        "if self.skips and self.extra is not None:\n    x = x * random.random()",
        "x = x / WIDTH if self.extra or self.skips else x * random.random()",
    ],
)
def test_loops_and_tests_of_the_layers_are_static(here, body):
    assert_replays_as_eager(experiment(model=net(here, body), optimizer={"name": "sgd", "lr": 0.1}))


@pytest.mark.parametrize(
    ("body", "setup"),
    [
        ("for block in self.blocks:\n    if random.random() < 0.5:\n        x = block(x)", "pass"),
        ("for block in self.blocks:\n    x = block(x)\n    if x.sum() > 0:\n        break", "pass"),
        ("for _ in range(random.randint(1, 3)):\n    x = x / 2", "pass"),
        ("for _ in range(len(x)):\n    x = x / 2", "pass"),
        ("for block in self.more:\n    x = block(x)", "self.more = Shifty([nn.Tanh(), nn.ELU()])"),
        ("for block in self.more:\n    x = block(x)", "self.more = [torch.tanh]"),
        ("if self.sometimes is not None:\n    x = x / 2", "pass"),
        ("if self.training:\n    x = x / 2", "pass"),
        ("if self.extra is None:\n    self.extra = x.detach().mean()", "pass"),
        ("if self.mean[0] > 0:\n    x = x / 2", "pass"),
        ("x = self.counted(x)", "pass"),
        ("if self.share > 0:\n    x = x * random.random()", "self.share = 0.1"),
        ("if WIDTH > 4:\n    x = x / 2", "pass"),
        ("x = x / (1 + EPOCH)", "pass"),
        ("x = x / knobs.GAIN", "pass"),
        ("if self.skips and random.random() < 0.5:\n    x = x / 2", "pass"),
        ("while x.abs().max() > 1:\n    x = x / 2", "pass"),
        ("x = x + self.words.weight.sum()", "self.words = nn.Embedding(3, 4, max_norm=1.0)"),
    ],
)
def test_what_may_change_between_steps_is_declined(here, body, setup):
    document = experiment(model=net(here, body, setup), train={"engine": "eager"})
    with built(document) as training, pytest.raises(Declined):
        check_static(training.learner.model)


def test_reading_a_model_leaves_its_buffers_alone(here):
    document = experiment(model=net(here, "mean = self.mean\nmean += 1\nx = x - mean"))
    auto, eager = run(document), run(document, **{"train.engine": "eager"})
    assert (auto.engine, auto.weights_sha256) == ("eager", eager.weights_sha256)


WORDS = """
import torch
from torch import nn

def rows():
    words = torch.randint(9, (50, 5), generator=torch.Generator().manual_seed(0))
    return words, words[:, 0] % 3

def net():
    return nn.Sequential(nn.Embedding(9, 4, padding_idx=0), nn.Flatten(), nn.Linear(20, 3))
"""


@pytest.mark.usefixtures("stand_in_backends")
def test_an_embedding_is_replayed(here):
    (here / "words.py").write_text(WORDS)
    optimizer = {"name": "sgd", "lr": 0.1}
    document = experiment(model="words.py:net", dataset="words.py:rows", optimizer=optimizer)
    assert_replays_as_eager(document)


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_torchvisions_resnets_are_static(name):
    from torchvision import models

    with torch.device("meta"):
        model = models.get_model(name)
    check_static(model)
    model.layer1[0].register_forward_hook(lambda *arguments: None)
    with pytest.raises(Declined, match="has a hook"):
        check_static(model)


RESNET = """
from torchvision.models.resnet import BasicBlock, ResNet

def net():
    return ResNet(BasicBlock, [1, 1, 1, 1], num_classes=3)
"""


def test_a_resnet_takes_channels_last_and_trains_as_eager_does(here):
    (here / "resnet.py").write_text(RESNET)
    train = {"precision": "fp64", "steps": 2, "batch_size": 8}
    optimizer = {"name": "sgd", "lr": 0.001}
    dataset = toy("pictures", rows=16, size=8)
    document = experiment(model="resnet.py:net", dataset=dataset, train=train, optimizer=optimizer)
    with built(document) as training:
        assert not training.learner.model.conv1.weight.is_contiguous()
    auto, eager = run(document), run(document, **{"train.engine": "eager"})
    torch.testing.assert_close(weights(auto.path), weights(eager.path), rtol=1e-7, atol=1e-9)
