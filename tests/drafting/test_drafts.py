"""Variations on one script: those that a draft follows, and those that it must mark."""

import textwrap
from pathlib import Path

import pytest
import tomli

import gpurun
from gpurun.config.layers import flatten
from gpurun.drafting.draft import draft_script
from support import cli, runs_dir

SCRIPT = """\
import random, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

class Net(nn.Module):
    def __init__(self, width=8, outputs=3):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, outputs))

    def forward(self, x):
        return self.layers(x)

X, Y = torch.randn(96, 4), torch.randint(3, (96,))
loader = DataLoader(TensorDataset(X, Y), 8, shuffle=True)
model = {model}
{before}
optimizer = {optimizer}
{setup}
for epoch in {epochs}:
    for i, (x, y) in enumerate({batches}):
{start}
        loss = {loss}
        loss.backward()
{update}
{after_epoch}
{end}
"""
USUAL = {
    "model": "Net(width=6)",
    "optimizer": "torch.optim.Adam(model.parameters(), 0.01)",
    "epochs": "range(5)",
    "batches": "loader",
    "loss": "F.cross_entropy(model(x), y)",
    "update": "optimizer.step()\noptimizer.zero_grad()",
    **dict.fromkeys(("before", "setup", "start", "after_epoch", "end"), ""),
}
INDENTS = {"start": 8, "update": 8, "after_epoch": 4}
STEP = USUAL["update"]
SGD = "torch.optim.SGD(model.parameters(), 0.1)"
DECAY = "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)"
REGRESSION = {"model": "Net(outputs=1)", "before": "Y = X.sum(1)\nloader.dataset.tensors = X, Y"}


def written(changes):
    parts = {
        key: textwrap.indent(text, " " * INDENTS.get(key, 0))
        for key, text in (USUAL | changes).items()
    }
    Path("train.py").write_text(SCRIPT.format(**parts))
    return Path("train.py")


FOLLOWED = {
    "plain": ({}, {"model.width": 6, "train.epochs": 5, "train.loss": "cross-entropy"}),
    "its own first weights": (
        {"before": "nn.init.zeros_(model.layers[3].weight)"},
        {"model.name": "train.py:model"},
    ),
    "a frozen layer": (
        {"before": "model.layers[0].requires_grad_(False)"},
        {"model.name": "train.py:model"},
    ),
    "made again afterwards": (
        {"model": "nn.Sequential(nn.Linear(4, 3))", "end": "model = Net()"},
        {"model.name": "train.py:__main__.model"},
    ),
    "a clip that is never reached": (
        {"update": f"nn.utils.clip_grad_norm_(model.parameters(), 500)\n{STEP}"},
        {"train.clip_norm": 500},
    ),
    "accumulation": (
        {
            "optimizer": SGD,
            "loss": "F.cross_entropy(model(x), y) / 3",
            "update": f"if i % 3 == 2:\n{textwrap.indent(STEP, '    ')}",
        },
        {"train.accumulate": 3},
    ),
    "a rate for each epoch": (
        {"setup": DECAY, "after_epoch": "scheduler.step()"},
        {"scheduler.step_size": 2, "scheduler.interval": None},
    ),
    "a rate for each step": (
        {"setup": DECAY, "update": f"{STEP}\nscheduler.step()"},
        {"scheduler.interval": "step"},
    ),
    "forward called by name": (
        {"loss": "F.cross_entropy(model.forward(x), y)"},
        {"model.width": 6},
    ),
    "a softmax in the loop": (
        {"loss": "F.nll_loss(F.log_softmax(model(x), 1), y)"},
        {"train.loss": "cross-entropy"},
    ),
    "class weights": (
        {
            "setup": "criterion = nn.CrossEntropyLoss(torch.rand(3))",
            "loss": "criterion(model(x), y)",
        },
        {"train.loss": "train.py:criterion"},
    ),
    "a loss that is written out": (
        REGRESSION | {"loss": "((model(x).squeeze() - y) ** 2).mean()"},
        {"train.loss": "mse"},
    ),
    "a loss function of its own": (
        REGRESSION
        | {
            "setup": "def quartic(a, b): return ((a - b) ** 4).mean()",
            "loss": "quartic(model(x), y.view(-1, 1))",
        },
        {"train.loss": "train.py:quartic"},
    ),
    "one of torch's with options": (
        REGRESSION | {"loss": "nn.HuberLoss(delta=0.3)(model(x), y[:, None])"},
        {"train.loss.name": "torch.nn:HuberLoss", "train.loss.delta": 0.3},
    ),
    "a loader without a name": (
        {"setup": "rows = loader.dataset", "batches": "DataLoader(rows, 16)"},
        {"dataset.train": "train.py:rows"},
    ),
    "a loss that is printed": (
        {"update": f"{STEP}\nif i % 100 == 0: loss, seen = loss.item(), i * len(x)"},
        {"train.epochs": 5},
    ),
    "a move to any GPU, and a best model": (
        {
            "setup": "best = model",
            "start": "if torch.cuda.is_available(): x, y = x.cuda(), y.cuda()",
            "after_epoch": "if loss < 1: best = model",
        },
        {"train.epochs": 5},
    ),
    "a progress bar that shows the epoch": (
        {"setup": "def tqdm(items, desc): return items", "batches": "tqdm(loader, f'{epoch}')"},
        {"train.epochs": 5},
    ),
    "a switch that is off": (
        {"setup": "noisy = False", "start": "if noisy: x = x + epoch"},
        {"train.epochs": 5},
    ),
    "test rows in a Dataset, beside a look-alike": (
        {"setup": "latest_loader, test_set = DataLoader(loader.dataset), TensorDataset(X + 1, Y)"},
        {"dataset.test": "train.py:test_set"},
    ),
    "test rows without targets": (
        {"setup": "test_loader = DataLoader(TensorDataset(X + 1))"},
        {"dataset.test": None},
    ),
    "an early stop": ({"after_epoch": "if loss < 0.1: break"}, {"train.epochs": 5}),
    "all rows at once": (
        {"batches": "[(X, Y)]", "epochs": "range(300)"},
        {
            "train.batch_size": "all",
            "train.epochs": 300,
            "dataset.train": ["train.py:X", "train.py:Y"],
        },
    ),
    "slices of a part of the rows": (
        {
            "setup": "X_train, Y_train, X_test, Y_test = X[:70], Y[:70], X[70:], Y[70:]",
            "batches": "[(0, 0)] * 3",
            "start": "x, y = X_train[i * 32 :][:32], Y_train[i * 32 :][:32]",
        },
        {
            "dataset.train": ["train.py:X_train", "train.py:Y_train"],
            "dataset.test": ["train.py:X_test", "train.py:Y_test"],
            "train.shuffle": False,
        },
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("changes", "wanted"), FOLLOWED.values(), ids=FOLLOWED)
def test_a_draft_follows(here, changes, wanted):
    draft = draft_script(written(changes), [])
    assert not draft.left_to_write
    assert "reach the same weights and rates" in draft.comments[0]
    found = flatten(tomli.loads(draft.as_toml()))
    assert {key: found.get(key) for key in wanted} == wanted


PENALTY = "sum(weight.abs().sum() for weight in model.parameters())"
MARKED = {
    "a term that begins at zero": (
        {"loss": f"F.cross_entropy(model(x), y) + epoch * {PENALTY}"},
        "train.objective",
    ),
    "a term from a later epoch on": (
        {
            "update": STEP,
            "loss": f"F.cross_entropy(model(x), y)\n        if epoch > 2: loss += {PENALTY}",
        },
        "train.step_function",
    ),
    "no zero_grad": ({"optimizer": SGD, "update": "optimizer.step()"}, "train.objective"),
    "scaled inputs": ({"start": "x = x.tanh()"}, "train.objective"),
    "a rare mixup": ({"start": "if random.random() < 1e-9: x = x.flip(0)"}, "train.objective"),
    "a loss that broadcasts": (REGRESSION | {"loss": "F.mse_loss(model(x), y)"}, "train.objective"),
    "clamped gradients": (
        {"update": f"for w in model.parameters(): w.grad.data.clamp_(-99, 99)\n{STEP}"},
        "train.step_function",
    ),
    "a clip of some gradients": (
        {"update": f"nn.utils.clip_grad_norm_(model.layers[0].parameters(), 500)\n{STEP}"},
        "train.clip_norm",
    ),
    "a rate that is set by hand": (
        {"after_epoch": "for group in optimizer.param_groups: group['lr'] /= 2"},
        "scheduler",
    ),
    "a scheduler that is never stepped": ({"setup": DECAY}, "scheduler"),
    "one that is stepped now and then": (
        {"setup": DECAY, "update": f"{STEP}\nif i % 10 == 9: scheduler.step()"},
        "scheduler",
    ),
    "one that is stepped first": (
        {
            "setup": f"{DECAY.replace('2', '9')}\nscheduler.step()",
            "after_epoch": "scheduler.step()",
        },
        "scheduler",
    ),
    "a plateau": (
        {
            "setup": "scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, 'max')",
            "after_epoch": "scheduler.step(0.5)",
        },
        "scheduler",
    ),
    "a layer that thaws": (
        {
            "before": "model.layers[0].requires_grad_(False)",
            "after_epoch": "if epoch == 2: model.requires_grad_(True)",
        },
        "train.step_function",
    ),
    "a function that thaws it": (
        {
            "setup": "def thaw(net):\n    for w in net.parameters(): w.requires_grad = True",
            "after_epoch": "if epoch == 2: thaw(model)",
        },
        "train.step_function",
    ),
    "a dropout that grows": ({"after_epoch": "model.layers[2].p += 0.1"}, "train.step_function"),
    "a loss that follows the epoch": (
        {
            "start": "share = epoch / 10",
            "loss": "F.cross_entropy(model(x), y, label_smoothing=share)",
        },
        "train.step_function",
    ),
    "batches that grow": (
        {"after_epoch": "loader = DataLoader(loader.dataset, 16 + 8 * epoch)"},
        "train.step_function",
    ),
    "batches that are skipped": ({"start": "if i == 7: continue"}, "train.step_function"),
    "a new optimizer in each epoch": ({"after_epoch": f"optimizer = {SGD}"}, "train.step_function"),
    "a scheduler that is made later": (
        {"after_epoch": f"if epoch == 2: {DECAY}"},
        "scheduler",
    ),
    "rows that an index picks": (
        {
            "setup": "picked = torch.randperm(96)[:80]",
            "batches": "[(rows, 0) for rows in picked.split(32)]",
            "start": "x, y = X[x], Y[x]",
        },
        "dataset",
    ),
    "another optimizer later": (
        {"after_epoch": f"if epoch == 2: optimizer = {SGD}"},
        "train.step_function",
    ),
    "some of the weights": (
        {"optimizer": "torch.optim.Adam(model.layers[3].parameters())"},
        "optimizer",
    ),
    "an unknown length": ({"epochs": "iter(lambda: 0, 1)"}, "train.epochs"),
    "short epochs": ({"update": f"{STEP}\nif i == 7: break"}, "train.epochs"),
    "a part of the loader": (
        {"batches": "__import__('itertools').islice(loader, 5)"},
        "train.epochs",
    ),
    "a second training": (
        {"end": "for x, y in loader: F.cross_entropy(model(x), y).backward(); optimizer.step()"},
        "train.epochs",
    ),
    "slices that leave the test rows out": (
        {"batches": "[(0, 0)] * 4", "start": "x, y = X[i * 16 :][:16], Y[i * 16 :][:16]"},
        "dataset",
    ),
    "two optimizers": (
        {
            "setup": "critic = nn.Linear(3, 1)\nother = torch.optim.Adam(critic.parameters())",
            "start": "critic(model(x).detach()).mean().backward()\nother.step()",
        },
        "train.step_function",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("changes", "key"), MARKED.values(), ids=MARKED)
def test_a_draft_marks(here, changes, key):
    assert key in draft_script(written(changes), []).left_to_write


def test_nothing_trains_until_the_mark_is_replaced(here):
    script = written({"epochs": "iter(lambda: 0, 1)"})
    refused = cli("exp", script, status=2).stderr
    assert "train.epochs is left to write" in refused
    assert (
        "write train.epochs in mine.toml"
        in cli("new", "experiment", "mine", "--from", script).stdout
    )
    assert "mine.toml: train.epochs: is left to write" in cli("exp", "mine.toml", status=2).stderr
    assert not runs_dir().exists()
    assert gpurun.run("mine.toml", {"train.epochs": 2}, quiet=True).record["steps"] == 24


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"setup": "model = Net()"}, "its optimizer, Adam, holds none of the weights that got a"),
        ({"epochs": "[]"}, "never calls an optimizer"),
        (
            {"optimizer": "None", "update": "pass"},
            r"the loop at train.py, line 25 has no optimizer",
        ),
        ({"start": "if i == 1: 1 / 0"}, r"(?s)ZeroDivisionError.*train.py\", line 23"),
    ],
)
def test_a_script_that_does_not_train_is_explained(here, changes, message):
    with pytest.raises(gpurun.InputError, match=message):
        draft_script(written(changes), [])


@pytest.mark.slow
def test_the_script_takes_three_updates_and_what_it_saves_is_undone(here):
    (here / "best.pt").write_text("the user's")
    saving = "torch.save(model, 'best.pt')\ntorch.save(model, 'last.pt')\nos.mkdir(f'step-{i}')"
    draft_script(written({"setup": "import os", "update": f"{STEP}\n{saving}"}), [])
    assert (here / "best.pt").read_text() == "the user's"
    assert sorted(path.name for path in here.iterdir()) == [
        "best.pt",
        "step-0",
        "step-1",
        "train.py",
    ]
