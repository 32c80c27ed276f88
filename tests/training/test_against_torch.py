"""gpurun's training against plain loops over torch.optim, from the same start."""

import itertools

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler

import toys
from gpurun.training.loop import fit
from support import built, experiment, history, run, toy, weights

EPOCHS, BATCH, STEPS = 6, 16, 4
OPTIMIZERS = [
    (optim.SGD, {"name": "sgd", "lr": 0.1}),
    (optim.SGD, {"name": "sgd", "lr": 0.1, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    (optim.SGD, {"name": "sgd", "lr": 0.1, "momentum": 0.8, "nesterov": True}),
    (optim.Adam, {"name": "adam", "lr": 0.02, "weight_decay": 0.1, "betas": (0.8, 0.9)}),
    (optim.AdamW, {"name": "adamw", "lr": 0.02, "amsgrad": True, "eps": 1e-4}),
    (optim.RMSprop, {"name": "torch.optim:RMSprop", "lr": 0.01, "momentum": 0.5}),
]
SCHEDULERS = {
    "none": (None, lambda o, lr: lr_scheduler.ConstantLR(o, 1.0)),
    "step": (
        {"name": "step", "every_epochs": 2, "gamma": 0.5},
        lambda o, lr: lr_scheduler.StepLR(o, 2 * STEPS, 0.5),
    ),
    "cosine": (
        {"name": "cosine", "min_lr": 0.001},
        lambda o, lr: lr_scheduler.CosineAnnealingLR(o, EPOCHS * STEPS, 0.001),
    ),
    "one-cycle": (
        {"name": "one-cycle"},
        lambda o, lr: lr_scheduler.OneCycleLR(o, lr, EPOCHS * STEPS),
    ),
}


def plain_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).double()


def plain_epoch(model, optimizer, after_step=None, batch=BATCH, clip=None, **loss_options):
    inputs, labels = toys.blobs().train
    total = 0
    for x, y in zip(inputs.double().split(batch), labels.split(batch), strict=True):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y, **loss_options)).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        total += loss.item() * len(y)
        if after_step:
            after_step()
    return total / len(labels)


def eager(train=(), **changes):
    usual = {"epochs": EPOCHS, "shuffle": False, "precision": "fp64", "engine": "eager"}
    return run(experiment(train=usual | dict(train), **changes))


def assert_same(result, model):
    torch.testing.assert_close(
        weights(result.path), dict(model.state_dict()), rtol=1e-9, atol=1e-11
    )
    assert not torch.equal(model[1].weight, plain_model()[1].weight)


@pytest.mark.parametrize(
    ("optimizer", "scheduler"), list(itertools.product(OPTIMIZERS, SCHEDULERS))
)
def test_every_optimizer_and_scheduler(optimizer, scheduler):
    (kind, table), (schedule, make_schedule) = optimizer, SCHEDULERS[scheduler]
    model = plain_model()
    plain = kind(model.parameters(), **{k: v for k, v in table.items() if k != "name"})
    after_step = make_schedule(plain, table["lr"]).step
    losses = [plain_epoch(model, plain, after_step) for _ in range(EPOCHS)]
    result = eager(optimizer=table, scheduler=schedule)
    assert_same(result, model)
    assert [line["metrics"]["train_loss"] for line in history(result.path)] == pytest.approx(losses)


@pytest.mark.parametrize(("kind", "name", "lr"), [(optim.SGD, "sgd", 6), (optim.Adam, "adam", 1)])
def test_plateau(kind, name, lr):
    model = plain_model()
    plain = kind(model.parameters(), lr=lr)
    plateau = lr_scheduler.ReduceLROnPlateau(plain, patience=1, factor=0.5, min_lr=0.1)
    for _ in range(25):
        plateau.step(plain_epoch(model, plain))
    assert plain.param_groups[0]["lr"] < lr
    scheduler = {"name": "plateau", "patience_epochs": 1, "factor": 0.5, "min_lr": 0.1}
    result = eager({"epochs": 25}, optimizer={"name": name, "lr": lr}, scheduler=scheduler)
    torch.testing.assert_close(weights(result.path), dict(model.state_dict()), rtol=1e-6, atol=1e-6)


def test_accumulating_equals_one_large_batch_with_weights_and_clipping():
    counts = toys.blobs().train[1].bincount().double()
    options = {"weight": counts.sum() / (3 * counts), "label_smoothing": 0.1}
    model = plain_model()
    plain = optim.SGD(model.parameters(), lr=0.3)
    for _ in range(EPOCHS):
        plain_epoch(model, plain, batch=21, clip=0.2, **options)
    loss = {"name": "cross-entropy", "class_weights": "balanced", "label_smoothing": 0.1}
    train = {"batch_size": 7, "accumulate": 3, "clip_norm": 0.2, "loss": loss}
    assert_same(eager(train, optimizer={"name": "sgd", "lr": 0.3}), model)


@pytest.mark.parametrize("backend", ["plain", "recorder"])
def test_fp16_scales_and_skips_as_gradscaler_does(stand_in_backends, backend, monkeypatch):
    monkeypatch.setattr("gpurun.optim.learner.LossScale.GROWTH_INTERVAL", 3)
    model, (inputs, labels) = plain_model().float(), toys.blobs().train
    plain, scaler = (
        optim.SGD(model.parameters(), 0.1, 0.5),
        torch.GradScaler("cpu", growth_interval=3),
    )
    scales = []
    for _ in range(30):
        plain.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(inputs), labels)
        scaler.scale(loss).backward()
        scaler.step(plain)
        scaler.update()
        scales.append(scaler.get_scale())
    assert any(after < before for before, after in itertools.pairwise(scales))
    train = {"epochs": 30, "batch_size": 50, "precision": "fp16"}
    optimizer = {"name": "sgd", "lr": 0.1, "momentum": 0.5}
    with built(experiment(device=backend, train=train, optimizer=optimizer)) as training:
        learner = training.learner
        assert [float(learner.loss_scale.scale) for _ in fit(training)] == scales
        torch.testing.assert_close(
            learner.model.state_dict(), model.state_dict(), rtol=0, atol=2e-3
        )


def test_bf16_trains_close_to_fp32_but_not_the_same():
    full, mixed = (run(experiment(train={"precision": p})) for p in ("fp32", "bf16"))
    assert full.weights_sha256 != mixed.weights_sha256
    assert mixed.metrics["test_loss"] == pytest.approx(full.metrics["test_loss"], rel=0.02)


def test_the_same_seed_gives_the_same_weights():
    document = experiment(model=toy("Everything"), dataset=toy("pictures"))
    first, again, other = (run(document, seed=seed).weights_sha256 for seed in (5, 5, 6))
    assert first == again != other
