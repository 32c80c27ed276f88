"""A number from an objective, a step function or a callback steers a run and ranks a sweep."""

import pytest
import torch

import gpurun
from support import assert_resumes_exactly, cli, experiment, run, two_ranks, write
from toy_conventions import part, peaked, points

ROUTES = {
    "objective": ("validation_peak", {"objective": part("with_peak")}, []),
    "step": ("train_peak", {"step_function": part("step_with_peak")}, []),
    "callback": ("peak", {}, [part("Peak")]),
    "beside a step": ("peak", {"step_function": part("plain_step")}, [part("Peak")]),
    "ema": ("peak", {}, [part("ScoredPeak"), {"name": "ema", "decay": 0.8}]),
}


def job(train=None, callbacks=(), **changes):
    return experiment(
        dataset=part("three_splits"),
        optimizer={"lr": 0.02},
        train={"epochs": 12, **(train or {})},
        callbacks=list(callbacks),
        **changes,
    )


def stopping(metric, direction="max"):
    return {"early_stop": {"metric": metric, "direction": direction, "patience": 2}}


@pytest.mark.parametrize("route", ROUTES)
def test_it_picks_the_best_weights_and_resumes_exactly(route):
    name, train, callbacks = ROUTES[route]
    unsteered = run(job(train, callbacks))
    scores = list(unsteered.history[name].dropna())
    best_epoch = scores.index(max(scores)) + 1
    assert 1 < best_epoch < 10

    steps = [3 * best_epoch - 1, 3 * best_epoch, 3 * best_epoch + 4]
    result = assert_resumes_exactly(job(train | stopping(name), callbacks), steps)
    assert (result.record["best_epoch"], result.steps) == (best_epoch, 3 * (best_epoch + 2))
    assert result.metrics[name] == max(scores)
    ended_there = run(job(train | {"epochs": best_epoch}, callbacks))
    assert result.weights_sha256 == ended_there.weights_sha256


def test_on_scored_sees_the_average_that_is_saved():
    name, train, callbacks = ROUTES["ema"]
    result = run(job(train, callbacks))
    assert result.metrics[name] == pytest.approx(peaked(gpurun.load(result)).item())
    assert result.metrics[name] != pytest.approx(run(job({}, [part("Peak")])).metrics[name])


def test_the_live_weights_score_cannot_pick_the_average():
    with pytest.raises(gpurun.InputError, match="Rename that method to on_scored"):
        run(job(stopping("peak"), [part("Peak"), "ema"]))
    ranked = job({"epochs": 1}, [part("Peak"), "ema"], sweep={"metric": "peak", "direction": "max"})
    with pytest.raises(gpurun.Error):
        gpurun.sweep(ranked, quiet=True)
    assert "Rename that method" in gpurun.show("last").record["trials"][0]["error"]


@pytest.mark.parametrize(
    "scheduler",
    [
        {"name": "plateau", "direction": "max", "patience_epochs": 1},
        {"name": "torch.optim.lr_scheduler:ReduceLROnPlateau", "mode": "max", "patience": 1},
    ],
)
def test_it_lowers_the_rate_as_torch_would(scheduler):
    scheduler = scheduler | {"metric": "peak", "factor": 0.5}
    result = assert_resumes_exactly(job({}, [part("Peak")], scheduler=scheduler), [17, 24])
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.02)
    reference = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=1)
    history = result.history.dropna(subset="peak")
    for rate, score in zip(history.lr, history.peak, strict=True):
        assert rate == pytest.approx(optimizer.param_groups[0]["lr"])
        reference.step(score)
    assert history.lr.iloc[-1] < 0.02


@pytest.mark.parametrize(("route", "direction"), [("objective", "min"), ("callback", "max")])
def test_it_ranks_a_sweep(route, direction):
    name, train, callbacks = ROUTES[route]
    document = job(train | {"epochs": 3}, callbacks)
    rates = [0.001, 0.02, 0.3]
    scores = {lr: run(document, **{"optimizer.lr": lr}).metrics[name] for lr in rates}
    document["sweep"] = {"metric": "peak", "direction": direction, "optimizer.lr": rates}
    record = gpurun.sweep(document, quiet=True).record
    ranked = [group["settings"]["optimizer.lr"] for group in record["groups"]]
    assert ranked == sorted(rates, key=scores.get, reverse=direction == "max")
    assert record["metric"] == name


@pytest.mark.parametrize("route", ["objective", "callback"])
def test_the_report_draws_it(here, route):
    _, train, callbacks = ROUTES[route]
    cli("report", run(job(train, callbacks)).id, "-o", "report.html")
    assert "<b>Peak</b>" in (here / "report.html").read_text()


def test_a_callback_reads_the_validation_rows_beside_a_step_function():
    train = {"step_function": part("plain_step"), **stopping("hits")}
    result = run(job(train, [part("Hits")]))
    for name, (x, y) in {"hits": points(24, 1), "final_hits": points(24, 2)}.items():
        assert result.metrics[name] == (gpurun.load(result)(x).argmax(1) == y).sum()
    held_out = run(job(train | {"validation": 0.25}, [part("Hits")]), dataset=part("pairs"))
    assert held_out.record["data"]["rows"]["train"] == 36 and 6 < held_out.metrics["hits"] <= 12


@pytest.mark.parametrize("callback", [part("Hits", split="test"), part("Hoarder")])
@pytest.mark.parametrize("table", ["early_stop", "scheduler"])
def test_the_test_rows_cannot_steer(callback, table):
    document = job(stopping("hits"), [callback])
    if table == "scheduler":
        plateau = {"name": "plateau", "metric": "hits", "direction": "max"}
        document = job({}, [callback], scheduler=plateau)
    with pytest.raises(gpurun.RunError, match="has read the test rows"):
        run(document)
    assert run(job({"epochs": 1}, [callback])).metrics["hits"] > 0


@pytest.mark.parametrize("callback", [part("Hoarder"), part("Hits", at_the_end="hits")])
def test_the_test_rows_cannot_rank(callback):
    document = job({"epochs": 1}, [callback], sweep={"metric": "hits", "direction": "max"})
    with pytest.raises(gpurun.RunError):
        gpurun.sweep(document, quiet=True)
    (trial,) = gpurun.show("last").record["trials"]
    assert trial["status"] == "failed" and "has read the test rows" in trial["error"]


@pytest.mark.parametrize(
    ("train", "callbacks", "message"),
    [
        (stopping("test_peak") | {"objective": part("with_peak")}, [], "spoil the test rows"),
        (stopping("validation_loss"), [], 'direction: for validation_loss, it must be "min"'),
        (stopping("peak"), [], "there is no metric 'peak'"),
        (stopping("peek"), [part("Peak")], "has no peek. Its numbers are: .*peak"),
        ({"early_stop": {"metric": "peak"}}, [part("Peak")], "set `direction`"),
        ({"early_stop": {"metric": "peak"}, "objective": part("with_peak")}, [], "a direction"),
    ],
)
def test_a_score_that_cannot_steer_is_refused(train, callbacks, message):
    with pytest.raises(gpurun.InputError, match=message):
        run(job(train, callbacks))


@pytest.mark.slow
def test_two_ranks_stop_where_one_does_and_join_their_lists(here):
    train = {"objective": part("listed"), "metrics": [part("share_right")], **stopping("peak")}
    document = job(train, [part("Peak")])
    two_ranks("exp", write(here, document))
    shared = gpurun.show("last")
    alone = run(document)
    assert shared.record["ranks"] == 2 and shared.steps == alone.steps < 36
    assert shared.metrics == pytest.approx(alone.metrics, abs=1e-5)


def test_a_fold_is_not_steered_by_its_own_rows():
    train = {"folds": 3, **stopping("peak")}
    with pytest.raises(gpurun.InputError, match="cannot steer a fold"):
        run(job(train, [part("Peak")]), dataset=part("pairs"))
    result = run(job(train | {"objective": part("with_peak")}), dataset=part("pairs"))
    assert result.metrics["stopping_peak"] == result.history.stopping_peak.max()
