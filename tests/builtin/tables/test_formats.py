"""Workbooks, Parquet, zip files and aligned columns give what the same CSV file gives."""

import sys
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import gpurun
from gpurun_builtin.tables.grid import text
from support import run

openpyxl, _ = pytest.importorskip("openpyxl"), pytest.importorskip("pyarrow")
RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "zip": RANDOM.choice(["01037", "02139"], 40),
        "day": pd.date_range("2020-01-01", periods=40, freq="5D"),
        "size": RANDOM.uniform(1, 9, 40).round(2),
        "rooms": pd.array([1, None, 3, 4] * 10, "Int64"),
        "town": RANDOM.choice(["Köln, West", 'the "old" one', "None"], 40),
        "new": RANDOM.random(40) < 0.5,
        "price": RANDOM.normal(size=40).round(6),
    }
)
WRITERS = {
    "csv": lambda path: FRAME.to_csv(path, index=False),
    "csv.zip": lambda path: FRAME.to_csv(path, index=False),
    "xlsx": lambda path: FRAME.to_excel(path, index=False),
    "parquet": lambda path: FRAME.set_index("zip").to_parquet(path),
    "xls": lambda path: FRAME.to_csv(path, index=False, sep="\t"),
}


@pytest.fixture
def saved(tmp_path):
    def saved(suffix):
        WRITERS[suffix](path := tmp_path / f"homes.{suffix}")
        return path

    return saved


def test_every_format_gives_the_same_weights_and_predicts_the_others(saved, build, read):
    paths = list(map(saved, WRITERS))
    document = {"model": "mlp", "train": {"epochs": 1}, "device": {"name": "cpu"}}
    tables = ({"name": "table", "path": str(path), "target": "price"} for path in paths)
    assert len({run(document | {"dataset": each}).weights_sha256 for each in tables}) == 1
    data = build("table", path=paths[2], target="price", test_fraction=0)
    for path in paths:
        rows = read("table", data, path)
        np.testing.assert_array_equal(rows.inputs, data.train[0])
        assert rows.columns["day"][1] == "2020-01-06" and rows.columns["Rooms"][:2] == ["1", ""]


def test_a_workbooks_sheets_and_lines(build, tmp_path):
    book = openpyxl.Workbook()
    for row in (["column", "meaning"], ["kind", "what it is"], ["x", "its size"]):
        book.active.append(row)
    for name, last in (("2023", 1.234), ("2024", "1,5")):
        sheet = book.create_sheet(name)
        for row in (["Homes"], [], ["x", "note", "kind"], [2, "two\nlines", "a"], [last, "", "b"]):
            sheet.append(row)
    book.save(path := tmp_path / "homes.xlsx")
    data = build("table", path=path, target="kind", features=["x"], test_fraction=0)
    assert data.train[0][:, 0].tolist() == pytest.approx([2, 1.234])
    assert "Read the sheet '2023'" in data.notes[0]
    with pytest.raises(gpurun.InputError, match="line 5, column 'x': '1,5'"):
        build("table", path=path, target="kind", sheet="2024")
    for sheet, last in {"2023": 1.234, "2024": 1.5}.items():
        data = build("table", path=path, target="kind", sheet=sheet, decimal=",")
        assert data.train[0][1, 0] == pytest.approx(last)
    with pytest.raises(gpurun.InputError, match="no sheet '2025'"):
        build("table", path=path, target="kind", sheet="2025")


@pytest.mark.parametrize("suffix", ["csv.zip", "xlsx", "parquet"])
def test_a_damaged_or_oversized_file_is_named(saved, build, monkeypatch, suffix):
    path = saved(suffix)
    with monkeypatch.context() as patch:
        patch.setattr(text, "MAX_LINES", 30)
        with pytest.raises(gpurun.InputError, match="over the limit of 30 lines"):
            build("table", path=path, target="price")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(gpurun.InputError, match=rf"homes\.{suffix} can't be"):
        build("table", path=path, target="price")


@pytest.mark.parametrize("suffix", ["csv.zip", "xlsx", "parquet"])
def test_the_limit_on_size_is_measured_unpacked(build, tmp_path, monkeypatch, suffix):
    frame, path = pd.DataFrame({"x": ["long " * 200] * 300, "y": 1}), tmp_path / f"big.{suffix}"
    {"csv.zip": frame.to_csv, "xlsx": frame.to_excel, "parquet": frame.to_parquet}[suffix](path)
    monkeypatch.setattr(text, "MAX_BYTES", 100_000)
    assert path.stat().st_size < 100_000
    with pytest.raises(gpurun.InputError, match="over the limit of 100,000 bytes"):
        build("table", path=path, target="y")


def test_a_stray_cell_far_out_in_a_sheet_is_refused_before_it_takes_memory(build, tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "y", 1
    book.save(path := tmp_path / "far.xlsx")
    with pytest.raises(gpurun.InputError, match="cells in a sheet"):
        build("table", path=path, target="y")


def test_a_zip_file_holds_one_table(build, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "data.zip", "w") as archive:
        archive.writestr("data/train.csv", "x,y\n1,a\n2,b\n")
        archive.writestr("__MACOSX/data/._train.csv", "\0")
    assert build("table", path=path, target="y").classes == ["a", "b"]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("test.csv", "x\n1\n")
    with pytest.raises(gpurun.InputError, match=r"holds data/train\.csv, test\.csv\. Unpack"):
        build("table", path=path, target="y")


@pytest.mark.parametrize("training", ["x;kind\n1,5;a\n2;b\n", 'x,kind\n"1,5",a\n2,b\n'])
def test_typed_numbers_do_not_follow_a_decimal_comma(load, read, tmp_path, training):
    for number in (1.234, Decimal("1.234")):
        pd.DataFrame({"x": [number]}).to_parquet(path := tmp_path / "new.parquet")
        assert read("table", load(training), path).inputs.item() == pytest.approx(1.234)


def test_parquet_says_what_to_install(saved, build, monkeypatch):
    path = saved("parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(gpurun.InputError, match="pip install pyarrow"):
        build("table", path=path, target="price")


@pytest.mark.parametrize("delimiter", [{}, {"delimiter": " "}])
@pytest.mark.parametrize("header", ["", "    x   name    y\n"])
def test_columns_aligned_by_spaces(load, read, write, delimiter, header):
    content = f'{header}  1.5   "a b"  10.25 \n 12.0   c       3.50\n'
    data = load(content, header=bool(header), target="y" if header else "3", **delimiter)
    assert data.train[0].tolist() == [[1.5, 1, 0], [12, 0, 1]]
    assert data.train[1].tolist() == [[10.25], [3.5]]
    assert read("table", data, write(content, "new.txt")).inputs.equal(data.train[0])


def test_single_spaces_may_part_empty_cells(load):
    data = load("kind x y\na  1\nb 2 3\n", delimiter=" ")
    np.testing.assert_array_equal(data.train[0], [[np.nan, 1], [2, 3]])
