import contextlib
import csv
import gzip
import io
from math import nan

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import gpurun
import real_data
from gpurun_builtin.tables import features
from gpurun_builtin.tables.grid import grid, layout, text
from support import table

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
CLEAN = """kind,town,length,mass
cat,Köln,1.5,3750
dog,Bonn,2.25,950
cat,Bonn,,12000
dog,,-4,1000
"""
INPUTS = [[0, 1, 1.5, 3750], [1, 0, 2.25, 950], [1, 0, nan, 12000], [0, 0, -4, 1000]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
HEADER, *LINES = CLEAN.splitlines()


DIALECTS = {
    "clean": CLEAN,
    "semicolons with decimal commas": GERMAN,
    "thousands points": GERMAN.replace("3750", "3.750").replace("12000", "12.000"),
    "thousands spaces": GERMAN.replace("3750", "3\u202f750").replace("12000", "12\xa0000"),
    "thousands commas": CLEAN.replace("3750", '"3,750"').replace("12000", '"12,000"'),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("2.25", '"2,25"'),
    "tabs": CLEAN.replace(",", "\t"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": f"Pets, by kind\n\nTarget,kind,,\n{CLEAN}",
    "sep line": f"sep=;\n{GERMAN}",
    "blank rows": CLEAN.replace("\n", "\n \n,,,\n"),
    "header case and spaces": CLEAN.replace(HEADER, " KIND ,Town, Length ,MASS "),
    "label case and spaces": CLEAN.replace("dog,,", " DOG ,,").replace("cat,Bonn", "cat,bonn "),
    "na": CLEAN.replace("Bonn,,", "Bonn,NA,").replace("dog,,", "dog,n/a,"),
    "dash": CLEAN.replace("Bonn,,", "Bonn, - ,"),
    "index": "\n".join([f",{HEADER}", *(f"{i},{line}" for i, line in enumerate(LINES))]),
    "id": "\n".join([f"PetId,{HEADER}", *(f"{i},{line}" for i, line in enumerate(LINES))]),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "all quoted": "\n".join('"' + line.replace(",", '", "') + '"' for line in CLEAN.split()),
    "line break in a cell": CLEAN.replace("Köln", '"Köln\nWest"'),
    "colour codes": CLEAN.replace("dog,,", "\x1b[32mdog\x1b[0m,,"),
    "totals": f"{CLEAN}Total,,-0.25,17700\n",
    "summaries": f"{CLEAN}Mittelwert,,0,4425\n,,,\nMin.,,-4,950\nMax.,,2,12000\nSumme:,,0,1\n",
    **{
        name: "\n".join(map("{},{}".format, [name, 1, 2, "", 4], CLEAN.splitlines()))
        for name in ("Nr", "Lfd. Nr.", "No", "S.No.", "#")
    },
    "joined files": "\n".join([HEADER, *LINES[:2], HEADER, *LINES[2:]]),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_files_as_people_save_them(load, dialect):
    data = load(DIALECTS[dialect])
    np.testing.assert_array_equal(data.train[0], INPUTS)
    assert data.train[1].tolist() == [0, 1, 0, 1] and data.classes == ["cat", "dog"]
    assert (data.task, data.tabular, data.train[0].dtype) == ("classification", True, torch.float32)


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (CLEAN.replace("950", "heavy"), {}, r"line 3, column 'mass': 'heavy'.*dataset\.missing"),
        (CLEAN.replace("950", "inf"), {}, "line 3, column 'mass': 'inf'"),
        (CLEAN.replace("950", "9" * 400), {}, "line 3, column 'mass'"),
        (CLEAN.replace("950", "10³"), {}, "line 3, column 'mass'"),
        (CLEAN.replace("950", "9,50"), {}, "line 3 has 5 cells, but line 1 has 4"),
        (CLEAN.replace(",950", ""), {}, "line 3 has 3 cells"),
        (CLEAN.replace("950", '"950'), {}, "line 3: a quote is never closed"),
        (CLEAN.replace("950", f'"{"x" * 131_073}"'), {}, "line 3.*limit of 131,072 characters"),
        ("kind;x\na;1.234\nb;950\n", {}, r"line 2.*1\.234 or 1234.*dataset\.decimal"),
        ('kind,x\na,"1,234"\nb,950\n', {}, r"line 2.*1234 or 1\.234.*dataset\.decimal"),
        (table(kind="ab" * 6, x=[f"{n} kg" for n in range(12)]), {}, "Remove any unit"),
        (table(kind=[0, 1, 0, "l"], x=range(4)), {}, "line 5, column 'kind'"),
        (CLEAN, {"decimal": ","}, "line 2, column 'length'"),
        (CLEAN, {"target": "kinds"}, r"dataset\.target.*Did you mean 'kind'"),
        (CLEAN, {"features": ["mas"]}, r"dataset\.features.*Did you mean 'mass'"),
        (CLEAN, {"features": ["kind"]}, "includes the target"),
        (CLEAN, {"task": "regression"}, "line 2, column 'kind'"),
        (CLEAN, {"encoding": "klingon"}, r"dataset\.encoding"),
        (CLEAN.encode() + b"cat,\x81,\x98,1", {}, r"not text in UTF-8.*dataset\.encoding"),
        (CLEAN.encode() + b"cat,\xf6,1,1", {"encoding": "utf-8"}, r"line 6.*dataset\.encoding"),
        (CLEAN.encode("utf-16")[:-1], {}, r"dataset\.encoding"),
        (CLEAN.replace("length", "mass"), {}, "columns 3, 4 are all called 'mass'"),
        (CLEAN.replace("dog", "cat"), {}, "1 different value"),
        ("1,2,3\n4,5,6\n", {}, r"dataset\.header"),
        (CLEAN.replace(",", ":"), {}, r"dataset\.delimiter"),
        ("kind,x\n,1\n,2\n", {}, "the target 'kind' is empty"),
        (HEADER, {}, "no rows"),
        ("\n\n", {}, "is empty"),
        (b"PK\x03\x04" + np.random.default_rng(0).bytes(2000), {}, "Save the table as CSV"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_wrong_or_ambiguous_is_named(load, content, options, cause):
    with pytest.raises(gpurun.InputError, match=cause):
        load(content, **options)


@pytest.mark.parametrize(
    ("content", "options", "inputs"),
    [
        ("kind;x\na;1.234\nb;950\n", {"decimal": ","}, [[1234], [950]]),
        ("kind;x\na;1.250\nb;950\n", {"decimal": "."}, [[1.25], [950]]),
        ("kind,x\na,1.250\nb,950\n", {}, [[1.25], [950]]),
        ("kind,x\na,1\nb,lost\n", {"missing": ["lost"]}, [[1], [nan]]),
        ("kind,x\nNA,1\nEU,2\n", {"missing": []}, [[1], [2]]),
        ("kind,x\na,1\nb,3+\n", {"categories": ["x"]}, [[1, 0], [0, 1]]),
        ("kind,x\na,None\nb,Brick\n", {}, [[0, 1], [1, 0]]),
        ("kind,x\na,True\nb,False\n", {}, [[0, 1], [1, 0]]),
        ("kind,x\na,1\nA,2\n", {"case_sensitive": True}, [[1], [2]]),
        ("kind,x,x,y\na,1,?!,5\nb,2,2,6\n", {"ignore": ["x"]}, [[5], [6]]),
        ("kind,id,y\na,1,5\nb,2,6\n", {"features": ["y", "id"]}, [[5, 1], [6, 2]]),
        ("1,5;2,5\n3,5;4,5\n", {"header": False, "target": "2"}, [[1.5], [3.5]]),
        ("a 1\nb 2\n", {"header": False, "target": "1", "delimiter": " "}, [[1], [2]]),
        ("kind,x\n猫,1\n犬,2\n".encode("shift_jis"), {"encoding": "shift_jis"}, [[1], [2]]),
    ],
)
def test_options_settle_it(load, content, options, inputs):
    np.testing.assert_array_equal(load(content, **options).train[0], inputs)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize(
    "labels", ["% +++", "★★★ ♠", "🎉🎉 😀", "±1 €€", "上海 東京", "coding=cp1252 é"]
)
def test_symbols_are_read_as_written(load, labels, encoding):
    data = load(table(kind=labels.split(), x=[1, 2]).encode(encoding))
    assert data.classes == labels.split()
    assert any("is not UTF-8" in note for note in data.notes) == ("utf-8" not in encoding)


@pytest.mark.parametrize("label", ["é", "”groß”", "ÉÈÀ"])
def test_windows_1252_is_noticed_late_in_a_file_and_named(load, label):
    data = load(table(kind=["a"] * 5000 + [label], x=range(5001)).encode("cp1252"))
    assert data.classes == ["a", label] and "read as cp1252" in data.notes[0]


def test_only_a_byte_order_mark_outranks_the_named_encoding(load):
    content = "kind,x\na,1\né,2\n"
    assert load(content, encoding="cp1252").classes == ["a", "Ã©"]
    assert load(content.encode("utf-8-sig"), encoding="cp1252").classes == ["a", "é"]


def test_notes_say_what_was_dropped(load):
    names = [f"Pet {letter}{n}x" for n, letter in enumerate("abc" * 10)]
    data = load(table(kind=["", *"ab" * 14, "a"], name=names, blank=[""] * 30, x=range(30)))
    assert data.train[0].tolist() == [[n] for n in range(1, 30)]
    notes = "\n".join(data.notes)
    assert "1 row with no 'kind'" in notes and "empty: blank" in notes and "them): name" in notes


@pytest.mark.parametrize("form", ["{}00 €", "{}%", "${}", "EUR {}", "{}.5kg", "{}0 m2", "-{} °C"])
def test_a_few_amounts_of_one_unit_are_refused(load, form):
    content = table(kind="ab" * 3, x=[*map(form.format, "12312"), ""])
    with pytest.raises(gpurun.InputError, match=r"line 2, column 'x'.*unit.*dataset\.categories"):
        load(content)
    assert load(content, categories=["x"]).train[0].shape == (6, 3)
    assert len(load(content, target="x").classes) == 3


@pytest.mark.parametrize(
    "labels", ["1st 2nd", "18+ 65+", "Q1 Q2", "1-2 1-3", "4WD none2", "Bo Max"]
)
def test_labels_that_resemble_amounts_or_summaries(load, labels):
    assert load(table(x=labels.split(), kind="ab")).train[0].tolist() == [[1, 0], [0, 1]]


def test_labels_keep_their_spelling_where_pandas_would_convert_them(load):
    assert load("kind,x\nTRUE,1\nfalse,2\nNA,3\n").classes == ["false", "TRUE"]
    # pandas types a long column piece by piece.
    codes = ["01"] * 300_000 + ["a", "b"] * 200_000
    assert load(table(kind=codes, x=[1] * len(codes))).classes == ["01", "a", "b"]


def test_dropped_rows_are_not_described(load):
    data = load("kind,x,y,z\na,1,,\nb,2,3,\n,,,4\n")
    assert {"Empty number cells: y (1).", "Dropped as empty: z."} <= set(data.notes)


def test_numeric_targets(load):
    classes = load(table(kind=[10, 2, "2.0", 10], x=range(4)))
    assert classes.classes == ["2", "10"] and classes.train[1].tolist() == [1, 0, 0, 1]
    times = [1_700_000_001, 1_700_000_002, 1_700_000_003]
    prices = load(table(kind=[0.1, 250_000.75, 3], time=times))
    assert prices.task == "regression" and prices.train[1].tolist() == [[0.1], [250_000.75], [3]]
    assert prices.train[0][:, 0].tolist() == times


def test_the_split_is_seeded_and_stratified(load):
    content = table(kind="a" * 80 + "b" * 20 + "c", x=range(101))
    data, again, other = (load(content, test_fraction=0.25, seed=seed) for seed in (1, 1, 2))
    assert data.test[1].bincount().tolist() == [20, 5]
    assert sorted(torch.cat([data.train[0], data.test[0]])[:, 0].tolist()) == list(range(101))
    assert torch.equal(data.test[0], again.test[0]) and not torch.equal(data.test[0], other.test[0])


def test_categories_come_from_the_training_rows_only(load):
    data = load(table(kind="ab" * 5, town="ABCDEFGHIJ"), test_fraction=0.2)
    assert torch.equal(data.train[0], torch.eye(8)) and not data.test[0].any()


def test_a_test_file_in_another_dialect(load, write):
    test_path = write("Mass;KIND;length;town\n7;Dog;0,5;Ulm\n", "test.csv")
    data = load(CLEAN, test_path=test_path, test_fraction=0.2, seed=None)  # No seed is needed.
    assert data.test[0].tolist() == [[0, 0, 0.5, 7]] and data.test[1].tolist() == [1]
    with pytest.raises(gpurun.InputError, match=r"test\.csv, line 2.*not in the training rows"):
        load(CLEAN, test_path=write(f"{HEADER}\nemu,Bonn,1,1\n", "test.csv"))


def test_predict(load, read, write):
    data = load(CLEAN)
    other = write("mass;note;Length;TOWN\n5;x;0,5;KÖLN\n;y;1;Ulm\n", "other.csv")
    rows = read("csv", data, write(CLEAN), other, ["bonn", "", "1.250"])
    expected = [*INPUTS, [0, 1, 0.5, 5], [0, 0, 1, nan], [1, 0, nan, 1.25]]
    np.testing.assert_array_equal(rows.inputs, expected)
    assert rows.inputs.dtype == torch.float32 and rows.names[5].endswith("other.csv:3")
    assert "TOWN = 'Ulm'" in rows.notes[0]
    for wrong, cause in [
        (["1"], "takes 3: town, length, mass"),
        (["Bonn", "long", "1"], "column 'length': 'long'"),
        (write("town,length\nBonn,1\n"), "no column 'mass'"),
    ]:
        with pytest.raises(gpurun.InputError, match=cause):
            read("csv", data, wrong)


def test_predict_keeps_a_row_of_empty_cells_in_its_place(load, read, write):
    rows = read("csv", load("kind,x,y\na,1,2\nb,3,4\n"), write("x,y\n1,2\n,\n\n3,4\n,\n"))
    np.testing.assert_array_equal(rows.inputs, [[1, 2], [nan, nan], [3, 4]])
    assert "line 3" in rows.notes[0]


def test_predict_prefers_the_training_dialect(load, read, write):
    named = load("x;kind\n1,5;a\n2.000;b\n")
    assert read("csv", named, write("x\n50,5\n1.250\n")).inputs.tolist() == [[50.5], [1250]]
    with pytest.raises(gpurun.InputError, match="no column 'y'"):
        read("csv", load("x;y;kind\n1,5;1;a\n2;2;b\n"), write("x\n50,5\n"))
    unnamed = load("1,5;a\n2,5;b\n", header=False, target="2")
    assert read("csv", unnamed, write("50,5\n")).inputs.tolist() == [[50.5]]


@pytest.mark.parametrize(
    "content",
    [
        *("x,y\n1,2,3\n", "x:y\n1:2\n", "1,2\n3,4\n", "x,x,y\n1,2,3\n", b"x,y\n\x81,1\n"),
        *("x,y\n1,2\n3,long\n", "x;y\n1.234;2\n"),
    ],
)
def test_predict_advises_no_option(load, read, write, content):
    with pytest.raises(gpurun.InputError, match=r"table\.csv") as caught:
        read("csv", load("kind,x,y\na,1,2\nb,3,4\n"), write(content))
    assert "dataset." not in str(caught.value)


def test_predict_keeps_a_cell_that_reads_like_advice(load, read):
    with pytest.raises(gpurun.InputError, match=r"'so: see dataset\.ignore' is not a finite"):
        read("csv", load("kind,x\na,1\nb,3\n"), ["so: see dataset.ignore"])


def test_predict_notes_numbers_far_from_the_training_rows(load, read):
    data = load("kind;mass;x\na;950;0,5\nb;6.300;1\n;99.000;1\n")
    assert read("csv", data, ["4.950", "1"]).notes == [
        "the row of values, column 'mass': 4.95 is far outside the training rows' range, "
        "950 to 6300."
    ]
    for mass, is_far in {
        "9000": True,
        "-2000": True,
        "7000": False,
        "500": False,
        "": False,
    }.items():
        assert bool(read("csv", data, [mass, "1"]).notes) == is_far


def test_a_row_of_values_is_named_so_for_the_command_line_and_for_python(load, read):
    data = load("kind,x,y\na,1,2\nb,3,4\n")
    with pytest.raises(gpurun.InputError, match=r"^the row of values has 3 values, but .* 2: x, y"):
        read("csv", data, ["1", "2", "3"])


def test_predict_without_a_header(load, read, write):
    data = load("a,1,2\nb,3,4\n", header=False, target="1")
    rows = read("csv", data, write("a,1,2\n", "all.csv"), write("5,6\n", "inputs.csv"))
    assert rows.inputs.tolist() == [[1, 2], [5, 6]]


@pytest.mark.parametrize(
    ("module", "limit"),
    [
        (text, "MAX_BYTES"),
        (text, "MAX_LINES"),
        (layout, "MAX_COLUMNS"),
        (grid, "MAX_CELLS"),
        (text, "MAX_CELLS"),
        (features, "MAX_CELLS"),
    ],
)
def test_limits(load, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 3)
    with pytest.raises(gpurun.InputError, match="over the limit of 3 "):
        load(CLEAN)


def test_the_limit_on_inputs_counts_all_splits(load, monkeypatch):
    monkeypatch.setattr(features, "MAX_CELLS", 9)
    with pytest.raises(gpurun.InputError, match="10 rows of 1 inputs"):
        load(table(kind="ab" * 5, x=range(10)), test_fraction=0.2)


def test_a_gzip_bomb_is_refused(load, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 2**24)
    with pytest.raises(gpurun.InputError, match="over the limit"):
        load(gzip.compress(bytes(2**23)) * 1000)


PIECES = [
    *',,;\t"\n\n\r .-01\0\x1f\x0c\x85é',
    "kind",
    "NA",
    "1e999",
    "1,234",
    "9" * 30,
    "True",
    "sum",
]


@seeded
@given(
    edits=st.lists(
        st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 12), st.sampled_from(PIECES)),
        max_size=5,
    ),
    junk=st.just(b"") | st.binary(max_size=4),
    target=st.sampled_from(["kind", "length"]),
)
def test_any_file_gives_rows_or_a_clear_error(load, read, write, edits, junk, target):
    content = CLEAN
    for start, length, piece in edits:
        content = content[:start] + piece + content[start + length :]
    with contextlib.suppress(gpurun.InputError):
        data = load(junk + content.encode(), target=target, test_fraction=0.3)
        assert len(data.train[0]) == len(data.train[1]) > 0 and not data.train[0].isinf().any()
    with contextlib.suppress(gpurun.InputError):
        rows = read("csv", load(CLEAN), write(junk + content.encode(), "new.csv"))
        assert len(rows.inputs) == len(rows.names)


@seeded
@given(
    cents=st.lists(st.integers(-(10**9), 10**9), min_size=2, max_size=6),
    marks=st.sampled_from([(".", ""), (".", ","), (".", "'"), (",", ""), (",", "."), (",", " ")]),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
@example(cents=[100000, 0], marks=(".", "'"), delimiter=",", quoting=0, encoding="utf-8")
@example(cents=[100000, 0], marks=(",", " "), delimiter=";", quoting=0, encoding="utf-8")
def test_what_the_csv_module_writes_is_read_back(load, cents, marks, delimiter, quoting, encoding):
    labels = ['é, "a"', "é; b|c"]
    spelling = str.maketrans({".": marks[0], ",": marks[1]})
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(
        [("x", "kind")]
        + [(f"{c / 100:,.2f}".translate(spelling), labels[i % 2]) for i, c in enumerate(cents)]
    )
    data = load(file.getvalue().encode(encoding))
    np.testing.assert_allclose(data.train[0][:, 0], np.array(cents) / 100, rtol=1e-6)
    assert data.classes == labels


@pytest.mark.real_data
def test_penguins(build):
    path = real_data.find("penguins.csv")
    data = build("csv", path=path, target="species", test_fraction=0)
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert [data.classes[i] for i in data.train[1]] == [row["species"] for row in rows]
    np.testing.assert_array_equal(
        data.train[0][:, 6], [float(r["body_mass_g"] or nan) for r in rows]
    )
    assert data.train[0].shape == (344, 9)
