"""The examples that stand for whole scripts: against plain loops, and against real kills."""

import math
import random
import shutil
import signal

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gpurun
from gpurun.store import media
from gpurun.store.folder import RunFolder
from support import (
    EXPERIMENTS,
    assert_same_run,
    built,
    cli_json,
    finish,
    logged_steps,
    posix_only,
    resume,
    spawn,
    started,
    wait_until,
    weights,
)

EXAMPLES = EXPERIMENTS / "examples"
SMALL = {
    "gan": {"dataset.rows": 128, "model.width": 4, "train.epochs": 10},
    "recurrent": {"model.width": 8, "dataset.lanes": 8, "dataset.length": 16, "train.epochs": 3},
    "transformer": {
        "model.width": 8,
        "model.layers": 1,
        "dataset.length": 8,
        "scheduler.warmup_steps": 5,
        "train.steps": 40,
        "train.evaluate_every_steps": 15,
        "train.evaluate_batches": 2,
    },
    "lbfgs": {"train.steps": 30, "optimizer.lr": 0.05, "optimizer.max_iter": 1},
}


@pytest.fixture
def small(tmp_path):
    """An example's settings, with its code in a folder of its own and a short text."""
    folder = shutil.copytree(EXAMPLES, tmp_path / "mine")
    (text := tmp_path / "text.txt").write_text((EXAMPLES / "gan.py").read_text()[:1800])

    def small(name, **more):
        reads = {"dataset.path": str(text)} if name in ("recurrent", "transformer") else {}
        overrides = SMALL[name] | reads | {"device": "cpu", **more}
        return folder / f"{name}.toml", overrides

    return small


def plain_gan(model, batches):
    critic = torch.optim.Adam(model.critic.parameters(), 1e-3, (0.5, 0.999))
    generator = torch.optim.Adam(model.generator.parameters(), 2e-3, (0.5, 0.999))
    bce = F.binary_cross_entropy_with_logits
    for (real,) in batches:
        fake = model.generator(torch.randn(len(real), 16, dtype=torch.float64))
        yes = torch.ones(len(real), 1, 1, 1, dtype=torch.float64)
        critic.zero_grad()
        bce(model.critic(real), yes).backward()
        bce(model.critic(fake.detach()), 0 * yes).backward()
        critic.step()
        generator.zero_grad()
        bce(model.critic(fake), yes).backward()
        generator.step()


def plain_recurrent(model, batches):
    optimizer, per_epoch = torch.optim.Adam(model.parameters(), 1e-2), len(batches) // 3
    for step, (tokens, following) in enumerate(batches):
        if step % per_epoch == 0:
            optimizer.param_groups[0]["lr"], hidden = 1e-2 / 2 ** (step // per_epoch), None
        logits, hidden = model(tokens, hidden)
        hidden = tuple(each.detach() for each in hidden)
        optimizer.zero_grad()
        F.cross_entropy(logits.transpose(1, 2), following).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def plain_transformer(model, batches):
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    for step, (tokens, following) in enumerate(batches):
        cosine = 1e-4 + (2e-3 - 1e-4) * (1 + math.cos(math.pi * (step - 5) / 35)) / 2
        for group in optimizer.param_groups:
            group["lr"] = 2e-3 * (step + 1) / 6 if step < 5 else cosine
        optimizer.zero_grad()
        F.cross_entropy(model(tokens).flatten(0, 1), following.flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def plain_lbfgs(model, batches):
    options = {"max_iter": 1, "max_eval": 20, "line_search_fn": "strong_wolfe"}
    optimizer, (time, height) = torch.optim.LBFGS(model.parameters(), 0.05, **options), batches[0]

    def closure():
        optimizer.zero_grad()
        (loss := F.mse_loss(model(time), height)).backward()
        return loss

    for _ in batches:
        optimizer.step(closure)


@pytest.mark.parametrize("name", SMALL)
def test_it_equals_a_plain_loop_on_the_same_batches(small, name):
    file, overrides = small(name, **{"train.precision": "fp64"})
    with built(file, overrides=overrides) as training:
        model, source = training.learner.model, training.batch_source
        batches = [source.batches(step)[0].data for step in range(training.total_steps)]
        globals()[f"plain_{name}"](model, batches)
    result = gpurun.run(file, overrides, quiet=True)
    torch.testing.assert_close(weights(result.path), model.state_dict(), rtol=1e-6, atol=1e-8)


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize("name", SMALL)
def test_killed_twice_it_ends_on_the_same_weights(small, name):
    saving = {"train.checkpoint_every_seconds": 0, "train.log_every_steps": 1}
    # Long enough to be still going when a kill comes late.
    length = "train.steps" if "train.steps" in SMALL[name] else "train.epochs"
    saving[length] = 5 * SMALL[name][length]
    (file, overrides), chance = small(name, **saving), random.Random(name)
    whole = gpurun.run(file, overrides, quiet=True)
    process, folder = started("exp", file, *(f"--set={k}={v}" for k, v in overrides.items()))
    shutil.rmtree(file.parent)
    for is_last, step in enumerate((chance.randrange(2, 6), chance.randrange(14, 18))):
        wait_until(lambda step=step: logged_steps(folder) >= step, process)
        process.kill()
        finish(process, -signal.SIGKILL)
        assert cli_json("show", folder)["status"] == "interrupted"
        process = None if is_last else spawn("resume", folder)
    assert_same_run(resume(folder), whole)
    logged = [
        [each.path.read_bytes() for each in media.listing(RunFolder(p))]
        for p in (folder, whole.path)
    ]
    assert logged[0] == logged[1] and bool(logged[0]) == (name in ("gan", "transformer"))


def test_lbfgs_finds_the_oscillators_constants():
    found = weights(gpurun.run(EXAMPLES / "lbfgs.toml", {"device": "cpu"}, quiet=True).path)
    wanted = {"amplitude": 2, "damping": 0.4, "frequency": 3}
    assert {name: float(value) for name, value in found.items()} == pytest.approx(wanted, abs=0.03)


@pytest.mark.slow
def test_the_gan_learns_to_draw_one_disc_in_many_places():
    model = gpurun.load(gpurun.run(EXAMPLES / "gan.toml", {"device": "cpu"}, quiet=True))
    images = model(torch.randn(200, 16, generator=torch.Generator().manual_seed(0))).detach()
    # A real disc has an area of 31, and its centre a deviation of 2.
    area, centre = images.sum((1, 2, 3)), (images * torch.arange(16)).sum((1, 2, 3))
    assert 25 < area.median() < 37 and 1.4 < (centre / area).std() < 2.6
    assert images.flatten(1).amax(1).median() > 0.9
