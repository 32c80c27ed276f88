"""Step functions, and the models that they train."""

import torch
from torch import nn
from torch.nn import functional as F

CALLS = []


class TwoParts(nn.Module):
    def __init__(self, frozen=False, tied=False):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
        self.neck, self.head = nn.Linear(4, 4), nn.Linear(4, 3)
        self.body.requires_grad_(not frozen)
        if tied:
            self.neck.weight = self.body[0].weight

    def forward(self, x):
        return self.head(self.neck(self.body(x)))


def usual(model, batch, update):
    CALLS.append(update.step)
    loss = F.cross_entropy(model(batch[0]), batch[1])
    update(loss)
    return {"loss": loss, "calls": len(CALLS)}


def in_turns(model, batch, update, every=2):
    """Logs `body` only in the steps that train it."""
    loss = F.cross_entropy(model(batch[0]), batch[1])
    update(loss, "head")
    if update.step % every:
        return loss
    other = model(batch[0]).square().mean()
    update(other, "default")
    return {"loss": loss, "body": other}


def typed(model, batch, update):
    output = model(batch[0])
    update(F.cross_entropy(output, batch[1]))
    return {"loss": 1, "bits": torch.finfo(output.dtype).bits}


def faulty(model, batch, update, fault):
    loss = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
    if fault == "backward":
        loss.mean().backward(retain_graph=True)
    if fault == "detached":
        loss = model.head(batch[0])
    if fault in ("stale", "later backward"):
        update(loss.mean(), "head", retain_graph=True)
    if fault == "later backward":
        (loss := model(batch[0]).square()).mean().backward(retain_graph=True)
    name = {"stale": "default", "name": "haed", "idle": "head", "detached": "default"}.get(fault)
    update(loss if fault == "vector" else loss.mean(), name)
    return "done" if fault == "text" else None


def remembers(model, batch, state, odd=False):
    output = model(batch[0]) + 0.5 * state.get("last", 0)
    state["last"], state["count"] = output.mean(0), state.get("count", 0) + 1
    if odd:
        state["odd"] = object()
    return {"loss": F.cross_entropy(output, batch[1]), "count": state["count"]}


def remembering_step(model, batch, update, state):
    update((returned := remembers(model, batch, state))["loss"])
    return returned


def only_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(4, 2), nn.Linear(2, 4)

    def forward(self, x):
        return self.decoder(code := self.encoder(x)), code


def summed(model, batch):
    return F.mse_loss(model(batch[0])[0], batch[0], reduction="sum")


def halving(optimizer, plan):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.5 ** (n / plan.total_steps))


def contrastive(model, batch):
    one, other = F.normalize(model(batch[0])), F.normalize(model(batch[0] + 0.01))
    return F.cross_entropy(one @ other.T * 0.5, torch.arange(len(one)))


def silent(model, batch, update):
    update(F.cross_entropy(model(batch[0]), batch[1]))
    return {"size": len(batch[0])}


class Taught(nn.Module):
    def __init__(self, holds=False):
        super().__init__()
        self.student, self.holds = nn.Linear(4, 3), holds
        self.teacher = nn.Sequential(nn.Linear(4, 3), nn.Dropout()).requires_grad_(False).eval()

    def train(self, mode=True):
        super().train(mode).teacher.train(mode and not self.holds)
        return self

    def forward(self, x):
        return self.student(x) + self.teacher(x)


class ReadsPacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent, self.head = nn.GRU(1, 5), nn.Linear(5, 3)

    def forward(self, packed):
        return self.head(self.recurrent(packed)[1][-1])


def packed_rows():
    def pack(rows):
        sequences, labels = zip(*rows, strict=True)
        return nn.utils.rnn.pack_sequence(sequences, enforce_sorted=False), torch.tensor(labels)

    rows = [
        (torch.linspace(0, n, 1 + n % 4, dtype=torch.double)[:, None], n % 3) for n in range(12)
    ]
    return torch.utils.data.DataLoader(rows, batch_size=4, collate_fn=pack)
