"""Labels that are random for each original, patient or period can only score as the baseline."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import gpurun
from support import assert_resumes_exactly, built, history, run

UNITS = 150
MEMORIZER = {
    "model": {"name": "mlp", "widths": [128]},
    "optimizer": {"lr": 0.02},
    "train": {"epochs": 60, "batch_size": "all", "evaluate_every_epochs": 60},
}


def memorizing(dataset, seed=0, **train):
    return MEMORIZER | {"dataset": dataset, "seed": seed, "train": MEMORIZER["train"] | train}


def table(frame, **options):
    return {"name": "table", "frame": frame, "target": "y", **options}


def frame_of(kind, seed):
    """Four rows for each unit, which share a coin flip and nearly all their inputs."""
    draw = np.random.default_rng(seed)
    units = np.repeat(np.arange(UNITS), 4)
    inputs = draw.normal(size=(UNITS, 12))[units]
    if kind != "copies":
        inputs += draw.normal(0, 0.01, inputs.shape)
    frame = pd.DataFrame(inputs.round(4)).add_prefix("x")
    frame["y"] = draw.choice(["a", "b"], UNITS)[units]
    if kind == "periods":
        return frame.assign(day=pd.date_range("2020-01-01", periods=len(frame)))
    if kind == "patients":
        frame["PatientID"] = units
    return frame.assign(id=range(len(frame))).sample(frac=1, random_state=seed)


def notes_of(document):
    with built(document) as training:
        return " ".join(message.text for message in training.inbox.take())


def assert_chance(scores, units):
    """Within three standard errors of a coin that is flipped once for each unit."""
    assert abs(np.mean(scores) - 0.5) < 3 * 0.5 / (units * len(scores)) ** 0.5


@pytest.mark.parametrize("kind", ["copies", "patients", "periods"])
def test_a_tables_test_and_validation_rows_score_as_a_coin(kind):
    results = [run(memorizing(table(frame_of(kind, n)), n, validation=0.25)) for n in range(4)]
    assert_chance([each.metrics["test_accuracy"] for each in results], 30)
    assert_chance([each.metrics["validation_accuracy"] for each in results], 30)
    leaking = run(memorizing(table(frame_of(kind, 0), split="random")))
    assert leaking.metrics["test_accuracy"] > 0.9


@pytest.mark.parametrize("kind", ["copies", "patients", "periods"])
@pytest.mark.parametrize("given_as", ["table", "tensors"])
def test_folds_score_as_a_coin(kind, given_as):
    frame = frame_of(kind, 0)
    dataset = table(frame, test_fraction=0)
    if given_as == "tensors":
        rows = (
            torch.tensor(frame.filter(like="x").to_numpy("f")),
            torch.tensor(list(frame.y == "a")),
        )
        dataset = gpurun.Data(train=rows, groups=frame.get("PatientID"), times=frame.get("day"))
    results = [run(memorizing(dataset, fold, folds=3)) for fold in range(3)]
    assert_chance([each.metrics["validation_accuracy"] for each in results], 37)
    trained = [each.record["data"]["rows"]["train"] for each in results]
    assert trained == ([150, 300, 450] if kind == "periods" else pytest.approx([400] * 3, abs=4))


@pytest.mark.parametrize("cache", [False, True])
def test_the_copies_in_a_dataset_stay_together(cache):
    frame = frame_of("copies", 0)
    inputs = torch.tensor(frame.filter(like="x").to_numpy("f"))
    rows = torch.utils.data.StackDataset(inputs, torch.tensor(list(frame.y == "a")).long())
    with built(memorizing(rows, validation=0.3, cache=cache)) as training:
        validated = inputs[training.splits["validation"].rows]
    assert len(validated) == pytest.approx(180, abs=4)
    assert len(validated.unique(dim=0)) * 4 == len(validated)


@pytest.mark.parametrize("memory", [0, 100])
@pytest.mark.parametrize("kind", ["copies", "patients"])
def test_pictures_that_belong_together_stay_together(here, kind, memory):
    draw = np.random.default_rng(0)
    (here / "p").mkdir()
    lines = ["file,label,patient" if kind == "patients" else "file,label"]
    for unit in range(20):
        pixels = draw.integers(256, size=(4, 4), dtype=np.uint8)
        pixels[0, 0] = unit
        for number in range(3):
            pixels[1, 1] += kind == "patients"
            Image.fromarray(pixels).save(f"p/{unit}-{number}.png", compress_level=number)
            lines.append(f"{unit}-{number}.png,{'ab'[unit % 2]}" + f",{unit}" * (kind != "copies"))
    (here / "labels.csv").write_text("\n".join(lines))
    dataset = {"name": "image-folder", "path": "p", "labels": "labels.csv", "target": "label"}
    with built(memorizing(dataset | {"max_memory_mb": memory}, validation=0.25)) as training:
        for name in ("test", "validation"):
            units = training.splits[name].first(60)[0][:, 0, 0, 0]
            assert units.unique(return_counts=True)[1].tolist() == [3] * 4


def test_only_a_date_whose_order_the_rows_are_in_splits_by_time():
    draw = np.random.default_rng(0)
    days = pd.date_range("2021-01-01", periods=400)
    frame = pd.DataFrame({"x": draw.normal(size=400), "y": draw.normal(size=400)})
    visits = np.sort(draw.choice(days, (100, 4)), axis=1).flatten()
    cases = {
        "by the time in 'd', whose order the rows are in": [
            {"d": days},
            {"d": days[::-1]},
            {"d": np.tile(days[:100], 4), "shop": np.repeat(list("abcd"), 100)},
        ],
        "the rows of each 'who' are in": [{"d": visits, "who": np.arange(400) // 4}],
        "Split: at random": [
            {"d": draw.permutation(days)},
            {"d": np.repeat(draw.choice(days, 20), 20), "who": np.arange(400) // 20},
            {"d": pd.Series(days).where(frame.x > 0)},
            {"d": [f"{hour % 24:02}:00" for hour in range(400)]},
        ],
    }
    for said, tables in cases.items():
        for columns in tables:
            assert said in notes_of(memorizing(table(frame.assign(**columns))))
    assert "by the time" in notes_of(memorizing(table(frame.assign(d=days), ignore=["d"])))
    years = frame.assign(year=draw.integers(2000, 2010, 400))
    assert "the latest" in notes_of(memorizing(table(years, time="year")))
    with pytest.raises(gpurun.InputError, match=r"name it in dataset\.time"):
        run(memorizing(table(frame, split="time")))


def test_when_an_id_is_an_input_and_when_it_asks(here):
    frame = frame_of("patients", 0).drop(columns="id")

    def inputs(frame, **options):
        with built(memorizing(table(frame, **options))) as training:
            return [feature["name"] for feature in training.setup.state["features"]]

    frame[frame.PatientID < 10].to_csv("known.csv", index=False)
    frame.assign(PatientID=frame.PatientID + 1000, x0=1).to_csv("new.csv", index=False)
    dated = frame.assign(day=pd.date_range("2020-01-01", periods=len(frame)), y=frame.x1.round(4))
    assert "PatientID" not in inputs(frame) + inputs(frame, test_path="new.csv")
    assert "PatientID" in inputs(dated) and "PatientID" in inputs(frame, test_path="known.csv")
    assert "store_id" in inputs(frame.assign(store_id=frame.PatientID % 5))
    assert "'PatientID' stay together" in notes_of(memorizing(table(frame, ignore=["PatientID"])))
    ratings = frame.assign(item_id=np.arange(len(frame)) % 40)
    with pytest.raises(gpurun.InputError, match=r"'PatientID', 'item_id'.*dataset\.split"):
        inputs(ratings)
    assert inputs(ratings, split="random")[-2:] == ["PatientID", "item_id"]
    assert inputs(ratings, group="item_id")[-1] == "PatientID"


def test_given_test_rows_that_were_trained_on_are_counted_and_the_others_scored_apart():
    torch.manual_seed(0)
    x = torch.randn(400, 12)
    y = torch.randint(2, (400,))
    result = run(memorizing(((x[:300], y[:300]), (x[150:], y[150:]))))
    assert "include 150 of the 250 test rows" in " ".join(result.record["notes"])
    is_right = gpurun.load(result)(x).argmax(1) == y
    assert result.metrics["test_accuracy"] == pytest.approx(is_right[150:].float().mean())
    assert result.metrics["test_unseen_accuracy"] == pytest.approx(is_right[300:].float().mean())


@pytest.mark.parametrize("kind", ["copies", "periods"])
def test_a_fold_does_not_pick_the_epoch_that_it_scores(here, kind):
    frame_of(kind, 0).to_csv("t.csv", index=False)
    early_stop = {"metric": "validation_accuracy", "patience": 30}
    dataset = {"name": "table", "path": "t.csv", "target": "y"}
    document = memorizing(dataset, folds=3, early_stop=early_stop, epochs=20)
    result = assert_resumes_exactly(document, [7])
    lines = [line["metrics"] for line in history(result.path)]
    steered_by = [line["stopping_accuracy"] for line in lines]
    best = steered_by.index(max(steered_by))
    assert result.record["best_epoch"] == best + 1
    assert result.metrics["validation_accuracy"] == lines[best]["validation_accuracy"]


def test_a_module_that_is_trained_again_warns_of_the_rows_that_it_has_seen():
    torch.manual_seed(0)
    net = nn.Linear(5, 2)
    first_weights = copy.deepcopy(net.state_dict())
    job = {"dataset": (torch.randn(200, 5), torch.randint(2, (200,)))}
    job["train"] = {"epochs": 1, "validation": 0.2}

    def warnings(model, seed):
        notes = run(job | {"model": model}, seed=seed).record["notes"]
        return [note for note in notes if "has trained on" in note]

    assert not warnings(net, 0) and not warnings(net, 0)
    assert warnings(copy.deepcopy(net), 1) and warnings(gpurun.load("last"), 2)
    net.load_state_dict(first_weights)
    assert not warnings(net, 3)


def test_a_sweeps_verdict_says_that_the_seeds_share_a_split_by_time():
    document = memorizing(table(frame_of("periods", 0)), epochs=1)
    study = gpurun.sweep(document, vary={"optimizer.lr": [0.1, 0.2]}, seeds=2, quiet=True)
    assert "The seeds share one split, by time" in study.record["verdict"]
    assert len({trial["fingerprint"] for trial in study.record["trials"]}) == 1


def test_a_date_or_an_empty_cell_that_gives_the_target_away_is_named():
    draw = np.random.default_rng(0)
    left = draw.random(300) < 0.3
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(draw.integers(300, size=300), "D")
    frame = pd.DataFrame({"x": draw.normal(size=300), "joined": days, "y": left})
    frame["seen"] = days + pd.to_timedelta(400 * left, "D")
    frame["cancelled"] = pd.Series(days).where(left)
    frame["comment"] = pd.Series([f"matter {number}" for number in range(300)]).where(left)
    assert "Each of 'seen', 'cancelled', 'comment' alone" in notes_of(memorizing(table(frame)))


def test_a_patient_whose_label_never_changes_wins_over_the_order_of_their_visits():
    frame = frame_of("patients", 0).sort_values("PatientID")
    frame["day"] = np.tile(pd.date_range("2020-01-01", periods=4), UNITS)
    frame["visit_id"] = np.arange(len(frame)) // 2
    assert "'PatientID' stay together" in notes_of(memorizing(table(frame)))
    frame["y"] = np.arange(len(frame)) % 2
    assert "by the time in 'day'" in notes_of(memorizing(table(frame)))


def test_numbers_named_as_a_time_are_one_and_a_categorys_id_is_no_group():
    frame = frame_of("copies", 0).assign(category_id=np.arange(4 * UNITS) % 30)
    assert "Split: at random" in notes_of(memorizing(table(frame)))
    assert "Split: at random" in notes_of(memorizing(table(frame.assign(day=np.arange(600) % 30))))
    assert "in 'day'" in notes_of(memorizing(table(frame.assign(day=43_000 + np.arange(600)))))
    stamped = frame.assign(Timestamp=1_700_000_000 + 60 * np.arange(len(frame)))
    assert "by the time in 'Timestamp'" in notes_of(memorizing(table(stamped)))
