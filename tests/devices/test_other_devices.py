"""What the core sends to a device and reads from it, through stand-ins that refuse or count."""

import numpy as np
import pytest
import torch

import stand_ins
from gpurun.training.loop import score
from support import TESTS, built, experiment, resume, run, stopped_at, toy, weights

pytestmark = pytest.mark.usefixtures("stand_in_backends")

CODE = """
import dataclasses
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

def doubles():
    x = np.random.default_rng(0).normal(size=(60, 4))
    return (x[:40], x[:40, :2] * 3), (x[40:], x[40:, :2] * 3)

def rows():
    return [[(x, float(y[0])) for x, y in zip(*split)] for split in doubles()]

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

class Centres(Base):
    def forward(self, x):
        return self.layer(x - x.mean(0))

class Divides(Base):
    def forward(self, x):
        return self.layer(x) / x.size(0)

class Branches(Base):
    def forward(self, x):
        return self.layer(x) if len(x) <= 16 else None

class Transposed(Base):
    def __init__(self):
        super().__init__()
        self.layer.weight = nn.Parameter(torch.randn(4, 3).T)

    def forward(self, x):
        assert self.layer.weight.is_contiguous()
        return self.layer(x)

class Doubles(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.from_numpy(np.full(4, 0.5)), persistent=False)

    def forward(self, x):
        return self.layer(x * self.scale.float())

def gaussian(model, batch):
    output = model(batch[0])
    loss = F.gaussian_nll_loss(output, batch[1].to(output), torch.ones_like(output))
    assert output.dtype == torch.bfloat16 or not torch.is_autocast_enabled("cpu")
    assert loss.dtype == torch.float32
    return loss

@dataclasses.dataclass
class Answer:
    chance: torch.Tensor

class Wraps(nn.Linear):
    def __init__(self, kind):
        super().__init__(4, 1)
        self.kind = kind

    def forward(self, x):
        chance = super().forward(x).sigmoid()
        return Answer(chance) if self.kind == "object" else {"chance": chance}

def unwrap(output, target):
    chance = output["chance"] if isinstance(output, dict) else output.chance
    return F.binary_cross_entropy(chance, target)

def in_fp32(output, target):
    assert output.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return F.binary_cross_entropy(output, target)
"""


@pytest.fixture(autouse=True)
def own_code(here):
    (here / "own.py").write_text(CODE)
    # Times in seconds, which float32 cannot tell apart.
    times = 1.7e9 + np.random.default_rng(0).uniform(0, 60, 100)
    rows = np.stack([times, 5e8 + 2 * (times - 1.7e9)], axis=1)
    np.savetxt("wide.csv", rows, "%.3f", ",", header="time,reading", comments="")


WIDE = {"dataset": {"name": "csv", "path": "wide.csv", "target": "reading"}}
ZOOMED = {"resized_crop": 0.5, "color_jitter": 0.2, "resize": 12}
WEIGHTED = {"name": "cross-entropy", "class_weights": "balanced", "ignore_index": 1}


@pytest.mark.parametrize("device", ["remote", "card"])
@pytest.mark.parametrize(
    "changes",
    [
        WIDE,
        {"dataset": "own.py:doubles"},
        {"dataset": "own.py:doubles", "preprocess": {"normalize": True}},
        {"dataset": "own.py:rows"},
        {"model": "own.py:Doubles"},
        {"dataset": "own.py:rows", "preprocess": {"normalize": True}},
        {"train": {"loss": WEIGHTED, "accumulate": 2, "metrics": ["macro-f1"]}},
        {"dataset": toy("pictures"), "model": "cnn", "preprocess": {"flip": True, "crop": 1}},
        {"dataset": toy("pictures"), "model": "cnn", "preprocess": ZOOMED},
        {"model": f"{TESTS / 'toy_frozen.py'}:Frozen", "callbacks": ["unfreeze"]},
    ],
)
def test_a_device_with_or_without_float64_gives_what_the_cpu_gives(device, changes):
    document = experiment(**changes)
    there = run(document, **{"device.name": device})
    here = run(document, **{"train.engine": "eager"})
    torch.testing.assert_close(weights(there.path), weights(here.path), rtol=1e-3, atol=1e-4)
    assert there.metrics == pytest.approx(here.metrics, rel=1e-4)


def test_the_stand_in_does_refuse_float64():
    with built(experiment(device="remote")) as training:
        with pytest.raises(TypeError, match="no float64"):
            training.learner.model[1].weight.double()
        with pytest.raises(TypeError, match="no float64"):
            torch.zeros(1).double().to(training.batch_source.device)


def test_a_plugins_backend_gets_the_threads_and_determinism_and_they_are_put_back():
    def settings():
        return torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()

    before = settings()
    with built(experiment(device={"name": "plain", "threads": 3}, deterministic=True)):
        assert settings() == (3, True)
    assert settings() == before


@pytest.mark.parametrize(
    ("device", "precision", "converted"),
    [("card", "fp32", False), ("card", "tf32", True), ("remote", "bf16", False)],
)
def test_channels_last_is_used_only_where_the_backend_gains(device, precision, converted):
    changes = {"model": "cnn", "dataset": toy("pictures"), "train": {"precision": precision}}
    with built(experiment(device=device, **changes)) as training:
        assert training.learner.model[0].weight.is_contiguous() != converted


def test_a_backend_without_channels_last_gets_contiguous_weights():
    assert run(experiment(device="remote", model="own.py:Transposed")).status == "finished"


def scoring(document):
    """The size of each batch that one scoring runs, and each read of the device, in order."""
    with built(document) as training:
        score(training)
        events = stand_ins.Remote.reads
        events.clear()
        training.learner.model.register_forward_hook(lambda _, x, y: events.append(len(y)))
        return score(training), list(events)


@pytest.mark.parametrize(
    ("changes", "batches"),
    [
        ({}, [200]),
        ({"train": {"loss": WEIGHTED}}, [200]),
        ({"model": {"name": "mlp", "widths": [2**17]}}, [128, 72]),
        (WIDE, [20]),
        ({"train": {"loss": "torch.nn:CrossEntropyLoss"}}, [16] * 12 + [8]),
        *[({"model": f"own.py:{n}"}, [16] * 12 + [8]) for n in ("Centres", "Divides", "Branches")],
    ],
)
def test_scoring_reads_only_at_its_end_and_joins_batches_where_that_is_safe(changes, batches):
    document = experiment(**{"dataset": toy("blobs", test_rows=200)} | changes)
    metrics, events = scoring(document | {"device": "card"})
    assert events[: len(batches)] == batches
    assert set(events[len(batches) :]) == {"cpu"}
    document["train"]["engine"] = "eager"
    assert metrics == pytest.approx(scoring(document)[0], rel=1e-4)


def test_scoring_goes_back_to_small_batches_when_a_large_one_does_not_fit():
    def run_out(module, inputs):
        if len(inputs[0]) > 16:
            raise RuntimeError("MPS backend out of memory")

    with built(experiment(device="card")) as training:
        wanted = score(training)
        training.learner.model.register_forward_pre_hook(run_out)
        assert score(training) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("model", "train"),
    [
        (toy("yes_or_no"), {"loss": "torch.nn:BCELoss"}),
        (toy("yes_or_no"), {"loss": "own.py:in_fp32"}),
        (toy("yes_or_no"), {"objective": "own.py:gaussian"}),
        (toy("yes_or_no"), {"objective": toy("binary_objective")}),
        ({"name": "own.py:Wraps", "kind": "dict"}, {"loss": "own.py:unwrap"}),
        ({"name": "own.py:Wraps", "kind": "object"}, {"loss": "own.py:unwrap"}),
    ],
)
def test_a_loss_is_computed_in_fp32_under_mixed_precision(model, train):
    dataset = toy("numbers", outputs=1, binary=True)
    document = experiment(device="card", model=model, dataset=dataset, train=train)
    full, mixed = run(document), run(document, **{"train.precision": "bf16"})
    assert mixed.weights_sha256 != full.weights_sha256
    assert mixed.metrics["test_loss"] == pytest.approx(full.metrics["test_loss"], rel=0.02)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_run_says_when_an_rnns_dropout_cannot_resume_exactly(dropout):
    document = experiment(device="card", model=toy("Recurrent", dropout=dropout))
    unstopped = run(document).record
    promised = run(document, deterministic=True).record
    resumed = resume(stopped_at(document, 3))
    said = ["dropout in rnn (LSTM)" in " ".join(r["notes"]) for r in (unstopped, promised, resumed)]
    assert said == [False, bool(dropout), bool(dropout)]
