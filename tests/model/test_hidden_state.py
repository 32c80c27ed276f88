"""State that a state_dict does not show is trained, saved and restored as in a plain loop."""

import pytest
import torch
from torch.nn import functional as F

import gpurun
import toy_state
import toys
from support import experiment, history, resume, run, stateful, stopped_at, toy, weights

ADAM = {"name": "adam", "lr": 0.05, "weight_decay": 0.01}


def in_order(model, train=(), **changes):
    usual = {"epochs": 4, "shuffle": False, "precision": "fp64"}
    return experiment(model=model, train=usual | dict(train), **{"optimizer": ADAM} | changes)


def plain_loop(make_model, loss=F.cross_entropy):
    torch.manual_seed(0)
    model = make_model()
    is_tied = make_model is toy_state.transposed
    model.double()
    if is_tied:
        model[2].weight.data = model[0].weight.data.t()
    optimizer = torch.optim.Adam(model.parameters(), 0.05, weight_decay=0.01)
    inputs, labels = toys.blobs().train
    for _ in range(4):
        for x, y in zip(inputs.double().split(16), labels.split(16), strict=True):
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
    return model.eval()


@pytest.mark.parametrize("optimizer", ["adam", "torch.optim:Adam"])
@pytest.mark.parametrize("name", ["Thawing", "transposed", "Centring"])
def test_a_model_trains_scores_and_loads_as_in_a_plain_loop(name, optimizer):
    result = run(in_order(stateful(name), optimizer=ADAM | {"name": optimizer}))
    model, (inputs, labels) = plain_loop(getattr(toy_state, name)), toys.blobs().test
    torch.testing.assert_close(weights(result.path), dict(model.state_dict()))
    torch.testing.assert_close(gpurun.load(result)(inputs.double()), model(inputs.double()))
    loss = F.cross_entropy(model(inputs.double()), labels).item()
    assert result.metrics["test_loss"] == pytest.approx(loss)


@pytest.mark.parametrize("every", [1, 4])
def test_a_loss_with_a_mode_is_not_moved_by_scoring(every):
    train = {"loss": stateful("Levelled"), "evaluate_every_epochs": every}
    result = run(in_order(stateful("Centring"), train))
    model = plain_loop(toy_state.Centring, toy_state.Levelled().double())
    torch.testing.assert_close(weights(result.path), dict(model.state_dict()))


@pytest.mark.parametrize(
    "changes",
    [
        {"model": stateful("Thawing")},
        {"model": stateful("Thawing"), "optimizer": {"name": "torch.optim:Adam"}},
        {"model": stateful("transposed")},
        {"model": stateful("Centring")},
        {"train": {"loss": stateful("Levelled")}},
        {"optimizer": stateful("Gliding")},
        {"optimizer": stateful("Counting")},
        {"optimizer": stateful("Counting", place="attribute")},
    ],
)
@pytest.mark.parametrize("step", [3, 7])
def test_it_resumes_exactly(changes, step):
    document = experiment(**changes)
    document["train"]["epochs"] = 3
    whole, resumed = run(document), resume(stopped_at(document, step))
    assert (resumed["weights_sha256"], resumed["metrics"]) == (whole.weights_sha256, whole.metrics)


def test_what_an_optimizer_cannot_get_back_is_named():
    resumed = resume(stopped_at(experiment(optimizer=stateful("Gliding", is_lazy=True)), 3))
    assert any("`velocities` cannot be restored" in note for note in resumed["notes"])


def test_the_best_epochs_buffers_come_back_with_its_weights():
    train = {"epochs": 30, "validation": 0.3, "early_stop": {"patience": 2}}
    result = run(experiment(model=stateful("Centring"), train=train, optimizer={"lr": 0.3}))
    inputs, labels = toys.blobs().test
    assert result.record["best_epoch"] < result.record["epochs"]
    loss = F.cross_entropy(gpurun.load(result)(inputs), labels).item()
    assert result.metrics["test_loss"] == pytest.approx(loss)


@pytest.mark.parametrize("device", ["remote", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tied_views_stay_tied_on_a_device(stand_in_backends, device):
    found = weights(run(experiment(model=stateful("transposed"), device={"name": device})).path)
    assert torch.equal(found["0.weight"], found["2.weight"].T)


def test_the_logged_rate_is_the_one_that_the_step_used():
    result = run(experiment(optimizer=stateful("halving"), train={"log_every_steps": 1}))
    assert [line["metrics"]["lr"] for line in history(result.path)] == [
        0.8 / 2**step for step in range(8)
    ]


@pytest.mark.parametrize(
    "changes",
    [
        {"model": stateful("Biased", shape=[1])},
        {"model": stateful("Biased", shape=[1, 3])},
        {"model": stateful("SlopeByRows")},
        {"model": stateful("transposed")},
        {"model": stateful("convolutions", dropout=0.3), "dataset": toy("pictures")},
        {
            "model": stateful("convolutions"),
            "dataset": toy("pictures"),
            "optimizer": stateful("Normalizing", lr=0.01),
        },
        {
            "model": {"name": "torch.nn:Conv2d", "in_channels": 3, "out_channels": 3}
            | {"kernel_size": 3, "padding": 1},
            "dataset": stateful("masks"),
            "train": {"metrics": [stateful("viewed_mean")]},
        },
    ],
)
def test_auto_gives_what_eager_does(changes):
    auto, eager = (run(experiment(**changes), **{"train.engine": e}) for e in ("auto", "eager"))
    torch.testing.assert_close(weights(auto.path), weights(eager.path), rtol=1e-4, atol=1e-5)
    assert auto.metrics == pytest.approx(eager.metrics, rel=1e-4)
