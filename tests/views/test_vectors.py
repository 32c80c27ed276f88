import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpurun.views import vectors
from support import cli, cli_json, experiment, write

WIDE = """
import torch
def data(unused):
    rows = torch.rand(8, 200, generator=torch.Generator().manual_seed(0))
    return (rows, rows), (rows[:3], rows[:3])
"""


@pytest.mark.parametrize("columns", [60, 100])
def test_wide_rows_are_shortened_in_text_and_whole_for_programs(here, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    (here / "wide.py").write_text(WIDE)
    dataset = {"name": "wide.py:data", "unused": list(range(300))}
    predict = "predict", "last", "--values", ",".join(["0.25"] * 200)
    for command in (("exp", write(here, experiment(dataset=dataset))), ("show", "last"), predict):
        shown = cli(*command).stdout
        lines = [line for line in shown.splitlines() if "/" not in line and line.strip("- ")]
        assert max(map(len, lines)) <= columns
        assert " ... " in shown and "--json" in shown
    assert len(cli_json("show", "last")["predictions"][0]["prediction"]) == 200
    (row,) = csv.DictReader(io.StringIO(cli(*predict, "--csv").stdout))
    assert len(json.loads(row["prediction"])) == len(cli_json(*predict)[0]["prediction"]) == 200


@pytest.mark.parametrize(
    ("item", "shown"),
    [
        (list("gfedc"), "g f e d c"),
        ([0.123456, 7, None], "0.1235 7 -"),
        ([["a", "b"], ["c", "\n"]], r"[a b] [c \n]"),
        ("label " * 60 + "end", "label " * 60 + "end"),
        (["label" * 60], "label" * 60),
    ],
)
def test_a_short_vector_or_a_single_label_is_shown_whole(item, shown):
    table = vectors.table([[vectors.cell(item)]], ["prediction"], "--json")
    assert table.splitlines()[2:] == [shown]


@given(st.lists(st.floats(-1e15, 1e15), min_size=2, max_size=40), st.integers(9, 80))
def test_no_number_is_cut_in_two(numbers, room):
    whole = vectors.spelled(numbers)
    shown = vectors.shortened(whole, room)
    head, _, tail = (part.split() for part in shown.partition("..."))
    assert len(shown) <= room
    assert head == whole.split()[: len(head)]
    assert tail[::-1] == whole.split()[::-1][: len(tail)]


def test_a_wide_character_counts_twice(monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    row = vectors.table([[vectors.cell(["猫"] * 99)]], ["prediction"], "--json").splitlines()[2]
    assert 40 < len(row) + row.count("猫") <= 50
