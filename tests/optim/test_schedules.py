"""Warm-up and torch's scheduler classes, against torch."""

import pytest
import torch
from torch.nn import functional as F
from torch.optim import lr_scheduler as L

import gpurun
import toys
from support import (
    assert_resumes_exactly,
    assert_same_run,
    assert_weights_are,
    cli_json,
    experiment,
    first_model,
    history,
    resume,
    run,
    stepping,
    write,
)

OPTIMIZERS = {
    "sgd": ({"name": "sgd", "lr": 0.1}, lambda p: torch.optim.SGD(p, lr=0.1)),
    "adam": ({"name": "adam", "lr": 0.1}, lambda p: torch.optim.Adam(p, lr=0.1)),
    "own": ({"name": "torch.optim:AdamW", "lr": 0.1}, lambda p: torch.optim.AdamW(p, lr=0.1)),
}


def warmed(optimizer, then):
    return L.SequentialLR(optimizer, [L.LinearLR(optimizer, 1 / 4, total_iters=3), then], [3])


def torchs(name, interval="epoch", **options):
    table = {"name": f"torch.optim.lr_scheduler:{name}", "interval": interval, **options}
    return table, lambda optimizer: getattr(L, name)(optimizer, **options), interval


SCHEDULERS = [
    (
        {"name": "constant", "warmup_steps": 3},
        lambda o: L.LinearLR(o, 1 / 4, total_iters=3),
        "step",
    ),
    ("linear", lambda o: L.LinearLR(o, 1, 0, total_iters=16), "step"),
    ({"name": "linear", "warmup_steps": 3}, lambda o: warmed(o, L.PolynomialLR(o, 13)), "step"),
    (
        {"name": "cosine", "warmup_steps": 3, "min_lr": 0.01},
        lambda o: warmed(o, L.CosineAnnealingLR(o, 13, 0.01)),
        "step",
    ),
    ({"name": "step", "every_steps": 5, "gamma": 0.5}, lambda o: L.StepLR(o, 5, 0.5), "step"),
    (
        torchs("ExponentialLR", "step", gamma=0.9)[0] | {"warmup_steps": 3},
        lambda o: L.ChainedScheduler(
            [L.LinearLR(o, 1 / 4, total_iters=3), L.ExponentialLR(o, 0.9)]
        ),
        "step",
    ),
    (stepping("halving", interval="step"), lambda o: L.ExponentialLR(o, 0.5 ** (1 / 16)), "step"),
    torchs("MultiStepLR", milestones=[1, 3], gamma=0.3),
    torchs("CosineAnnealingWarmRestarts", "step", T_0=3, T_mult=2),
    torchs("OneCycleLR", "step", max_lr=0.2, total_steps=16),
    torchs("CyclicLR", "step", base_lr=0.01, max_lr=0.2, step_size_up=3, mode="triangular2"),
    torchs("ReduceLROnPlateau", patience=0, threshold=0.5, factor=0.5),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("table", "make", "interval"), SCHEDULERS)
def test_a_schedule_equals_torchs_and_resumes(optimizer, table, make, interval):
    train = {"epochs": 4, "shuffle": False, "precision": "fp64"}
    document = experiment(train=train, optimizer=OPTIMIZERS[optimizer][0], scheduler=table)
    model, (inputs, labels) = first_model(document), toys.blobs().train
    scheduler = make(plain := OPTIMIZERS[optimizer][1](model.parameters()))
    for _ in range(4):
        total = 0
        for x, y in zip(inputs.double().split(16), labels.split(16), strict=True):
            plain.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            plain.step()
            total += loss.item() * len(y) / 50
            if interval == "step":
                scheduler.step()
        if interval == "epoch":
            scheduler.step(*[total][: isinstance(scheduler, L.ReduceLROnPlateau)])
    assert_weights_are(assert_resumes_exactly(document, (2, 9)), model)


def test_a_class_can_be_extended_unless_it_takes_the_length():
    document = experiment(scheduler=torchs("StepLR", step_size=1, gamma=0.5)[0])
    longer = {"train.epochs": 4}
    assert_same_run(resume(run(document).path, **longer), run(document, **longer))
    with pytest.raises(gpurun.InputError, match="depends on the run's length"):
        resume(run(experiment(scheduler=stepping("halving"))).path, **longer)


def test_flags_reach_the_common_keys_and_the_class(here):
    file = write(here, experiment(scheduler=torchs("MultiStepLR", milestones=[1])[0]))
    flags = ["scheduler.warmup_steps=2", "scheduler.interval=step", "scheduler.milestones=3,4"]
    record = cli_json("exp", file, *(f"--set={flag}" for flag in flags))
    rates = {line["step"]: line["metrics"]["lr"] for line in history(record["path"])}
    assert rates == pytest.approx({1: 0.01 / 3, 3: 0.01, 4: 0.001, 8: 0.0001})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (torchs("StepLR")[0], "step_size: is required"),
        (torchs("StepLR", "batch", step_size=1)[0], "scheduler.interval"),
        (torchs("ReduceLROnPlateau", mode="max")[0], 'for train_loss, it must be "min"'),
        (torchs("StepLR", step_size=1, metric="loss")[0], "only a ReduceLROnPlateau"),
        ({"name": "builtins:id"}, "not a scheduler"),
        ({"name": "cosine", "interval": "step"}, "unknown key"),
        ({"name": "cosine", "warmup_steps": 0.1}, "valid integer"),
    ],
)
def test_a_wrong_scheduler_is_refused(table, message):
    with pytest.raises(gpurun.InputError, match=message):
        run(experiment(scheduler=table))
