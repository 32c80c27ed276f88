"""From a table to a result that can be judged, and to predictions that can be handed in."""

import csv
import json
import shutil

import numpy as np
import pytest

import real_data
from support import XOR, cli, cli_json, run, table

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=60).round(4)
Y = (3 * X + 50 + RANDOM.normal(size=60)).round(4)
KIND = np.where(X > 0.5, "=high", "low")


def train(here, target, name="table", model="mlp", **columns):
    (here / "data.csv").write_text(table(**{"id": range(60), "x": X} | columns))
    dataset = {"name": name, "path": "data.csv", "target": target}
    return run({"model": model, "dataset": dataset, "train": {"epochs": 3}, "device": "cpu"})


def rows_of(path):
    return list(csv.reader(path.read_text().splitlines()))


def test_the_baseline_answers_by_the_training_rows(here):
    (here / "test.csv").write_text("x,y,kind\n0,40,=high\n1,60,=high\n2,53,low\n")
    (here / "data.csv").write_text(table(x=X, y=Y, kind=KIND))
    dataset = {"name": "table", "path": "data.csv", "test_path": "test.csv", "target": "y"}
    document = {"model": "mlp", "dataset": dataset, "train": {"epochs": 1}}
    errors = np.array([40, 60, 53]) - Y.mean()
    found = run(document).record["baseline"]
    assert found["test_rmse"] == pytest.approx(np.sqrt((errors**2).mean()))
    assert found["test_mae"] == pytest.approx(np.abs(errors).mean())
    found = run(document, **{"dataset.target": "kind", "train.metrics": ["auc"]}).record["baseline"]
    assert found == pytest.approx({"test_accuracy": 1 / 3, "test_auc": 0.5})
    shown = cli("show", "last").stdout
    assert "test_accuracy 0.3333, test_auc 0.5 (always the commonest class)" in shown


def test_a_file_to_hand_in(here):
    train(here, "KIND", kind=KIND)
    (here / "new.csv").write_text('Note;ID;x\n"@SUM(A1)";007;2\nplain;1e3;-2\n')
    cli("predict", "last", "new.csv", "--keep", "ID", "-o", "out.csv")
    answers = cli_json("predict", "last", "new.csv", "--keep", "note")
    classes = [row["prediction"].replace("=", "'=") for row in answers]
    assert rows_of(here / "out.csv") == [["ID", "kind"], ["007", classes[0]], ["1e3", classes[1]]]
    assert answers[0]["kept"] == {"note": "@SUM(A1)"}

    cli("predict", "last", "new.csv", "--keep", "Note", "--probabilities", "-o", "out.csv")
    header, first, _ = rows_of(here / "out.csv")
    assert header == ["Note", "kind", "probability_=high", "probability_low"]
    assert first[0] == "'@SUM(A1)"
    assert [*map(float, first[2:])] == pytest.approx([*answers[0]["probabilities"].values()])
    printed = cli("predict", "last", "new.csv", "--keep", "ID", "--probabilities", "--csv").stdout
    assert printed.startswith("ID,prediction,probability,probability_=high,probability_low\n007,")


def test_a_lone_sign_is_no_formula(here):
    train(here, "y", y=np.where(X > 0, "+", "-"))
    cli("predict", "last", "data.csv", "-o", "out.csv")
    assert {row[0] for row in rows_of(here / "out.csv")[1:]} == {"+", "-"}


def test_several_targets_get_a_column_each(here):
    train(here, ["y", "z"], y=Y, z=-Y)
    cli("predict", "last", "data.csv", "--keep", "y", "-o", "out.csv")
    header, first, *_ = rows_of(here / "out.csv")
    assert header == ["y", "predicted_y", "z"]
    assert [*map(float, first)] == pytest.approx([Y[0], Y[0], -Y[0]], abs=6)


def test_what_cannot_be_written_is_refused_and_nothing_is_lost(here):
    train(here, "y", y=Y)
    shutil.copy("data.csv", "new.csv")
    for flags, cause in [
        (["--keep", "idd", "-o", "out.csv"], "no column 'idd'. Did you mean 'id'"),
        (["--probabilities", "-o", "out.csv"], "does not predict one class"),
        (["-o", "./new.csv"], "would replace"),
        (["-o", "data.csv"], "would replace"),
        (["-o", "out.xlsx"], "must end in .csv"),
        (["-o", "none/out.csv"], "no folder"),
    ]:
        assert cause in cli("predict", "last", "new.csv", *flags, status=2).stderr
    assert not (here / "out.csv").exists()
    assert rows_of(here / "new.csv") == rows_of(here / "data.csv")


def test_other_data_keeps_its_input(here):
    run(XOR, **{"train.epochs": 1, "model.hidden": 4})
    cli("predict", "last", "--values", "0,1", "--keep", "input", "-o", "out.csv")
    assert [row[0] for row in rows_of(here / "out.csv")] == ["input", "0,1"]


@pytest.mark.real_data
def test_kaggles_titanic(here):
    path = real_data.find("tables/kaggle-titanic-train.csv")
    dataset = {"name": "table", "path": str(path), "target": "Survived"}
    assert run({"model": "mlp", "dataset": dataset, "train": {}}).metrics["test_accuracy"] > 0.72
    new = path.with_name("kaggle-titanic-test.csv")
    cli("predict", "last", new, "--keep", "PassengerId", "-o", "submission.csv")
    header, *rows = rows_of(here / "submission.csv")
    assert header == ["PassengerId", "Survived"] and {row[1] for row in rows} == {"0", "1"}
    assert [row[0] for row in rows] == [row[0] for row in rows_of(new)[1:]]


def test_the_report_names_the_worst_rows_by_their_line(here):
    result = train(here, "<b>y", **{"<b>y": ["", *Y[1:]]})
    (output,) = json.loads((result.path / "evaluation.json").read_text())["outputs"]
    answers = cli_json("predict", "last", "data.csv")
    errors = [abs(np.subtract(*row["point"])) for row in output["worst"]]
    assert errors == sorted(errors, reverse=True) and len(output["points"]) == 12
    for row in output["worst"]:
        expected = [Y[row["line"] - 2], answers[row["line"] - 2]["prediction"]]
        assert row["point"] == pytest.approx(expected)
    other = train(here, "kind", kind=RANDOM.choice(["a", "b"], 60))
    (mistake, *_) = json.loads((other.path / "evaluation.json").read_text())["mistakes"]
    assert rows_of(here / "data.csv")[mistake["line"] - 1][2] == "ab"[mistake["target"]]
    cli("report", result.id, other.id, "-o", "page.html")
    page = (here / "page.html").read_text()
    assert "Predicted against true: &lt;b&gt;y" in page and "always the mean" in page
    assert all(f"<tr><td>{row['line']}<td" in page for row in (output["worst"][0], mistake))


GAPPY = {"y": Y, "gappy": [1, "", 2] * 20, "day": [f"2020-01-{n % 3 + 1:02}" for n in range(60)]}


@pytest.mark.parametrize(
    "model", ["mlp", {"name": "torch.nn:Linear", "in_features": 4, "out_features": 1}]
)
def test_csv_is_another_name_for_table_whatever_the_model(here, model):
    as_csv = train(here, "y", "csv", model, **GAPPY)
    as_table = train(here, "y", "table", model, **GAPPY)
    assert as_csv.weights_sha256 == as_table.weights_sha256
    assert "coding" not in as_csv.experiment["dataset"]


def test_coding_1_gives_the_inputs_of_release_0_1_0(here):
    (here / "data.csv").write_text(table(x=X, **GAPPY))
    linear = {"name": "torch.nn:Linear", "in_features": 5, "out_features": 1}
    dataset = {"name": "table", "path": "data.csv", "target": "y", "coding": 1}
    run({"model": linear, "dataset": dataset, "train": {"epochs": 3}})
    assert len(cli_json("predict", "last", "data.csv")) == 60
