"""Batches that are objects, jobs without data, and scores of the user's own."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import gpurun


def part(name, **options):
    return {"name": f"{__file__}:{name}", **options}


def points(count=48, seed=0):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, 0] + x[:, 1] > 0).long()


def three_splits():
    return gpurun.Data(train=points(), validation=points(24, 1), test=points(24, 2))


def stacked(rows):
    return [torch.stack(column) for column in zip(*rows, strict=True)]


class Moving:
    """Moves in place, and keeps its tensors a level down, as torch_geometric's Batch does."""

    def __init__(self, rows):
        self.store = dict(zip("xy", stacked(rows), strict=True))
        self.was_moved = False

    x = property(lambda self: self.store["x"])
    y = property(lambda self: self.store["y"])

    def to(self, device):
        self.store = {name: value.to(device) for name, value in self.store.items()}
        self.was_moved = True
        return self


@dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    y: torch.Tensor
    name: str = "rows"


def frozen(rows):
    return Frozen(*stacked(rows))


def masked(rows):
    batch = Moving(rows)
    batch.train_mask = batch.y == 0
    return batch


def objects(collate="Moving", shift=0.0):
    def loader(x, y):
        rows = list(zip(x + shift, y, strict=True))
        return DataLoader(rows, batch_size=16, collate_fn=globals()[collate])

    return loader(*points()), loader(*points(24, 2))


class OfObjects(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, batch):
        assert getattr(batch, "was_moved", True) or self.weight.device == torch.device("cpu")
        return super().forward(batch.x)


def object_loss(model, batch):
    output = model(batch)
    return {"loss": F.cross_entropy(output, batch.y), "output": output}


def dicts(extra="name", keys=("id", "index")):
    def rows(x, y):
        other = {"name": "a row", "mask": torch.ones(4)}[extra]
        return [
            dict.fromkeys(keys, number) | {"pixels": row, extra: other, "label": label}
            for number, (row, label) in enumerate(zip(x, y, strict=True))
        ]

    return rows(*points()), rows(*points(24, 2))


def divided(splits):
    train, test = globals()[splits]()
    return gpurun.Data(train=train, test=test, divisor=4)


def pairs():
    return points(), points(24, 2)


class Indexed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(48, 2)

    def forward(self, pixels, index):
        return self.table(index)


def line():
    return nn.Linear(1, 1)


def drawn(model, batch):
    assert batch is None
    x = torch.randn(8, 1, device=model.weight.device, dtype=model.weight.dtype)
    return {"loss": F.mse_loss(model(x), 3 * x), "slope": model.weight.sum()}


def on_a_grid(model, batch):
    x = torch.linspace(-1, 1, 8, device=model.weight.device, dtype=model.weight.dtype)[:, None]
    return F.mse_loss(model(x), 3 * x)


def bandit(model, batch, update, state):
    """A policy gradient, with a running baseline. The second arm pays."""
    choice = torch.distributions.Bernoulli(logits=model.bias.expand(16))
    rewards = choice.sample()
    baseline = state.get("baseline", 0.0)
    update(-(choice.log_prob(rewards) * (rewards - baseline)).mean())
    state["baseline"] = 0.9 * baseline + 0.1 * rewards.mean()
    return {"reward": rewards.mean()}


def plain_step(model, batch, update):
    update(F.cross_entropy(model(batch[0]), batch[1]))


def peaked(model):
    """A score that is best partway through the training."""
    return -(sum(weight.square().sum() for weight in model.parameters()) - 6).abs()


def with_peak(model, batch):
    return {"loss": F.cross_entropy(model(batch[0]), batch[1]), "peak": peaked(model)}


def step_with_peak(model, batch, update):
    plain_step(model, batch, update)
    return {"peak": peaked(model)}


class Peak(gpurun.Callback):
    reads_only = True

    def on_evaluation(self, run):
        run.log(peak=peaked(run.model))


class ScoredPeak(gpurun.Callback):
    reads_only = True

    def on_scored(self, run):
        run.log(peak=peaked(run.model))


def hits(run, split):
    return sum((run.model(x).argmax(1) == y).sum() for x, y in run.batches(split))


class Hits(gpurun.Callback):
    reads_only = True

    def __init__(self, split="validation", at_the_end="final_hits"):
        self.split = split
        self.at_the_end = at_the_end

    def on_evaluation(self, run):
        run.log(hits=hits(run, self.split))

    def on_finish(self, run):
        run.log(**{self.at_the_end: hits(run, "test")})


class Hoarder(gpurun.Callback):
    reads_only = True

    def on_start(self, run):
        self.batches = list(run.batches("test"))

    def on_evaluation(self, run):
        run.log(hits=sum((run.model(x).argmax(1) == y).sum() for x, y in self.batches))


def listed(model, batch):
    output = model(batch[0])
    return {"loss": F.cross_entropy(output, batch[1]), "output": [{"of": row} for row in output]}


def share_right(outputs, targets):
    return (torch.stack([row["of"] for row in outputs]).argmax(1) == targets).double().mean()


def masks(classes=2):
    def split(seed):
        generator = torch.Generator().manual_seed(seed)
        x = torch.randn(10, classes, 5, 6, generator=generator)
        y = (x + torch.randn(x.shape, generator=generator)).argmax(1)
        return x, y

    return split(0), split(1)


def per_pixel(data):
    classes = data.input_shape[0]
    return nn.Conv2d(classes, classes if data.task == "classification" else 1, 1)
