"""A module's plain tensors and changed numbers go wherever its weights go."""

import pytest
import torch
from torch import nn

import gpurun
from support import assert_resumes_exactly, cli, experiment, run, stopped_at, weights

PARTS = """
import gpurun, torch
from torch import nn

class Net(nn.Module):
    def __init__(self, gain=0.1, spread=1.0):
        super().__init__()
        self.out, self.gain, self.centre, self.steps = nn.Linear(8, 3), gain, 0.0, 0
        self.waves = [spread * torch.randn(4, 8)]

    def forward(self, x):
        if self.training:
            self.steps += 1
            self.centre = 0.9 * self.centre + 0.1 * x.mean(0)
        return self.out(((x - self.centre) @ self.waves[0]).cos()) * self.gain

class Ramp(gpurun.Callback):
    def on_step(self, run):
        if run.epoch > 1:
            run.model.gain += 0.1

class Spoils(gpurun.Callback):
    def on_step(self, run):
        if run.epoch > 1:
            run.model.gain = -50.0
"""


@pytest.fixture
def document(here):
    (here / "parts.py").write_text(PARTS)
    return experiment(model="parts.py:Net", callbacks=["parts.py:Ramp"])


def scored_again(document, result, **overrides):
    """The test loss of a new run that starts from the result, and does not train."""
    settings = {"train.epochs": 0, "callbacks": [], "start_from": result.id}
    return run(document, **settings, **overrides)


def test_they_resume_exactly_and_leave_the_weights_file_its_keys(document):
    whole = assert_resumes_exactly(document, [2, 6])
    assert weights(whole.path).keys() == {"out.weight", "out.bias"}
    model = gpurun.load(whole)
    assert (model.steps, model.gain) == (8, pytest.approx(0.5))
    assert model.centre.abs().min() > 0
    assert model.double().centre.dtype == torch.float64
    assert gpurun.load(stopped_at(document, 6)).gain == pytest.approx(0.3)


def test_early_stopping_goes_back_to_the_best_numbers_too(document):
    train = {"epochs": 3, "validation": 0.2, "early_stop": {"patience": 5}}
    document |= {"callbacks": ["parts.py:Spoils"], "train": train}
    result = run(document)
    assert (result.record["best_epoch"], gpurun.load(result).gain) == (1, 0.1)
    assert gpurun.load(stopped_at(document, result.steps - 1)).gain == 0.1


def test_start_from_brings_them_unless_the_new_options_differ(document, capsys):
    result = run(document)
    same = scored_again(document, result)
    assert same.metrics["test_loss"] == pytest.approx(result.metrics["test_loss"])
    waves = gpurun.load(result).waves[0]
    assert gpurun.load(scored_again(document, result, seed=1)).waves[0].equal(waves)
    capsys.readouterr()
    model = gpurun.load(scored_again(document, result, **{"model.gain": 0.7, "model.spread": 2.0}))
    assert (model.gain, model.steps) == (0.7, 8)
    torch.testing.assert_close(model.waves[0], 2 * waves)
    assert "another gain and waves" in capsys.readouterr().err


def test_a_module_that_is_passed_again_gets_the_runs_random_features():
    class Features(nn.Linear):
        def __init__(self):
            super().__init__(8, 3)
            self.waves = torch.randn(4, 8)

        def forward(self, x):
            return super().forward((x @ self.waves).cos())

    result, inputs = run(experiment(model=(net := Features()))), torch.randn(5, 4)
    assert gpurun.load(result.id, model=Features())(inputs).equal(net(inputs))


def test_an_export_has_them_or_says_that_it_lacks_them(document, here):
    result, inputs = run(document), torch.randn(5, 4)
    gpurun.export(result, here / "net.pt2")
    exported = torch.export.load(here / "net.pt2").module()
    torch.testing.assert_close(exported(inputs), gpurun.load(result)(inputs))
    assert "and so not centre or gain" in cli("export", result.id, "-o", "net.safetensors").stderr


STATEFUL = """
import types, numpy as np, torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.out = nn.Linear(4, 4), nn.Linear(4, 3)
        self.setup()

    def forward(self, x):
        return self.out(self.change(self.first(x)))

class Spectral(Base):
    def setup(self):
        nn.utils.spectral_norm(self.first)

    def change(self, x):
        return x

class Pruned(Spectral):
    def setup(self):
        prune.l1_unstructured(self.first, "weight", 0.5)

class View(Base):
    def setup(self):
        self.transposed = self.first.weight.detach().t()

    def change(self, x):
        return x @ self.transposed

class Pair(Base):
    def setup(self):
        self.state = None

    def change(self, x):
        mean, count = self.state or (torch.zeros(4), 0)
        if self.training:
            self.state = x.detach().mean(0), count + 1
        return x - mean / (1 + count)

class Helpers(Base):
    def setup(self):
        self.config, self.mean = types.SimpleNamespace(step=0, mode="soft"), np.zeros(4, "float32")

    def change(self, x):
        if self.training:
            self.config.step += 1
            self.config.mode = "hard"
            self.mean += 0.1 * x.detach().mean(0).numpy()
        return (x - torch.from_numpy(self.mean)) * len(self.config.mode) / (1 + self.config.step)

class Cached(Base):
    def setup(self):
        self.is_ready = False

    def change(self, x):
        if not self.is_ready:
            self.is_ready, self.cache = True, {x.dtype: torch.arange(4.0)}
        return x + self.cache[x.dtype]

class Annealed:
    def __init__(self):
        self.step = 0

    def __call__(self, model, batch):
        self.step += model.training
        return F.cross_entropy(model(batch[0]), batch[1]) * (1 + self.step)
"""


@pytest.mark.parametrize("name", ["Spectral", "Pruned", "View", "Pair", "Helpers", "Cached"])
def test_stateful_code_resumes_and_loads_whenever_it_is_saved(here, name):
    (here / "parts.py").write_text(STATEFUL)
    document = experiment(model=f"parts.py:{name}", train={"objective": "parts.py:Annealed"})
    whole = assert_resumes_exactly(document, [3])
    saving_always = run(document, **{"train.checkpoint_every_seconds": 1e-9})
    assert saving_always.weights_sha256 == whole.weights_sha256
    model = gpurun.load(whole)
    torch.testing.assert_close(model.state_dict(), weights(whole.path), rtol=0, atol=0)
    assert model(torch.ones(2, 4)).isfinite().all()
    assert gpurun.export(whole, here / "net.safetensors")["largest_difference"] == 0
