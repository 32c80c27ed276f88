"""Which kind a column is taken for, and what the run says about it."""

from math import nan

import numpy as np
import pytest

import gpurun
import real_data
from support import table

KINDS = "ab" * 15
X = [n * 7 % 11 + n / 100 for n in range(30)]


def notes(data):
    return "\n".join(data.notes)


@pytest.mark.parametrize(
    "codes",
    [
        [f"{7590 + n}-VHVEG" for n in range(30)],
        [f"{n}{chr(65 + n % 26)}{chr(70 + n % 7)}" for n in range(30)],
        [f"PC {17599 + n}" if n % 4 == 0 else 330911 + n for n in range(30)],
        [f"{n * 31:05}" for n in range(30)],
    ],
    ids=lambda codes: codes[0],
)
def test_codes_that_never_repeat_are_identifiers(load, codes):
    data = load(table(kind=KINDS, ref=codes, x=X))
    assert data.train[0].shape == (30, 1) and "keeps them): ref" in notes(data)


@pytest.mark.parametrize(
    "codes", ["0 1 2 3+", "01037 02139 90210", "2-door 4-door", "101 102 A7 B8 C9"]
)
def test_codes_that_repeat_are_categories(load, codes):
    data = load(table(kind=KINDS, ref=(codes.split() * 30)[:30]))
    assert data.state["features"][0]["categories"] == sorted(codes.split())


@pytest.mark.parametrize("strays", [["n.v."], ["A7"], ["12O", "3l", "4S"], ["lost"] * 9])
@pytest.mark.parametrize("numbers", [range(30), X], ids=["whole", "decimal"])
def test_stray_words_among_numbers_are_an_error(load, strays, numbers):
    with pytest.raises(gpurun.InputError, match=r"line 2, column 'x'.*not a finite number"):
        load(table(kind=KINDS, x=[*strays, *numbers][:30]))


def test_zero_padded_classes_stay_as_typed(load, read):
    data = load(table(kind=["007", "042"] * 3, zip=["01037", "02139"] * 3))
    assert data.classes == ["007", "042"]
    assert read("table", data, ["02139"], ["1037"]).inputs.tolist() == [[0, 1], [1, 0]]


def test_zeros_that_only_pad_amounts_leave_them_numbers(load):
    data = load(table(kind=[f"{n:03}" for n in range(30)], x=["07", *range(29)]))
    assert data.task == "regression" and data.train[0][:2, 0].tolist() == [7, 0]
    padded = table(kind=KINDS, x=[f"{n:03}" for n in range(30)])
    assert load(padded, features=["x"]).train[0][:, 0].tolist() == list(range(30))


def test_numbers_that_are_categories_match_by_value(load, read, write):
    data = load(table(kind="abab", x=[1, "2.0", 2, "2.50"]), categories=["x"])
    assert data.train[0].argmax(1).tolist() == [0, 1, 1, 2]
    rows = read("table", data, write("x;y\n1,0;0\n2.00;0\n2,5;0\n20;0\n", "new.csv"))
    assert rows.inputs.tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize(
    ("last", "rows"),
    [
        ("Min,31,170,a", 4),
        ("Min,20,150,a", 4),
        ("Average,31,170,b", 4),
        ("Min,20,160,\nMax,40,185,", 5),
        ("Min,20,150,", 3),
        ("Count,3,3,all", 3),
        ("Max,40,180,", 3),
        ("Min,31,170,a\nTotal,121,665,", 4),
    ],
)
def test_a_last_row_is_a_summary_only_if_it_looks_like_one(load, last, rows):
    content = f"name,age,height,kind\nAnn,20,165,a\nBo,30,150,b\nCy,40,180,a\n{last}\n"
    assert len(load(content, target="age", task="regression").train[0]) == rows


def test_predict_answers_a_last_row_that_only_resembles_a_summary(load, read, write):
    data = load(table(grade=["Good", "Average", "Poor", "Good"], x=range(4), kind="abab"))
    for content, rows in {
        "grade,x\nGood,1\nAverage,2\n": 2,
        "name,grade,x\nMax,Poor,2\n": 1,
        "grade,x\nGood,1\nTotal,1\n": 1,
        "name,grade,x\nAnn,Good,1\nAverage,,1\n": 1,
    }.items():
        assert len(read("table", data, write(content, "new.csv")).inputs) == rows


def test_unnamed_last_columns(load):
    assert "unnamed: column 3" in notes(load("x,kind,\n1,a,checked\n2,b,\n"))
    with pytest.raises(gpurun.InputError, match="line 2 has 4 cells"):
        load("kind,x,\na,9,50,\nb,2,\n")


def test_emptiness_is_an_input(load, read):
    cabins = [f"C{n}x" if n < 24 else "" for n in range(30)]
    data = load(table(kind=KINDS, paid=[5, "", 6] * 10, cabin=cabins))
    np.testing.assert_array_equal(data.train[0][[0, 1, 29]], [[5, 0, 0], [nan, 1, 0], [6, 0, 1]])
    assert data.extra == {"numbers": [0]}
    rows = read("table", data, ["", "Z9"])
    np.testing.assert_array_equal(rows.inputs, [[nan, 1, 0]])
    assert not rows.notes


def test_a_row_without_inputs_is_named(load, read, write):
    rows = read("table", load(table(kind="ab", x=[1, 2])), write("x,note\n,(kg)\n1,\n", "new.csv"))
    assert len(rows.inputs) == 2 and rows.notes == ["Every input is empty in new.csv, line 2."]


def test_free_text_alone_is_sent_to_the_text_plugin(load):
    with pytest.raises(gpurun.InputError, match=r"free text.*gpurun-transformers") as caught:
        load(table(kind=KINDS, review=[f"a fine item number {n}" for n in range(30)]))
    assert "dataset.categories" not in str(caught.value)


def test_several_targets(load, write):
    content = table(x=[1, 2, 3], y=[1, "", 0], z=[5, 6, 7], kind="aba")
    data = load(content, target=["Z", "y"], test_path=write("y,z,x,kind\n9,8,1,a\n", "test.csv"))
    assert data.train[1].tolist() == [[5, 1], [7, 0]] and data.test[1].tolist() == [[8, 9]]
    assert data.target_names == ["z", "y"] and data.lines == {"train": [2, 4], "test": [2]}
    with pytest.raises(gpurun.InputError, match="'kind' holds classes"):
        load(content, target=["y", "kind"])
    with pytest.raises(gpurun.InputError, match="twice"):
        load(content, target=["y", "Y"])


def test_a_target_that_may_be_class_codes(load):
    codes = [n * 8 % 21 for n in range(105)]
    assert len(load(table(species_id=codes, x=range(105)), target="species_id").classes) == 21
    data = load(table(kind=codes, x=range(105)))
    assert data.task == "regression" and "only 21 whole values" in notes(data)
    assert "whole values" not in notes(load(table(kind=codes, x=range(105)), task="regression"))


def test_a_column_that_gives_the_target_away_is_named(load):
    random = np.random.default_rng(0)
    amount, noise = np.sort(random.normal(size=300)), random.normal(size=(2, 300))
    innocent = {"x": amount + noise[0], "group": random.choice(["u", "v"], 300), "same": [1] * 300}
    for target, telling in [
        (amount, amount**3 + noise[1] / 1e3),
        (np.where(amount > 0, "a", "b"), amount),
        (np.where(amount > 0, "a", "b"), np.where(amount > 0, "yes", "no")),
    ]:
        assert "away" not in notes(load(table(kind=target, **innocent)))
        assert "\n'z' alone gives" in notes(load(table(kind=target, z=telling, **innocent)))


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "target", "gives_away"),
    [
        ("kaggle-titanic-train", "Survived", None),
        ("house-train", "SalePrice", None),
        ("telco", "Churn", None),
        ("wine-red", "Quality", None),
        ("wine-white", "Quality", None),
        ("bank", "Subscribed", None),
        ("bike-day", "cnt", None),
        ("california", "median_house_value", None),
        ("credit", "default", None),
        ("insurance", "charges", None),
        ("mpg", "mpg", None),
        ("planets", "method", None),
        ("taxis", "fare", "total"),
        ("titanic", "survived", "alive"),
    ],
)
def test_public_tables_as_downloaded(build, name, target, gives_away):
    import pandas as pd

    path = real_data.find(f"tables/{name}.csv")
    data = build("table", path=path, target=target, test_fraction=0)
    found = (
        [data.classes[i] for i in data.train[1]] if data.classes else data.train[1][:, 0].tolist()
    )
    assert found == pd.read_csv(path)[target].astype(str if data.classes else float).tolist()
    named = [note.split("'")[1] for note in data.notes if "away" in note]
    assert named == ([gives_away] if gives_away else [])
