import numpy as np
import pytest
import torch

import gpurun
from gpurun.training.loop import fit
from gpurun_builtin.tables.table_net import losses
from support import (
    assert_resumes_exactly,
    built,
    cli,
    cli_json,
    experiment,
    first_model,
    run,
    stopped_at,
    table,
    toy,
    weights,
)

RANDOM = np.random.default_rng(0)
SIZE, TOWN = np.exp(RANDOM.normal(0, 2, 300)), RANDOM.choice(["a", "b"], 300)
PRICE = 1000 * (SIZE > 0.3) + 500 * (TOWN == "a") + RANDOM.normal(0, 10, 300)
NOISE = RANDOM.random(300)


@pytest.fixture
def homes(here):
    (here / "homes.csv").write_text(table(size=SIZE, town=TOWN, price=PRICE, noise=NOISE))

    def homes(steps=110, **options):
        return {
            "model": {"name": "table-net", "width": 16, "layers": 2},
            "dataset": {"name": "table", "path": "homes.csv", "target": "price", **options},
            "train": {"steps": steps},
            "device": {"name": "cpu"},
        }

    return homes


def test_it_finds_a_step_in_a_long_tail_and_stays_in_the_training_range(homes):
    result = run(homes(400))
    assert result.metrics["test_r2"] > 0.93
    assert result.record["experiment"]["callbacks"] == ["best-members"]
    (far,) = cli_json("predict", "last", "--values", "1e12,a,1e9")
    assert PRICE.min() <= far["prediction"] <= PRICE.max() + 0.01


@pytest.mark.parametrize("target", ["price", "town"])
def test_it_resumes_exactly(homes, target):
    assert_resumes_exactly(homes(target=target), [1, 14, 15, 60])


def test_an_unfinished_run_predicts_with_its_best_members(homes):
    stopped, shorter = stopped_at(homes() | {"scheduler": False}, 70), homes(50)
    model = gpurun.load(stopped)
    torch.testing.assert_close(
        model.state_dict(), weights(run(shorter | {"scheduler": False}).path)
    )


@pytest.mark.parametrize("suffix", ["safetensors", "pt2", "onnx"])
def test_it_exports(homes, suffix):
    if suffix == "onnx":
        pytest.importorskip("onnxscript")
    run(homes(5, target="town"))
    assert cli_json("export", "last", "-o", f"net.{suffix}")["largest_difference"] < 1e-4


def test_each_row_is_held_out_by_one_of_ten_members_and_never_trains_it(homes):
    with built(homes()) as training:
        training.start()
        model = training.learner.model
        rows = training.callbacks.run.row_numbers("train")
        held = losses.held_out(model, rows)
        assert held.sum(0).eq(1).all() and held.sum(1).eq(24).all()
        batch = torch.ones(1, 4), torch.ones(1, 1)
        losses.objective(model, batch, rows[7:8])["loss"].backward()
    assert model.later[-1].weight.grad.flatten(1).any(1).tolist() == (~held[:, 7]).tolist()


def test_a_member_holds_out_whole_groups(homes, here):
    owner = np.arange(300) % 50
    (here / "homes.csv").write_text(table(size=SIZE, price=PRICE, owner_id=owner))
    with built(homes(test_fraction=0)) as training:
        training.start()
        held = losses.held_out(training.learner.model, torch.arange(300))
    assert held.sum(1).eq(30).all() and held.equal(held[:, :50].repeat(1, 6))


@pytest.fixture
def frauds(here):
    draw = np.random.default_rng(0)
    x = draw.normal(size=(4000, 2)).round(3)
    chance = 1 / (1 + np.exp(5 - 1.5 * x[:, 0]))
    is_fraud = draw.random(4000) < chance
    (here / "t.csv").write_text(table(a=x[:, 0], b=x[:, 1], y=np.where(is_fraud, "yes", "no")))
    document = {
        "model": {"name": "table-net", "width": 16},
        "dataset": {"name": "table", "path": "t.csv", "target": "y"},
        "train": {"steps": 300, "metrics": ["balanced-accuracy"]},
    }
    return document, chance


def test_a_rare_class_gets_its_own_probability(frauds):
    document, chance = frauds
    said = run(document).predict("t.csv", probabilities=True).probability_yes
    assert said.mean() == pytest.approx(chance.mean(), rel=0.25)
    assert np.abs(said - chance).mean() < 0.5 * np.abs(chance.mean() - chance).mean()


def test_under_class_weights_it_finds_the_rare_class_and_keeps_its_best_members(frauds):
    document, _ = frauds
    document["train"]["loss"] = {"name": "cross-entropy", "class_weights": "balanced"}
    assert run(document).metrics["test_balanced_accuracy"] > 0.68
    with built(document) as training:
        for event in fit(training):
            if event.step == 15:
                break
        (state,) = training.callbacks.state_dict()["states"]
    assert state["state"]["least_errors"].gt(0).all()


def test_under_class_weights_it_resumes_exactly(homes):
    document = homes(40, target="town")
    document["train"]["loss"] = {"name": "cross-entropy", "class_weights": [1, 3]}
    assert_resumes_exactly(document, [16])


@pytest.mark.parametrize(
    ("rows", "train", "steps", "between"),
    [(1000, {}, 1800, 200), (64_000, {}, 5000, 500), (64_000, {"steps": 7}, 7, 500)],
)
def test_its_steps_grow_with_the_rows(rows, train, steps, between):
    data = torch.rand(rows, 2), torch.rand(rows, 1)
    with built({"model": "table-net", "dataset": data, "train": train}) as training:
        assert training.total_steps == steps
        assert training.timetable.every_steps == between


def test_a_wide_table_gets_a_narrow_first_layer_and_no_curves():
    document = {"model": "table-net", "dataset": (torch.rand(20, 10_000), torch.rand(20, 1))}
    model = first_model(document | {"train": {}})
    assert sum(parameter.numel() for parameter in model.parameters()) < 2_500_000


@pytest.mark.slow
def test_on_noise_the_members_are_kept_from_before_they_learn_it_by_heart(homes):
    document = homes(600, target="noise", test_fraction=0.6)
    document["model"]["width"] = 64
    kept, last = run(document), run(document | {"callbacks": False})
    assert kept.metrics["test_rmse"] < 0.92 * last.metrics["test_rmse"]


def test_other_callbacks_get_a_note(homes):
    notes = run(homes(2) | {"callbacks": ["ema"]}).record["notes"]
    assert any("leaves out the model's default, 'best-members'" in note for note in notes)


@pytest.mark.slow
def test_it_learns_other_data_and_under_other_losses(homes, here):
    model = {"name": "table-net", "width": 16}
    x = np.random.default_rng(0).normal(size=(200, 3))
    np.savez(here / "far.npz", x=x, y=1e4 + 300 * x[:, :2])
    for dataset, metric in [
        ("xor", "test_accuracy"),
        (toy("numbers", rows=200, binary=True), "test_accuracy"),
        ({"name": "npz", "path": "far.npz"}, "test_r2"),
    ]:
        document = {"model": model, "dataset": dataset, "train": {"steps": 150}}
        assert run(document).metrics[metric] > 0.85
    by_mae = run(homes(600), **{"train.loss": "mae"}).metrics
    assert by_mae["test_r2"] > 0.8 and by_mae["test_mae"] < 60
    only_flags = run(homes(100, features=["town"]))
    assert only_flags.metrics["test_r2"] > 0.05
    notes = run(experiment(callbacks=["best-members"])).record["notes"]
    assert any("only for the model table-net" in note for note in notes)


def test_the_last_steps_count(homes):
    scores = [run(homes(steps) | {"scheduler": False}).metrics["test_rmse"] for steps in (15, 29)]
    assert scores[1] < scores[0]


def test_start_from_may_leave_the_earlier_targets_range(homes, here):
    first = run(homes(2))
    (here / "homes.csv").write_text(table(size=SIZE, town=TOWN, price=PRICE + 3000, noise=SIZE))
    assert run(homes(200) | {"start_from": first.id}).metrics["test_r2"] > 0.8


def test_it_keeps_the_plugin_contract():
    assert "Failed" not in cli("plugins", "--check", "table-net").output


def test_start_from_keeps_the_quantiles(homes):
    first = run(homes(2))
    later = run(homes(2, test_fraction=0.5) | {"start_from": first.id})
    name = "numbers.quantiles"
    assert weights(first.path)[name].equal(weights(later.path)[name])
    assert not weights(run(homes(2, test_fraction=0.5)).path)[name].equal(weights(first.path)[name])
    cli("report", later.id, "-o", "page.html")


def test_its_metrics_skip_the_label_that_the_loss_ignores():
    x = torch.linspace(-1, 1, 200)[:, None]
    labels = (x[:, 0] > 0).long().index_fill(0, torch.arange(0, 200, 3), 2)
    train = {"steps": 60, "loss": {"name": "cross-entropy", "ignore_index": 2}}
    result = run({"model": "table-net", "dataset": ((x, labels), (x, labels)), "train": train})
    assert result.metrics["test_accuracy"] > 0.95
