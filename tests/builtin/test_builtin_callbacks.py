import copy

import pytest
import torch
from torch.nn import functional as F

import gpurun
import toys
from support import (
    assert_resumes_exactly,
    assert_weights_are,
    experiment,
    first_model,
    history,
    run,
    stepping,
    stopped_at,
    toy,
    weights,
)

EXACT = {"shuffle": False, "precision": "fp64", "batch_size": 10}


def plain_steps(model, optimizer, epochs):
    inputs, labels = toys.blobs().train
    for x, y in epochs * list(zip(inputs.double().split(10), labels.split(10), strict=True)):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        yield


@pytest.mark.slow
def test_ema_scores_saves_and_predicts_with_the_weighted_mean_of_the_steps():
    callbacks = [{"name": "ema", "decay": 0.8}]
    document = experiment(model=stepping("TwoParts"), train=EXACT, callbacks=callbacks)
    model = first_model(document)
    steps = plain_steps(model, torch.optim.Adam(model.parameters(), lr=0.01), 2)
    states = [copy.deepcopy(model.state_dict()) for _ in steps]

    def load_mean(states):
        shares = 0.8 ** torch.arange(len(states), dtype=torch.float64).flip(0)
        model.load_state_dict(
            {
                name: sum(share * state[name] for share, state in zip(shares, states, strict=True))
                / shares.sum()
                if last.is_floating_point()
                else last
                for name, last in states[-1].items()
            }
        )

    load_mean(states)
    assert_weights_are(result := assert_resumes_exactly(document), model)
    inputs, labels = toys.blobs().test
    wanted = F.cross_entropy(model.eval()(inputs.double()), labels).item()
    assert history(result.path)[-1]["metrics"]["test_loss"] == pytest.approx(wanted)
    load_mean(states[:7])
    torch.testing.assert_close(
        gpurun.load(stopped_at(document, 7)).state_dict(), model.state_dict()
    )


@pytest.mark.parametrize("optimizer", ["adam", "torch.optim:Adam"])
@pytest.mark.parametrize("by_model", [True, False])
def test_unfreeze_equals_a_loop_in_two_stages(optimizer, by_model):
    when = {"after_epochs": 1} if by_model else {"after_steps": 5, "modules": ["body"]}
    document = experiment(
        model=stepping("TwoParts", frozen=by_model),
        train=EXACT,
        callbacks=[{"name": "unfreeze", **when}],
        optimizer={"name": optimizer, "lr": 0.01},
        optimizers={"body": {"lr": 0.001}},
    )
    model = first_model(document)
    rest = [*model.neck.parameters(), *model.head.parameters()]
    groups = [{"params": model.body.parameters(), "lr": 0.001}, {"params": rest, "lr": 0.01}]
    model.body.requires_grad_(False).train(by_model)
    for step, _ in enumerate(plain_steps(model, torch.optim.Adam(groups), 2), 1):
        if step == 5:
            model.body.requires_grad_(True).train()
    assert_weights_are(assert_resumes_exactly(document), model)


def test_both_work_with_early_stopping():
    document = experiment(
        model=stepping("TwoParts", frozen=True),
        train={"epochs": 200, "validation": 0.3, "early_stop": {"patience": 3}},
        callbacks=[{"name": "ema", "decay": 0.5}, {"name": "unfreeze", "after_epochs": 2}],
        optimizer={"lr": 0.1},
    )
    result = assert_resumes_exactly(document, (2, 6, 10))
    best = min(history(result.path), key=lambda line: line["metrics"]["validation_loss"])
    assert 2 < best["epoch"] == result.record["best_epoch"] == result.epochs - 3
    assert result.metrics["validation_loss"] == best["metrics"]["validation_loss"]
    document["train"] = {"epochs": best["epoch"], "validation": 0.3, "batch_size": 16}
    assert run(document).weights_sha256 == result.weights_sha256


def test_an_unfrozen_torchvision_body_learns_its_statistics_again():
    model = {"name": "torchvision", "architecture": "shufflenet_v2_x0_5", "freeze": True}
    callbacks = [{"name": "unfreeze", "after_epochs": 1}]
    document = experiment(model=model, dataset=toy("pictures", rows=32), callbacks=callbacks)
    assert weights(run(document).path)["conv1.1.num_batches_tracked"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"after_epochs": 2, "after_steps": 2}, "after_epochs or after_steps"),
        ({"after_epochs": 1}, "nothing is frozen"),
        ({"after_epochs": 1, "modules": ["bdy"]}, "It has: body, neck, head"),
    ],
)
def test_an_unfreeze_that_would_do_nothing_is_an_error(options, message):
    with pytest.raises(gpurun.Error, match=message):
        run(experiment(model=stepping("TwoParts"), callbacks=[{"name": "unfreeze", **options}]))


def test_an_unfinished_ema_run_with_tied_weights_loads_as_it_was_scored(here):
    (here / "net.py").write_text(
        "from torch import nn\n"
        "def tied():\n"
        "    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 3))\n"
        "    net[2].weight = net[0].weight\n"
        "    return net\n"
    )
    document = experiment(model="net.py:tied", callbacks=["ema"])
    scored = run(document, **{"train.epochs": 1})
    folder = stopped_at(document, scored.steps)
    torch.testing.assert_close(gpurun.load(folder).state_dict(), weights(scored.path))
    started = run(document, start_from=str(folder), **{"train.epochs": 0})
    assert started.metrics["test_loss"] == pytest.approx(scored.metrics["test_loss"])
