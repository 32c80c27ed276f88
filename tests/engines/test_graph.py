"""The graph engine's logic, through a backend that captures on the CPU."""

import copy

import pytest
import torch

import stand_ins
from gpurun.optim.pieces import in_pieces
from gpurun.training.loop import fit
from support import built, experiment, history, resume, run, stopped_at, toy, weights

pytestmark = pytest.mark.usefixtures("stand_in_backends")

MODELS = """
import ctypes, random, zlib
from torch import nn

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(4, 3), 0

class Counts(Base):
    def forward(self, x):
        self.calls += self.training
        return self.layer(x) * random.uniform(0.2, 2)

class Hides(Base):
    def forward(self, x):
        # From a generator that is seeded by the batch, out of sight of any check but the last.
        own = random.Random(zlib.crc32(ctypes.string_at(x.contiguous().data_ptr(), 8)))
        return self.layer(x) * own.uniform(0.2, 2)

class Reads(Base):
    def forward(self, x):
        return self.layer(x) * (1 if x.sum() > 0 else 2)
"""


def on_recorder(**changes):
    train = {"epochs": 5, "log_every_steps": 2, **changes.pop("train", {})}
    return experiment(device="recorder", train=train, **changes)


def assert_trains_as_eager(document, result):
    eager = run(document, **{"train.engine": "eager"})
    torch.testing.assert_close(weights(result.path), weights(eager.path), rtol=1e-3, atol=1e-4)
    for found, wanted in zip(history(result.path), history(eager.path), strict=True):
        assert found["metrics"] == pytest.approx(wanted["metrics"], rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "replays"),
    [
        ({}, 12),
        ({"train": {"batch_size": 50, "epochs": 9}}, 6),
        ({"train": {"batch_size": 8, "accumulate": 2, "clip_norm": 0.3}}, 12),
        ({"scheduler": "cosine", "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9}}, 12),
        ({"scheduler": {"name": "one-cycle", "cycle_momentum": False}}, 12),
        (
            {
                "model": toy("Everything"),
                "dataset": toy("pictures"),
                "optimizer": {"name": "sgd", "lr": 0.1},
            },
            7,
        ),
    ],
)
def test_replays_train_as_eager_steps_do(changes, replays):
    """Every full batch after the three warm-up steps is replayed; a short one runs eager."""
    document, before = on_recorder(**changes), stand_ins.Recorder.replays
    result = run(document)
    assert result.engine == "graph", result.record["notes"]
    assert stand_ins.Recorder.replays - before == replays
    assert_trains_as_eager(document, result)


@pytest.mark.parametrize(
    ("model", "engine", "reason"),
    [
        ("Counts", "auto", "not a fixed series"),
        ("Counts", "graph", "Python's or NumPy's generator"),
        ("Hides", "graph", "a replay did not match"),
        ("Reads", "graph", "synchronizing"),
    ],
)
def test_a_model_that_is_not_static_ends_up_eager_with_no_step_lost(here, model, engine, reason):
    (here / "net.py").write_text(MODELS)
    document = on_recorder(model=f"net.py:{model}", train={"engine": engine})
    result = run(document)
    assert result.engine == "eager"
    assert reason in " ".join(result.record["notes"])
    assert_trains_as_eager(document, result)


@pytest.mark.parametrize(
    ("steps", "where"), [(0, "its check"), (1, "short batch"), (2, "its check")]
)
def test_a_step_that_does_not_fit_beside_the_graph_is_taken_again_without_it(steps, where):
    document = on_recorder(model=toy("Everything"), dataset=toy("pictures"))
    result = run(document, **{"device.steps_beside_graph": steps})
    assert result.engine == "eager"
    assert where in (note := result.record["notes"][-1]) and "out of memory" in note
    assert result.weights_sha256 == run(document, **{"train.engine": "eager"}).weights_sha256


def test_a_graph_still_reads_the_models_buffers_after_a_restore():
    """As under bench, which goes back to the first step and keeps its graph."""
    with built(on_recorder(model=toy("Scaled"))) as training:
        model = training.learner.model
        state = copy.deepcopy(training.state_dict())
        first, places = list(fit(training)), [buffer.data_ptr() for buffer in model.buffers()]
        model.scale.zero_()
        training.load_state_dict(state)
        assert [buffer.data_ptr() for buffer in model.buffers()] == places
        assert (list(fit(training)), training.engine.name) == (first, "graph")


def test_a_cycled_momentum_is_never_frozen_into_a_graph():
    result = run(on_recorder(scheduler="one-cycle"))
    assert result.engine == "eager"
    assert "cycle_momentum = false" in " ".join(result.record["notes"])


def test_pieces_fill_one_launch_and_leave_other_layouts_whole():
    def sizes(*parameters):
        gradients = [torch.zeros(parameter.shape) for parameter in parameters]
        pieces, _ = in_pieces(list(parameters), gradients)
        return [piece.numel() for piece in pieces]

    assert sizes(torch.zeros(500, 784), torch.zeros(500)) == [16_384] * 23 + [15_168, 500]
    assert sizes(torch.zeros(784, 500).T) == [392_000]
    assert sizes(torch.zeros(2000, 2000)) == [4_000_000]


def test_resume_is_exact():
    document = on_recorder(model={"name": "mlp", "dropout": 0.2}, scheduler="cosine")
    assert resume(stopped_at(document, 9))["weights_sha256"] == run(document).weights_sha256
