"""`graph` on code that only Dynamo can vouch for.

GRAPH_DEVICE names another device to run these on, as `make gpu-check` does for the card.
"""

import copy
import gc
import os
import random
import subprocess
import sys
import textwrap
import weakref
from importlib.metadata import version

import pytest
import tomli
import torch
from packaging.version import Version

import gpurun
import stand_ins
from gpurun.engines import Declined, choice
from gpurun.engines.host_work import refusing_host_work
from gpurun.training.loop import fit
from support import (
    EXPERIMENTS,
    TESTS,
    assert_same_run,
    built,
    experiment,
    history,
    resume,
    run,
    stopped_at,
    weights,
    write,
)

DEVICE = os.environ.get("GRAPH_DEVICE", "recorder")
PLACE = DEVICE.replace("recorder", "cpu")
SGD = {"name": "sgd", "lr": 0.02, "momentum": 0.9}

pytestmark = pytest.mark.usefixtures("stand_in_backends")


@pytest.fixture(autouse=True)
def any_length(monkeypatch):
    monkeypatch.setattr(choice, "STEPS_THAT_REPAY_DYNAMO", 0)


def on_device(**changes):
    train = {"steps": 16, "log_every_steps": 1, **changes.pop("train", {})}
    return experiment(device=DEVICE, deterministic=True, train=train, **changes)


def assert_ends_as_eager(document, result, tolerance=0.0):
    eager = run(document, **{"train.engine": "eager"})
    close = {"rtol": tolerance, "atol": tolerance / 10}
    torch.testing.assert_close(weights(result.path), weights(eager.path), **close)
    for found, wanted in zip(history(result.path), history(eager.path), strict=True):
        assert found["metrics"] == pytest.approx(wanted["metrics"], rel=tolerance)


def assert_replays(document, tolerance=0.0):
    """It reports `graph`, matches `eager`, and resumes exactly."""
    before = stand_ins.Recorder.replays
    result = run(document)
    assert result.engine == "graph", result.record["notes"]
    assert DEVICE.startswith("cuda") or stand_ins.Recorder.replays - before > 5
    assert_ends_as_eager(document, result, tolerance)
    resumed = resume(stopped_at(document, 9))
    assert resumed["engine"] == "graph", resumed["notes"]
    assert_same_run(resumed, result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "dataset", "train"),
    [
        ("Gpt", "next_words", {"objective": f"{TESTS / 'toy_models.py'}:gpt_loss"}),
        ("resnet", "pictures", {}),
        ("vit", "pictures", {}),
        ("bert", "sentences", {}),
        ("Encoder", "sentences", {}),
        ("Encoder", "sentences", {"loss": "torch.nn:CrossEntropyLoss", "accumulate": 2}),
    ],
)
def test_the_ecosystems_models_are_replayed(model, dataset, train):
    parts = {"model": model, "dataset": dataset}
    parts = {key: f"{TESTS / 'toy_models.py'}:{name}" for key, name in parts.items()}
    document = on_device(train=train | {"batch_size": 8}, **parts)
    if model == "bert" and masks_only_while_captured():
        result = run(document)
        assert "a replay did not match" in result.record["notes"][-1]
        assert_ends_as_eager(document, result)
    else:
        assert_replays(document)


def masks_only_while_captured():
    """Before 5.18, transformers asks whether CUDA is capturing, and then takes other kernels."""
    return DEVICE.startswith("cuda") and Version(version("transformers")) < Version("5.18")


def example(name, **train):
    path = EXPERIMENTS / "examples" / f"{name}.toml"
    text = path.read_text().replace(f'"{name}.py', f'"{path.parent.as_posix()}/{name}.py')
    document = tomli.loads(text) | {"device": DEVICE, "deterministic": True}
    document["train"].pop("epochs", None)
    document["train"] |= {"steps": 16, **train}
    return document


@pytest.mark.parametrize(
    ("name", "precision"), [("vae", "fp32"), ("vae", "fp16"), ("pixels", "fp32")]
)
def test_an_example_is_replayed(name, precision):
    assert_replays(example(name, precision=precision))


@pytest.mark.slow
def test_the_transformer_example_is_replayed_with_its_stream_groups_and_schedule():
    document = example("transformer", evaluate_batches=2, evaluate_every_steps=8)
    document["model"] |= {"width": 16, "layers": 1}
    document["callbacks"] = [{"name": document["callbacks"][0], "characters": 3}]
    document["scheduler"]["warmup_steps"] = 4
    # The keys' bias has a gradient of mere rounding errors, which Adam would scale up.
    document["optimizer"]["eps"] = 1e-4
    assert_replays(document, tolerance=1e-4)


@pytest.mark.parametrize(
    ("optimizer", "precision"),
    [
        ({"name": "adam", "amsgrad": True}, "fp32"),
        ({"name": "adamw"}, "fp16"),
        ({"name": "sgd", "lr": 0.01}, "fp32"),
        ({"name": "sgd", "lr": 0.01, "momentum": 0.9}, "fp16"),
    ],
)
def test_an_update_in_pieces_changes_no_bit(optimizer, precision):
    model = {"name": "mlp", "widths": [301, 203]}
    assert_replays(on_device(model=model, optimizer=optimizer, train={"precision": precision}))


GROUPS = """
import torch

def grouped(parameters, kind, options):
    first, second, *others = parameters
    groups = [{"params": [first], "lr": 0.03}, {"params": others, "weight_decay": 0.1}]
    return getattr(torch.optim, kind)(groups, lr=0.01, **options)
"""


@pytest.mark.parametrize(
    ("kind", "options", "scheduler"),
    [
        ("SGD", {}, "linear"),
        ("SGD", {"momentum": 0.9, "nesterov": True}, None),
        ("Adam", {"amsgrad": True, "betas": [0.8, 0.9]}, None),
        ("AdamW", {}, {"name": "torch.optim.lr_scheduler:ExponentialLR", "gamma": 0.7}),
    ],
)
def test_torchs_optimizers_are_replayed_with_their_groups(here, kind, options, scheduler):
    """The second parameter is in no group."""
    (here / "groups.py").write_text(GROUPS)
    optimizer = {"name": "groups.py:grouped", "kind": kind, "options": options}
    document = on_device(optimizer=optimizer)
    if scheduler:
        document["scheduler"] = scheduler
    assert_replays(document, tolerance=1e-4)


@pytest.mark.parametrize("engines", [("auto", "eager"), ("eager", "graph")])
def test_the_state_of_torchs_optimizer_moves_between_engines(engines):
    document = on_device(optimizer={"name": "torch.optim:Adam", "lr": 0.01})
    document["train"]["engine"] = engines[0]
    record = resume(stopped_at(document, 9), **{"train.engine": engines[1]})
    assert record["engine"] == engines[1], record["notes"]
    wanted = weights(run(document, **{"train.engine": "eager"}).path)
    torch.testing.assert_close(weights(record["path"]), wanted, rtol=1e-4, atol=1e-5)


def test_torchs_optimizer_goes_back_to_its_first_step_and_keeps_its_graph():
    """As under bench."""
    with built(on_device(optimizer={"name": "torch.optim:Adam"})) as training:
        state = copy.deepcopy(training.state_dict())
        first = list(fit(training))
        training.load_state_dict(state)
        assert (list(fit(training)), training.engine.name) == (first, "graph")


def test_an_average_and_several_optimizers_are_replayed():
    ema = {"name": "ema", "decay": 0.8}
    assert_replays(on_device(callbacks=[ema], optimizers={"1": SGD}))


NET = """
import itertools, random, time
import numpy as np
import torch
from torch import nn

SEEN, SCALE = [], 1.0

def turn():
    global SCALE
    SCALE *= 0.9
    return SCALE

class Fading(torch.autograd.Function):
    share = 1.0

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        Fading.share *= 0.999
        return gradient * Fading.share

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(4, 8), nn.Linear(8, 3)
        self.calls, self.gain, self.on_cpu = 0, 1.0, torch.tensor(1.0)
        self.register_buffer("shift", torch.zeros(8))
        self.to({place!r})
        {setup}

    def forward(self, x):
        x = self.first(x) * self.gain * self.on_cpu + self.shift
        if self.training:
{body}
        return self.head(x)
"""


def net(folder, body="pass", setup="pass", place=PLACE):
    text = NET.format(place=place, setup=setup, body=textwrap.indent(body, " " * 12))
    (folder / "net.py").write_text(text)
    return "net.py:Net"


@pytest.mark.parametrize(
    ("body", "setup", "reason"),
    [
        ("self.calls += 1\nx = x / (1 + self.calls // 12)", "pass", "model.calls"),
        ("self.calls += 1", "pass", "model.calls"),
        ("SEEN.append(1)", "pass", "SEEN"),
        ("SEEN.append(1)\nx = x / (1 + len(SEEN) // 12)", "pass", "SEEN"),
        ("x = x * turn()", "pass", "SCALE"),
        ("x = x * (2 if x.sum() > 0 else 1)", "pass", "cannot trace `x = x * (2 if x.sum()"),
        ("x = x / 2 if random.random() < 0.1 else x", "pass", "random"),
        ("x = x * random.uniform(0.999, 1)", "pass", "Python's `random`"),
        ("x = x * self.own.uniform(0.999, 1)", "self.own = random.Random(0)", "`model.own`"),
        ("x = x / next(self.own) * 999", "self.own = itertools.count(999)", "eager, not graph"),
        ("x = x * next(self.own)", "self.own = (0.9999**n for n in range(99))", "eager, not graph"),
        ("x = x * np.random.uniform(0.999, 1)", "pass", "eager, not graph"),
        ("x = x * (time.time() > 0)", "pass", "eager, not graph"),
        ("x = x / x.abs().max().item()", "pass", "eager, not graph"),
        ("x = x + x[x > 0].sum() / 100", "pass", "eager, not graph"),
        ("self.last = x", "pass", "stores a tensor"),
        ("self.shift = 0.999 * self.shift + x.detach().mean(0) / 999", "pass", "stores a tensor"),
        ("x = Fading.apply(x)", "pass", "eager, not graph"),
        ("x.register_hook(lambda gradient: gradient * turn())", "pass", "eager, not graph"),
        ("pass", "self.head.bias.register_hook(lambda g: g * turn())", "a parameter has a hook"),
        ("pass", "self.head.register_forward_hook(lambda m, x, y: y * turn())", "SCALE"),
        (
            "pass",
            "self.head.register_full_backward_pre_hook(lambda m, g: (g[0] * turn(),))",
            "eager, not graph",
        ),
        ("x = self.rnn(x[:, None])[0][:, 0]", "self.rnn = nn.LSTM(8, 8)", "cannot trace"),
    ],
)
def test_a_step_that_is_not_always_the_same_ends_with_eagers_weights(here, body, setup, reason):
    document = on_device(model=net(here, body, setup))
    result = run(document)
    assert result.engine == "eager"
    assert reason in " ".join(result.record["notes"])
    assert_ends_as_eager(document, result)


@pytest.mark.parametrize(
    ("body", "engine"),
    [
        ("x = x * (1 + torch.rand(()) / 999)", "eager"),
        ("x = x + self.fading.mul_(0.9999)", "eager"),
        ("x = x / torch.sqrt(torch.tensor(8.0))", "graph"),
    ],
)
def test_a_tensor_on_the_cpu_is_never_frozen_while_it_changes(here, body, engine):
    """The recorder's own tensors are on the CPU, so it replays all of these."""
    document = on_device(model=net(here, body, "self.fading = torch.tensor(1.0)"))
    result = run(document)
    assert result.engine == ("graph" if DEVICE == "recorder" else engine), result.record["notes"]
    assert_ends_as_eager(document, result)


def test_a_tensor_that_the_model_has_not_registered_takes_each_step_once(here):
    setup = f"self.count = torch.ones((), device={PLACE!r})"
    document = on_device(model=net(here, "x = x / self.count.add_(0.1)", setup))
    result = run(document)
    assert result.engine == "graph", result.record["notes"]
    assert_ends_as_eager(document, result)


CALLBACK = """
import torch
from torch import nn
import gpurun

class Meddler(gpurun.Callback):
    def on_step(self, run):
        model, optimizer = run.model, run.optimizers["default"]
        if run.step >= 10:
            {change}

    on_start = on_step
"""


def meddled_with(folder, change, **changes):
    (folder / "meddler.py").write_text(CALLBACK.format(change=change))
    setup = "self.first.bias.requires_grad_(False)"
    callbacks = ["meddler.py:Meddler"]
    return on_device(model=net(folder, setup=setup), callbacks=callbacks, **changes)


@pytest.mark.parametrize(
    ("change", "engine"),
    [
        ("model.head.weight.data.clamp_(-0.1, 0.1)", "graph"),
        ("model.shift.add_(model.head.weight.grad[0])", "graph"),
        ("model.gain = 0.5", "eager"),
        ("model.on_cpu.mul_(0.9)", "graph" if DEVICE == "recorder" else "eager"),
        ("model.shift = model.shift + 0.1", "eager"),
        ("model.head.weight.data = model.head.weight.data / 2", "eager"),
        ("model.head.bias.requires_grad_(False)", "eager"),
        ("model.first.bias.requires_grad_(True)", "eager"),
        ("model.head.register_forward_hook(lambda m, x, y: y / 2)", "eager"),
        ("model.head.register_full_backward_pre_hook(lambda m, g: (g[0] / 2,))", "eager"),
        ("model.head.bias.register_hook(torch.neg)", "eager"),
        ("model.head.forward = lambda x: x @ model.head.weight.T", "eager"),
        ("type(model).forward = lambda self, x: self.head(self.first(x))", "eager"),
        ("optimizer.param_groups[0]['lr'] *= 0.5", "eager"),
        ("optimizer.param_groups[0]['betas'] = (0.5, 0.9)", "eager"),
    ],
)
def test_what_a_callback_changes_takes_effect_at_the_next_step(here, change, engine):
    document = meddled_with(here, change)
    result = run(document)
    assert result.engine == engine, result.record["notes"]
    assert_ends_as_eager(document, result)


@pytest.mark.parametrize(
    ("change", "engine"),
    [
        ("optimizer.state.clear()", "graph"),
        ("optimizer.state[model.head.bias]['exp_avg'] = model.head.bias.detach() * 9", "graph"),
        ("optimizer.register_step_pre_hook(lambda *_: optimizer.zero_grad())", "eager"),
        ("optimizer.param_groups[0]['eps'] = 0.1", "eager"),
    ],
)
def test_so_does_what_it_changes_in_torchs_optimizer(here, change, engine):
    document = meddled_with(here, change, optimizer={"name": "torch.optim:Adam", "lr": 0.01})
    result = run(document)
    assert result.engine == engine, result.record["notes"]
    assert_ends_as_eager(document, result, tolerance=1e-4)


def test_the_run_names_what_has_changed(here):
    document = meddled_with(here, "model.drop.p = 0.5")
    document["model"] = net(here, "x = self.drop(x)", "self.drop = nn.Dropout(0.1)")
    notes = run(document).record["notes"]
    assert "The engine is now eager, not graph: `model.drop.p` has changed." in notes


FOR_ALL_MODULES = """
from torch.nn import Linear
from torch.nn.modules.module import register_module_forward_hook
import gpurun

def halve(module, x, y):
    return y / 2 if isinstance(module, Linear) else y

class Halving(gpurun.Callback):
    def on_step(self, run):
        if run.step == 10:
            self.hook = register_module_forward_hook(halve)
        if run.step == 14:
            self.hook.remove()
"""


def test_a_hook_for_all_modules_takes_effect(here):
    (here / "halving.py").write_text(FOR_ALL_MODULES)
    document = on_device(model=net(here), callbacks=["halving.py:Halving"])
    assert_ends_as_eager(document, run(document))


def test_layers_that_are_frozen_from_the_start_are_replayed(here):
    unfreeze = {"name": "unfreeze", "modules": ["first"], "after_steps": 99}
    assert_replays(on_device(model=net(here), callbacks=[unfreeze]))


def test_a_named_graph_says_that_it_is_not_guarded(here):
    result = run(on_device(model=net(here, "self.last = x"), train={"engine": "graph"}))
    assert result.engine == "graph"
    assert "not guarded: the step stores a tensor" in " ".join(result.record["notes"])


@pytest.mark.slow
def test_dynamos_own_errors_stay_off_the_terminal(here):
    model = net(here, "x = x * self.weights[0]", "self.weights = np.ones(2, 'float32')")
    path = write(here, on_device(model=model, train={"engine": "graph"}))
    command = [sys.executable, "-c", REPORT, path]
    assert (
        "Traceback"
        not in subprocess.run(command, capture_output=True, text=True, check=True).stderr
    )


@pytest.mark.parametrize(
    ("step", "change"),
    [
        (9, "model.first.bias.requires_grad_(True)"),
        (10, "model.first.bias.requires_grad_(True)"),
        (11, "model.first.bias.requires_grad_(True)"),
        (10, "model.gain = 0.5"),
    ],
)
def test_a_run_that_falls_back_to_eager_resumes_exactly(here, step, change):
    document = meddled_with(
        here,
        change,
        optimizer={"name": "torch.optim:Adam"},
        scheduler="cosine",
    )
    resumed = resume(stopped_at(document, step))
    assert resumed["engine"] == "eager"
    assert_same_run(resumed, run(document))


BATCHES = """
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

class Rows(IterableDataset):
    def __iter__(self):
        return ((torch.randn(3, 4), number % 3) for number in range(70))

def growing(rows):
    length = 2 + int(rows[0][0][0, 0] > 0)
    return torch.stack([x[:length] for x, _ in rows]), torch.tensor([y for _, y in rows])

def numbered(rows):
    inputs, labels = torch.utils.data.default_collate(rows)
    return inputs, float(inputs[0, 0, 0]), labels

def stream(collate=None):
    return DataLoader(Rows(), 16, collate_fn=globals().get(collate))

class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x, scale=1.0):
        return super().forward(x.mean(1)) * scale
"""


def test_a_stream_with_a_short_last_batch_is_replayed(here):
    (here / "batches.py").write_text(BATCHES)
    assert_replays(on_device(model="batches.py:Net", dataset="batches.py:stream"))


@pytest.mark.parametrize(("collate", "reason"), [("growing", "in shape"), ("numbered", "a float")])
def test_batches_that_a_replay_cannot_take_are_trained_eagerly(here, collate, reason):
    (here / "batches.py").write_text(BATCHES)
    dataset = {"name": "batches.py:stream", "collate": collate}
    document = on_device(model="batches.py:Net", dataset=dataset)
    result = run(document)
    assert result.engine == "eager"
    assert reason in " ".join(result.record["notes"])
    assert_ends_as_eager(document, result)


def test_each_run_guards_its_own_copy_of_a_file(here):
    document = on_device(model=net(here, "x = x * turn()"))
    for result in (run(document), run(document)):
        assert "SCALE" in " ".join(result.record["notes"])


def test_dynamo_keeps_no_model_alive(here):
    with built(on_device(model=net(here))) as training:
        list(fit(training))
        assert training.engine.name == "graph"
        weight = weakref.ref(training.learner.model.head.weight.untyped_storage())
    del training
    gc.collect()
    assert weight() is None


REPORT = """
import sys, gpurun
result = gpurun.run(sys.argv[1], quiet=True)
print(result.engine, "torch._dynamo" in sys.modules)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "steps", "is_stock", "expected"),
    [
        ("recorder", 999, False, "eager False"),
        ("recorder", 1000, False, "graph True"),
        ("recorder", 1000, True, "graph False"),
        ("cpu", 1000, False, "eager False"),
    ],
)
def test_dynamo_is_imported_only_where_that_pays(here, device, steps, is_stock, expected):
    model = "mlp" if is_stock else net(here, place="cpu")
    path = write(here, experiment(model=model, device=device, train={"steps": steps}))
    output = subprocess.check_output([sys.executable, "-c", REPORT, path], text=True)
    assert output.strip() == expected


META = torch.device("meta")


@pytest.mark.parametrize(
    ("work", "reason"),
    [
        (lambda x, on_cpu: x * torch.rand(()), "draws a tensor on the CPU"),
        (lambda x, on_cpu: x * torch.nn.functional.dropout(on_cpu), "on the CPU"),
        (lambda x, on_cpu: x * on_cpu.mul_(2), "changes a tensor on the CPU"),
        (lambda x, on_cpu: x * torch.add(on_cpu, 1, out=on_cpu), "changes a tensor on the CPU"),
        (lambda x, on_cpu: x * torch.arange(3).to(META, non_blocking=True), "copies a tensor"),
        (lambda x, on_cpu: x * random.random(), "Python's or NumPy's generator"),
    ],
)
def test_work_on_the_cpu_is_refused_before_it_changes_a_tensor(work, reason):
    x, on_cpu = torch.ones(3, device=META), torch.tensor(1.0)
    with pytest.raises(Declined, match=reason), refusing_host_work(META):
        work(x, on_cpu)
    assert on_cpu == 1


def test_work_on_the_device_and_constants_on_the_cpu_pass():
    x = torch.ones(3, device=META)
    with refusing_host_work(META):
        x.mul_(torch.tensor(2.0).sqrt()).add_(torch.rand(3, device=META))
        found = torch.randn_like(torch.ones(3), device=META) + x.bernoulli()
    assert found.is_meta


def test_the_recorder_freezes_the_cpus_work_as_a_card_does():
    class Apart(stand_ins.Recorder):
        devices = stand_ins.Meta.devices

    x, on_cpu = torch.ones(3, device=META), torch.tensor(1.0)
    replay = Apart(gpurun.Options()).capture(lambda: x * on_cpu.mul_(2) * torch.rand(()))
    drawn = torch.get_rng_state()
    replay()
    assert on_cpu == 2
    assert torch.equal(torch.get_rng_state(), drawn)
