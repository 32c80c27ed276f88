"""Jobs that have no data set."""

import pytest
import torch

import gpurun
from support import (
    assert_resumes_exactly,
    assert_weights_are,
    cli,
    cli_json,
    experiment,
    first_model,
    run,
    two_ranks,
    weights,
    write,
)
from toy_conventions import on_a_grid, part


def job(train=None, **changes):
    train = {"steps": 20, **(train or {"objective": part("drawn")})}
    document = experiment(model=part("line"), **{"optimizer": {"lr": 0.3}, **changes})
    del document["dataset"]
    return document | {"train": train}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_it_trains_as_a_plain_loop_does(accumulate):
    train = {"objective": part("on_a_grid"), "precision": "fp64", "accumulate": accumulate}
    document = job(train)
    model = first_model(document)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.3)
    for _ in range(20):
        optimizer.zero_grad()
        on_a_grid(model, None).backward()
        optimizer.step()
    result = run(document)
    assert_weights_are(result, model)
    assert "dataset" not in result.record["experiment"]


@pytest.mark.parametrize("train", [{"objective": part("drawn")}, {"step_function": part("bandit")}])
def test_it_resumes_exactly(train):
    assert_resumes_exactly(job(train), steps=[1, 6, 13])


@pytest.mark.slow
def test_a_policy_gradient_learns_and_its_reward_ranks_a_sweep():
    document = job({"step_function": part("bandit"), "steps": 40})
    document["sweep"] = {"metric": "train_reward", "direction": "max", "optimizer.lr": [0.0, 0.3]}
    best = gpurun.sweep(document, seeds=2, quiet=True).record["best"]
    assert best["settings"] == {"optimizer.lr": 0.3} and best["mean"] > 0.9


def test_the_commands_take_its_run(here):
    path = write(here, job({"objective": part("drawn"), "steps": 150}, optimizer={"lr": 0.1}))
    assert cli_json("exp", path, "--dry-run")["steps"] == 150
    cli("exp", path)
    assert "no data set" in cli("show", "last").stdout
    cli("report", "last", "-o", "report.html")
    assert "<b>Train slope</b>" in (here / "report.html").read_text()
    (answer,) = cli_json("predict", "last", "--values", "2")
    assert answer["prediction"] == pytest.approx(6, abs=0.1)
    assert gpurun.predict("last", [[2], [1]]).prediction[1] == pytest.approx(3, abs=0.1)
    assert "match" not in cli("export", "last", "-o", "line.safetensors").stdout
    assert "no data set" in cli("export", "last", "-o", "line.pt2", status=2).stderr
    later = cli_json("exp", path, "--set", "start_from=last", "--set", "train.steps=1")
    assert later["metrics"]["train_loss"] < 0.01


@pytest.mark.slow
def test_it_can_be_timed(here):
    (cell,) = cli_json("bench", write(here, job()), "--contenders", "device.name=cpu")["cells"]
    assert cell["steps"] == 20 and cell["loss"] < cell["first_loss"]


@pytest.mark.slow
def test_two_ranks_take_the_same_steps_as_one(here):
    document = job({"objective": part("on_a_grid")})
    two_ranks("exp", write(here, document))
    torch.testing.assert_close(weights(gpurun.show("last").path), weights(run(document).path))


@pytest.mark.parametrize(("device", "engine"), [("remote", "auto"), ("recorder", "graph")])
def test_it_runs_on_another_device(stand_in_backends, device, engine):
    train = {"objective": part("on_a_grid")}
    there = run(job(train | {"engine": engine}, device=device))
    assert there.engine == engine.replace("auto", "eager"), there.record["notes"]
    torch.testing.assert_close(weights(there.path), weights(run(job(train)).path))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.epochs": 3}, "dataset: is required, unless .train. has `steps`"),
        ({"train.batch_size": 4}, "train.batch_size.*needs a data set"),
        ({"train.validation": 0.1}, "train.validation.*needs a data set"),
        ({"train.metrics": ["mae"]}, "train.metrics.*needs a data set"),
        ({"train.early_stop": {}}, "validation_loss needs a data set"),
        ({"scheduler": "step"}, "no epochs to count"),
    ],
)
def test_what_needs_rows_is_refused(overrides, message):
    with pytest.raises(gpurun.InputError, match=message):
        run(job(), **overrides)


def test_a_plain_loss_still_needs_a_data_set():
    with pytest.raises(gpurun.InputError, match="dataset: is required"):
        run(job({"loss": "mse"}))
