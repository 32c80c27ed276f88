"""Models, losses and data whose outputs can be misread, named as in toys.py."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

import gpurun
import toys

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
        if self.ending == "second":
            return x, output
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


def padded_tokens(padding):
    """The last two places of each row are padding, whose label a model cannot learn."""
    data = tokens()
    for _, labels in (data.train, data.test):
        labels[:, 3:] = padding
    return data


def skipping(output, target, label):
    return F.cross_entropy(output.transpose(1, 2), target, ignore_index=label)


def masking(model, batch, label):
    output, real = model(batch[0]), batch[1] != label
    return {"loss": F.cross_entropy(output[real], batch[1][real]), "output": output}


def by_length(model, batch):
    output = model(batch[0])
    return {"loss": flat_cross_entropy(output[:, :3], batch[1][:, :3]), "output": output}


def runs_of_letters(length=5):
    """Labels equal to the inputs, for a loss that shifts them."""
    inputs = (torch.arange(60)[:, None] + torch.arange(length)) % 7
    return gpurun.Data(
        train=(inputs[:40], inputs[:40]), test=(inputs[40:], inputs[40:]), classes=LETTERS
    )


def shifting(output, target):
    return flat_cross_entropy(output[:, :-1], target[:, 1:])


def shifted_pairs(model, batch):
    output = model(batch[0])
    pairs = {"output": output[:, :-1], "target": batch[1][:, 1:]}
    return {"loss": shifting(output, batch[1]), **pairs}


def of_distances(output, target):
    return F.cross_entropy(-output, target)


def of_second(output, target):
    return F.cross_entropy(output[1], target)


def relabelled(kind):
    def rows(inputs, labels):
        shares = F.one_hot(labels).float()
        forms = {"one-hot": shares, "soft": 0.1 + 0.7 * shares, "signs": 2 * shares[:, :1] - 1}
        return inputs, forms.get(kind, 4.0 * labels[:, None] + 3)

    data = toys.blobs()
    return rows(*data.train), rows(*data.test)


def signed_hinge(output, target):
    return (1 - target * output).relu().mean()


def pinball(output, target):
    return torch.maximum(0.9 * (target - output), 0.1 * (output - target)).mean()


def hardest(output, target):
    losses = F.cross_entropy(output.transpose(1, 2), target, reduction="none").flatten()
    return losses.topk(len(losses) // 4).values.mean()


def last_token(model, batch):
    output, target = model(batch[0])[:, -1], batch[1][:, -1]
    return {"loss": F.cross_entropy(output, target), "output": output, "target": target}


def proportions(model, batch):
    output = model(batch[0]).softmax(1)
    return {"loss": mse(output, batch[1]), "output": output}
