"""Weights that a run starts from keep their meaning: coding, scaling and classes."""

import json
import random

import numpy as np
import pytest
import torch
from PIL import Image

import gpurun
import toys
from support import cli, cli_json, experiment, resume, run, stopped_at, toy, weights, write

SCORES_ONLY = {"train": None, "optimizer": None}
WARMTH = {"blue": "cold", "green": "mild", "red": "warm"}


@pytest.fixture
def table(here):
    def table(name, header, rows, **options):
        (here / name).write_text("\n".join(",".join(map(str, row)) for row in [header, *rows]))
        return {"name": "csv", "path": name, "target": "y", **options}

    return table


def colours(*names):
    return [(name, WARMTH.get(name, "warm")) for name in names] * 30


def trained(dataset, **changes):
    return run(experiment(dataset=dataset, train={"epochs": 30}, **changes))


def scored(first, dataset, **changes):
    return run(experiment(dataset=dataset, start_from=first.id, **changes) | SCORES_ONLY)


@pytest.mark.parametrize("present", [("green", "red"), ("red", "blue"), ("red",)])
def test_categories_and_classes_keep_their_places(table, present):
    first = trained(table("a.csv", ["colour", "y"], colours(*WARMTH)))
    later = scored(first, table("b.csv", ["colour", "y"], colours(*present)))
    assert later.metrics["test_accuracy"] == 1
    assert [row["prediction"] for row in cli_json("predict", later.id, "a.csv")[:3]] == [
        *WARMTH.values()
    ]


def test_a_new_category_is_named_and_moves_no_other(table):
    first = trained(table("a.csv", ["colour", "y"], colours(*WARMTH)))
    later = scored(first, table("b.csv", ["colour", "y"], colours("amber", "green", "red")))
    assert sum("amber" in note for note in later.record["notes"]) == 1
    then, now = (cli_json("predict", each.id, "a.csv")[:3] for each in (first, later))
    assert [row["probabilities"] for row in now] == [
        pytest.approx(row["probabilities"]) for row in then
    ]


def test_a_new_class_gets_an_output_of_its_own(table, capsys):
    first = trained(table("a.csv", ["colour", "y"], colours("green", "red")))
    rows = [*colours("green", "red"), *[("red", "alarm")] * 5]
    later = scored(first, table("b.csv", ["colour", "y"], rows))
    assert "not trained on these classes: alarm" in capsys.readouterr().err
    before, after = (weights(each.path) for each in (first, later))
    assert torch.equal(after["3.weight"][:2], before["3.weight"])
    (answer, *_) = cli_json("predict", later.id, "a.csv")
    assert list(answer["probabilities"]) == ["mild", "warm", "alarm"]


def amounts(count, low=0):
    draw = random.Random(low)
    pairs = [(draw.uniform(low, 100), draw.uniform(0, 1)) for _ in range(count)]
    return [(a, b, 3 * a - 200 * b + 1000) for a, b in pairs]


def test_a_new_file_is_scored_by_column_name_in_the_trained_scales(table):
    first, rows = trained(table("a.csv", "aby", amounts(200))), amounts(40, low=70)
    shuffled = [(y, 7 * a % 1, b, a) for a, b, y in rows]
    later = scored(first, table("b.csv", "ycba", shuffled, test_path="b.csv"))
    values = torch.tensor(rows, dtype=torch.float64)
    errors = gpurun.load(first)(values[:, :2].float())[:, 0] - values[:, 2]
    assert later.metrics["test_rmse"] == pytest.approx(errors.square().mean().sqrt().item(), 1e-3)
    assert later.metrics["test_r2"] > 0.9


def test_a_few_whole_amounts_stay_a_regression(table):
    first = trained(table("a.csv", "aby", amounts(200)))
    rows = [(a, b, 1000 + 50 * (at % 3)) for at, (a, b, _) in enumerate(amounts(30))]
    assert "test_rmse" in scored(first, table("b.csv", "aby", rows)).metrics


def test_other_columns_still_start_from_the_weights_with_a_warning(table, capsys):
    first = trained(table("a.csv", "aby", amounts(200)))
    later = trained(table("b.csv", "cdy", amounts(200)), start_from=first.id)
    assert "lack a, b" in capsys.readouterr().err.replace("'", "")
    assert later.metrics["test_r2"] > 0.9


def test_the_scaling_is_kept_unless_the_file_asks_for_another(capsys):
    first = trained(toy("pictures"), preprocess={"normalize": True})
    same = scored(first, toy("pictures"))
    assert same.metrics["test_loss"] == pytest.approx(first.metrics["test_loss"], rel=1e-6)
    assert not capsys.readouterr().err
    other = scored(first, toy("pictures"), preprocess={"normalize": False})
    assert other.metrics["test_loss"] != pytest.approx(first.metrics["test_loss"], rel=0.01)
    assert "not scaled as" in capsys.readouterr().err


def test_a_run_on_rows_of_another_range_resumes_exactly(table):
    first = trained(table("a.csv", "aby", amounts(200)))
    later = experiment(dataset=table("b.csv", "aby", amounts(80, low=60)), start_from=first.id)
    assert resume(stopped_at(later, 2))["weights_sha256"] == run(later).weights_sha256


def test_pictures_keep_their_size_and_classes(here):
    def folder(name, size, levels):
        for label, level in levels.items():
            (here / name / label).mkdir(parents=True)
            for number in range(20):
                Image.new("L", (size, size), level + number).save(
                    here / name / label / f"{number}.png"
                )
        return {"name": "image-folder", "path": name}

    levels = {"dark": 0, "grey": 110, "light": 230}
    first = trained(folder("a", 6, levels), preprocess={"normalize": True})
    del levels["dark"]
    assert scored(first, folder("b", 9, levels)).metrics["test_accuracy"] == 1


def test_arrays_keep_their_classes(here):
    labels = np.arange(90) % 3
    for name, rows in (("a.npz", labels), ("b.npz", labels[labels > 0])):
        np.savez(here / name, x=np.eye(3)[rows], y=rows * 10)
    first = trained({"name": "npz", "path": "a.npz"})
    assert scored(first, {"name": "npz", "path": "b.npz"}).metrics["test_accuracy"] == 1


def noise(count):
    draw = random.Random(0)
    return [(round(draw.gauss(0, 1), 5), draw.random(), draw.choice("pq")) for _ in range(count)]


@pytest.mark.parametrize(
    ("rows", "change", "warning"),
    [
        (noise(200), {}, None),
        (noise(200), {"seed": 1}, "now test rows, so the test scores will be too good. Set seed"),
        (noise(200), {"train.validation": 0.2}, "now held out"),
        (noise(200)[1:], {}, "now test rows"),
        (noise(200)[::-1], {}, "now test rows"),
        (noise(230), {}, "now test rows"),
    ],
)
def test_scoring_rows_that_were_trained_on_gets_a_warning(table, capsys, rows, change, warning):
    first = run(experiment(dataset=table("a.csv", "aby", noise(200))))
    run(experiment(dataset=table("b.csv", "aby", rows), start_from=first.id), **change)
    errors = " ".join(capsys.readouterr().err.split())
    assert warning in errors if warning else not errors


def test_the_trained_rows_are_counted_through_a_chain_of_runs(table):
    rows = noise(300)
    first = run(experiment(dataset=table("a.csv", "aby", rows[:100], test_fraction=0)))
    dataset = table("b.csv", "aby", rows[100:200], test_fraction=0)
    second = run(experiment(dataset=dataset, start_from=first.id))
    for part, count in ((rows[93:105] + rows[200:208], 12), (rows[200:], 0)):
        last = scored(second, table("c.csv", "aby", part, test_path="c.csv"))
        warnings = [note for note in last.record["notes"] if "too good" in note]
        assert [f"on {count} of the 20 rows" in note for note in warnings] == [True] * bool(count)


@pytest.mark.parametrize("file", ["", "checkpoint.safetensors"])
def test_an_unfinished_run_gives_its_last_saved_weights(here, file):
    folder = stopped_at(experiment(train={"epochs": 9}, preprocess={"normalize": True}), 8)
    document = experiment(start_from=str(folder / file))
    path = write(here, {key: value for key, value in document.items() if key not in SCORES_ONLY})
    wanted = run(experiment(preprocess={"normalize": True})).metrics["test_loss"]
    assert cli_json("exp", path)["metrics"]["test_loss"] == pytest.approx(wanted, rel=1e-6)


def test_another_number_of_classes_keeps_all_but_the_new_rows_of_the_head(capsys):
    first = run(experiment())
    later = run(experiment(dataset=toy("blobs", classes=4), start_from=first.id) | SCORES_ONLY)
    inputs = toys.blobs().test[0]
    torch.testing.assert_close(gpurun.load(later)(inputs)[:, :3], gpurun.load(first)(inputs))
    assert "4 classes in place of 3" in capsys.readouterr().err


def test_a_run_id_of_digits_is_still_an_id(here):
    first = run(experiment())
    first.path.rename(first.path.with_name("123456"))
    cli("exp", write(here, experiment()), "--set", "start_from=123456")


def test_no_epochs_score_with_other_metrics_and_change_no_weight(table, capsys):
    first = run(experiment(dataset=table("a.csv", "aby", noise(300)[:200])))
    dataset = table("b.csv", "aby", noise(300)[200:], test_path="b.csv")
    document = experiment(dataset=dataset, start_from=first.id, train={"metrics": ["macro-f1"]})
    later = run(document, **{"train.epochs": 0, "optimizer.name": "torch.optim:Adam"})
    assert (later.weights_sha256, capsys.readouterr().err) == (first.weights_sha256, "")
    assert run(later.path / "experiment.toml").metrics == later.metrics
    assert later.metrics.keys() == {"test_loss", "test_accuracy", "test_macro_f1"}
    assert "only evaluated" in cli("resume", later.id, "--set=train.epochs=1", status=2).stderr
    assert "cut to 0" in cli("resume", first.id, "--set=train.epochs=0", status=2).stderr
    run(document)
    assert "The test rows are the training rows" in capsys.readouterr().err


def test_rows_that_only_look_alike_are_no_leak(table, capsys):
    draw = random.Random(0)
    rows = [(draw.randrange(60), draw.randrange(50), draw.choice("pq")) for _ in range(900)]
    first = run(experiment(dataset=table("a.csv", "aby", rows[:700], test_fraction=0)))
    assert {row[:2] for row in rows[:700]} & {row[:2] for row in rows[700:]}
    scored(first, table("b.csv", "aby", rows[700:], test_path="b.csv"))
    assert not capsys.readouterr().err
    scored(first, table("b.csv", "aby", rows[500:], test_path="b.csv"))
    assert "too good" in capsys.readouterr().err


def test_a_run_without_digests_is_doubted_whatever_the_new_file_is_called(table, capsys):
    first = run(experiment(dataset=table("a.csv", "aby", noise(200))))
    stored = json.loads((first.path / "data.json").read_text())
    del stored["trained_rows"]
    (first.path / "data.json").write_text(json.dumps(stored))
    scored(first, table("b.csv", "aby", noise(200)[1:]))
    assert "has changed since" in capsys.readouterr().err


def test_the_loss_that_chose_one_output_for_two_classes_is_kept(table):
    dataset = table("a.csv", "aby", noise(200))
    first = run(experiment(dataset=dataset, train={"loss": "bce-with-logits"}))
    later = run(experiment(dataset=dataset, start_from=first.id))
    assert later.record["experiment"]["train"]["loss"]["name"] == "bce-with-logits"
    again = scored(scored(later, dataset), dataset)
    assert again.metrics["test_loss"] == pytest.approx(later.metrics["test_loss"])
    assert not any("The loss is" in note for note in again.record["notes"])
