"""Models, losses and data whose outputs can be misread, named as in toys.py."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

import gpurun

LETTERS = list("abcdefg")


def tokens(length=5, padded_rows=0):
    """The label is the next letter. The first `padded_rows` rows have no label that counts."""
    inputs = torch.randint(7, (60, length), generator=torch.Generator().manual_seed(0))
    labels = (inputs + 1) % 7
    labels[:padded_rows] = labels[40 : 40 + padded_rows] = -100
    return gpurun.Data(
        train=(inputs[:40], labels[:40]), test=(inputs[40:], labels[40:]), classes=LETTERS
    )


class Tagger(nn.Embedding):
    def __init__(self, classes_last=True):
        super().__init__(7, 7)
        self.classes_last = classes_last

    def forward(self, x):
        output = super().forward(x)
        return output if self.classes_last else output.transpose(1, 2)


class Head(nn.Linear):
    """`ending` is what follows the layer."""

    def __init__(self, outputs, ending="none", inputs=4):
        super().__init__(inputs, outputs)
        self.ending = ending

    def forward(self, x):
        output = super().forward(x)
        if self.ending == "clamped sigmoid":
            return output.sigmoid().clamp(1e-6, 1 - 1e-6)
        if self.ending in ("softmax", "log_softmax"):
            return getattr(output, self.ending)(1)
        if self.ending == "attribute":
            return SimpleNamespace(hidden=x, logits=output)
        return {"hidden": x, "logits": output} if self.ending == "dict" else output


def mse(output, target):
    return ((output - target) ** 2).mean()


def bce(output, target):
    return F.binary_cross_entropy(output, target)


def logistic(output, target):
    return F.softplus((1 - 2 * target) * output).mean()


def hinge(output, target):
    return (1 - (2 * target - 1) * output).relu().mean()


def ranking(output, target):
    """Only differences count, so no level of the output means yes."""
    return F.softplus(-(output - output.T) * (target - target.T)).mean()


def cross_entropy(output, target):
    return F.cross_entropy(output, target)


def of_logits(output, target):
    logits = output["logits"] if isinstance(output, dict) else output.logits
    return F.cross_entropy(logits, target)


def of_probabilities(output, target):
    return F.nll_loss(output.log(), target)


def flat_cross_entropy(output, target):
    return F.cross_entropy(output.flatten(0, 1), target.flatten())


def language_model(model, batch):
    output = model(batch[0])
    return {"loss": flat_cross_entropy(output, batch[1]), "output": output}


def loss_alone(model, batch):
    return flat_cross_entropy(model(batch[0]), batch[1])


def with_slope(model, batch):
    inputs = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
    return (slope - 1).square().mean()
