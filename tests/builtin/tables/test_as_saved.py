"""Tables as people save them give what their clean twins give, or an error that names the cause."""

import csv
import io
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch

import gpurun
from support import run, table

RANDOM = np.random.default_rng(0)
SHOPS = [
    [f"shop {number}", int(RANDOM.integers(10, 99)), round(RANDOM.uniform(100, 999), 2)]
    for number in range(40)
]
STAFF = sum(shop[1] for shop in SHOPS)
SALES = round(sum(shop[2] for shop in SHOPS), 2)


def as_csv(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def shops(*more_lines):
    return as_csv([["shop", "staff", "kind"], *SHOPS]) + "".join(f"{line}\n" for line in more_lines)


def notes(data):
    return "\n".join(data.notes)


def assert_same(data, twin):
    np.testing.assert_array_equal(data.train[0], twin.train[0])
    assert torch.equal(data.train[1], twin.train[1]) and data.classes == twin.classes


def as_stored_by_0_2(data):
    return {key: value for key, value in data.state.items() if key != "reading"}


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", "город Москва Казань да нет"),
        ("cp1251", "town a b да нет"),
        ("cp932", "都道府県 東京都 大阪府 いいえ はい"),
        ("cp949", "자치구 종로구 강남구 아니오 예"),
        ("gb18030", "城市名称 北京市 上海市 不合格 合格"),
        ("cp1252", "temp°C a b c d"),
        ("cp1252", "Größe Köln Münster groß klein"),
        ("cp1252", "quantité Besançon Orléans déjà été"),
        ("cp1252", "população Belém Maceió não sim"),
        ("cp1252", "N° Hämeenlinna Jyväskylä ei kyllä"),
    ],
)
def test_a_code_page_gives_what_utf_8_gives(load, read, write, encoding, words):
    name, first, second, *classes = words.split()
    content = table(**{name: [first, first, second, second] * 10}, x=range(40), kind=classes * 20)
    data = load(content.encode(encoding))
    assert data.classes == classes and f"read as {encoding}" in data.notes[0]
    assert_same(data, load(content))
    # One row is too little to tell its code page from.
    for new_encoding in (encoding, "utf-8"):
        new = write(f"{name},x\n{second},2\n".encode(new_encoding), "new.csv")
        assert torch.equal(read("csv", data, new).inputs, data.train[0][2:3])


def test_a_header_alone_shows_the_code_page(load):
    content = table(возраст=range(900), вес=range(900), цена=range(900))
    assert load(content.encode("cp1251"), target="цена").target_names == ["цена"]


def test_an_unknown_column_points_to_the_encoding_unless_that_is_utf_8(load):
    content = "wielkość,x\na,1\nb,2\n"
    with pytest.raises(gpurun.InputError, match=r"no column 'wielkość'.*dataset\.encoding"):
        load(content.encode("cp1250"), target="wielkość")
    with pytest.raises(gpurun.InputError, match="no column") as caught:
        load(content, target="size")
    assert "encoding" not in str(caught.value)


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("strays", [('"Big pipe', 'pipe 12"'), ('"', '"')])
@pytest.mark.parametrize("places", [(10, 40), (0, 59), (3, 4)])
def test_stray_quotes_swallow_no_rows(load, read, write, delimiter, strays, places):
    rows = [["pipe", number, "ab"[number % 2]] for number in range(60)]
    for place, stray in zip(places, strays, strict=True):
        rows[place][0] = stray
    rows.insert(0, ["item", "x", "kind"])
    content = "".join(delimiter.join(map(str, row)) + "\n" for row in rows)
    data = load(content)
    assert_same(data, load(as_csv(rows)))
    assert f"line {places[0] + 2}" in notes(data)
    assert torch.equal(read("csv", data, write(content, "new.csv")).inputs, data.train[0])


@pytest.mark.parametrize("text_first", [True, False])
def test_cells_that_truly_span_lines_stay_whole(write, text_first):
    texts = ["Good, really\nloved it", "Good\nloved it, really", "a, b\nc, d\ne, f", "plain"] * 3
    step = 1 if text_first else -1
    rows = [[text, "ab"[number % 2]][::step] for number, text in enumerate(texts)]
    path = write(as_csv([["text", "kind"][::step], *rows]))
    found = gpurun.read_table(path, ["text"], labels=["kind"])
    assert found.columns["text"] == [" ".join(text.split()) for text in texts]


@pytest.mark.parametrize(
    "closing",
    [
        [f"Итого,{STAFF},{SALES}"],
        [f"合計,{STAFF},{SALES:.0f}"],
        [f'Total general,"{STAFF:,}","{SALES:,}"'],
        [f",{STAFF},{SALES}"],
        [f"합계,,{SALES}"],
        [f"总计,{STAFF / 40},{SALES}"],
        [",,", f"平均,{STAFF / 40:.1f},{SALES / 40:.2f}", f"合計,{STAFF},{SALES}"],
        [f"Razem,{STAFF},{SALES}", "", "Źródło: GUS"],
        [",,", "Source: the town office,,"],
        ["* provisional"],
        ["", "Source: the town office, 2020"],
        ["", "Notes,,", "Sales are in thousands,,", "", "Source:,the town office,"],
    ],
    ids=lambda lines: lines[-1][:12],
)
def test_totals_and_footnotes_are_skipped(load, read, write, closing):
    data = load(shops(*closing))
    assert_same(data, load(shops()))
    assert "Skipped as" in notes(data)
    assert len(read("csv", data, write(shops(*closing), "new.csv")).inputs) == 40


@pytest.mark.parametrize(
    ("header", "spanning"),
    [
        ("n,kind,note", '2,b,"Sizes:\n10,12,14"'),
        ("n,note,kind", '2,"Flat 2, Elm House\n12, High Street",b'),
        ("kind,note", '2,"My scores:\n10, easily\n9, just"'),
    ],
)
def test_lines_of_a_cell_that_only_have_a_rows_width_stay_one_row(write, header, spanning):
    plain = [{"n": row, "kind": row % 2, "note": f"note {row}"} for row in range(8)]
    if "n," in header:
        plain = [row | {"kind": "ab"[row["kind"]]} for row in plain]
    lines = [",".join(str(row[name]) for name in header.split(",")) for row in plain]
    found = gpurun.read_table(write("\n".join([header, spanning, *lines])), ["note"])
    assert len(found.lines) == 9 and "joins several lines into one row" in found.notes[0]


@pytest.mark.parametrize(
    "content",
    [
        "name,age,colour,kind\nAnn,600,red,2.5\nBob,200,blue,3.5\nCy,180,red,1.5\nDi,220,blue,7.5",
        "name,x,kind\na,100,1\nb,200,2\nc,300,4\nd,600,3",
        "n,w,kind,\n1,,1.5,check\n2,5,2.5,\n3,6,1,\n4,7,2,",
        "n,,w,kind\n1,x,,1.5\n2,y,5,2.5\n3,x,6,1\n4,y,7,2",
        "tag,kind\n#WOW!,1.5\n#YES!,2.5\n#WOW!,1\n#YES!,2",
    ],
)
def test_rows_that_only_resemble_a_total_a_header_or_an_error_are_data(load, content):
    assert len(load(content, task="regression").train[0]) == 4


def test_an_opening_total_and_one_without_any_label(load):
    header, *lines = shops().splitlines()
    assert_same(load("\n".join([header, f"전체,{STAFF},{SALES}", *lines])), load(shops()))
    numbers = [["staff", "kind"], *(shop[1:] for shop in SHOPS)]
    assert_same(load(as_csv([*numbers, [STAFF, SALES]])), load(as_csv(numbers)))


@pytest.mark.parametrize(
    "last", [f"giant,{STAFF + 90},{SALES + 90}", "shop 41,,", "new,55,", "Pat O'Brien,,"]
)
def test_a_last_row_that_is_only_large_or_sparse_gets_its_answer(load, read, write, last):
    assert len(read("csv", load(shops()), write(shops(last), "new.csv")).inputs) == 41


def test_no_row_of_a_random_table_is_taken_for_a_total(load):
    random = np.random.default_rng(1)
    draws = [
        lambda rows: random.integers(0, 5, rows),
        lambda rows: random.integers(-20, 20, rows),
        lambda rows: random.lognormal(3, 2, rows).round(),
        lambda rows: random.normal(size=rows).round(1),
        lambda rows: 2 ** np.arange(rows),
    ]
    for _ in range(150):
        rows = random.integers(5, 30)
        columns = {name: random.choice(draws)(rows) for name in ["x", "y", "kind"]}
        content = table(name=[f"n{row}" for row in range(rows)], **columns)
        assert len(load(content, task="regression").train[0]) == rows


def test_a_run_of_short_rows_is_read_and_a_lone_one_refused(load):
    lines = [f"{row},{row / 7:.2f},{'late' if row == 3 else ''}" for row in range(40)]

    def shortened(rows):
        cut = [line[:-1] if row in rows else line for row, line in enumerate(lines)]
        return "\n".join(["x,kind,remarks", *cut])

    assert_same(load(shortened(range(15, 40))), load(shortened([])))
    assert_same(load(shortened(range(15, 31))), load(shortened([])))
    with pytest.raises(gpurun.InputError, match="line 22 has 2 cells"):
        load(shortened([20]))
    with pytest.raises(gpurun.InputError, match="line 3 has 2 cells"):
        load("x,town,kind\n1,Ulm,a\n2,Bad\nEms,b\n")


def test_commas_that_pad_a_file_of_semicolons(load):
    padded = load("x;kind;;,,\n1,5;a;;,\n2;b;;,,\n;;;,,\n")
    assert_same(padded, load("x,kind\n1.5,a\n2,b\n"))


BODY = "".join(f"{['Ulm', 'Bonn'][row % 2]},{row},{row * 3 % 7},{row / 4}\n" for row in range(12))


@pytest.mark.parametrize(
    ("header", "target", "inputs"),
    [
        ("town,size,age,price\n,m2,years,EUR\n", "price", "town,size,age"),
        ("town,size,age,price\n-,m2,years,EUR\n", "price EUR", "town,size m2,years"),
        ("Homes\n\ntown,home,home,home\n,size,age,\n", "home", "town,size,age"),
        ("town,home,,sale\n,size,age,price\n", "sale", "town,home size,home age"),
        ("Homes,,,\ntown,price,,\n,2019,2020,2021\n", "price", None),
    ],
)
def test_a_second_header_row_is_named_and_then_read(load, read, write, header, target, inputs):
    line = header.count("\n")
    with pytest.raises(gpurun.InputError, match=rf"line {line} looks .*dataset\.header = 2"):
        load(header + BODY, target=target.split()[0])
    if not inputs:
        with pytest.raises(gpurun.InputError, match="could be 'price 2019', 'price 2020'"):
            load(header + BODY, target=target, header=2)
        target, inputs = "2021", "town,2019,2020"
    data = load(header + BODY, target=target, header=2)
    assert_same(data, load(f"town,size,age,kind\n{BODY}"))
    for its_header in (header, f"{inputs},other\n"):
        rows = read("csv", data, write(its_header + BODY, "new.csv"))
        assert torch.equal(rows.inputs, data.train[0])


def test_names_that_only_a_row_above_tells_apart(load, write):
    content = f",old,,new\ntown,size,age,size\n{BODY}"
    with pytest.raises(gpurun.InputError, match=r"begins at line 1, set dataset\.header = 2"):
        load(content, target="size")
    test_path = write(f"town,old size,age,new size\n{BODY}", "test.csv")
    data = load(content, target="new size", header=2, test_path=test_path)
    assert torch.equal(data.test[0], data.train[0]) and data.target_names == ["new size"]


def test_a_dataframe_is_predicted_by_a_run_with_two_header_rows(here):
    (here / "t.csv").write_text(f"town,size,age,price\n,m2,years,EUR\n{BODY}")
    dataset = {"name": "table", "path": "t.csv", "target": "price", "header": 2}
    result = run({"model": "mlp", "dataset": dataset, "train": {"epochs": 1}})
    frame = pd.read_csv("t.csv", skiprows=[1])
    from_file = gpurun.predict(result.id, "t.csv")
    assert gpurun.predict(result.id, frame).iloc[:, -1].tolist() == from_file.iloc[:, -1].tolist()


MERGED_TWIN = "town,x,kind\nUlm,1,a\nUlm,2,b\nUlm,3,b\nBonn,4,b\n"


def merged_xlsx(path):
    book = pytest.importorskip("openpyxl").Workbook()
    rows = [[], ["", "Homes"], ["", "town", "x", "kind"], ["", "Ulm", 1, "a"], ["", "", 2, "b"]]
    for row in [*rows, ["", "", 3], ["", "Bonn", 4]]:
        book.active.append([cell or None for cell in row])
    for cells in ("B2:D2", "B4:B6", "D5:D7"):
        book.active.merge_cells(cells)
    book.save(path)
    return path


def merged_ods(path):
    def cell(text, height=1):
        if text is None:
            return "<table:covered-table-cell/>"
        return (
            f'<table:table-cell table:number-rows-spanned="{height}" office:value-type="string">'
            f"<text:p>{text}</text:p></table:table-cell>"
        )

    rows = [
        cell("town") + cell("x") + cell("kind"),
        cell("Ulm", 3) + cell(1) + cell("a"),
        cell(None) + cell(2) + cell("b", 3),
        cell(None) + cell(3) + cell(None),
        cell("Bonn") + cell(4) + cell(None),
    ]
    gap = '<table:table-cell table:number-columns-repeated="2"/>'
    body = "".join(f"<table:table-row>{gap}{row}</table:table-row>" for row in rows)
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {spaces}><table:table table:name="one">'
            f'<table:table-row table:number-rows-repeated="2">{gap}</table:table-row>{body}'
            "</table:table></office:document-content>",
        )
    return path


@pytest.mark.parametrize(("name", "save"), [("a.xlsx", merged_xlsx), ("a.ods", merged_ods)])
def test_merged_cells_have_their_value_in_each_row(build, load, read, tmp_path, name, save):
    path = save(tmp_path / name)
    data = build("table", path=path, target="kind", test_fraction=0)
    assert_same(data, load(MERGED_TWIN))
    assert torch.equal(read("table", data, path).inputs, data.train[0])


def test_a_record_that_is_two_merged_rows_high_counts_once(build, tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for number, row in enumerate([["x", "kind"], [1, "a"], [2, "b"], [3, "a"]]):
        for letter, value in zip("AB", row, strict=True):
            book.active[f"{letter}{2 * number + 1}"] = value
            book.active.merge_cells(f"{letter}{2 * number + 1}:{letter}{2 * number + 2}")
    book.save(path := tmp_path / "high.xlsx")
    data = build("table", path=path, target="kind", test_fraction=0)
    assert data.train[0].tolist() == [[1], [2], [3]]


@pytest.mark.parametrize("case_sensitive", [True, False])
def test_1_and_0_are_true_and_false(load, read, write, case_sensitive):
    content = table(member=[True, False], kind=[False, True])
    test_path = write("member,kind\n1.0,0\n0,1\n", "test.csv")
    data = load(content, test_path=test_path, case_sensitive=case_sensitive)
    assert torch.equal(data.test[0], data.train[0]) and torch.equal(data.test[1], data.train[1])
    rows = read("csv", data, ["1"], ["0"])
    assert torch.equal(rows.inputs, data.train[0]) and not rows.notes


@pytest.mark.parametrize("error", ["#DIV/0!", "#VALUE!", "#NAME?", "#ДЕЛ/0!", "#¡REF!", "#N/D"])
@pytest.mark.parametrize("options", [{}, {"missing": ["lost"]}])
def test_a_formulas_error_is_empty(load, error, options):
    content = "kind,x,town\na,1,#1\nb,{0},Ulm\na,3,{0}\n{0},4,Ulm\n"
    assert_same(load(content.format(error), **options), load(content.format("")))


@pytest.mark.parametrize("error", ["#WERT!", "#ЗНАЧ!", "Err:502"])
def test_a_formulas_error_in_another_language_is_empty_among_numbers(load, error):
    assert_same(load(f"kind,x\na,1\nb,{error}\n"), load("kind,x\na,1\nb,\n"))


@pytest.mark.parametrize("missing", [[-200], ["-200", "NA"]])
@pytest.mark.parametrize("dialect", [{}, str.maketrans(",.", ";,")])
def test_a_number_for_no_value_is_named_and_can_be_emptied(load, read, missing, dialect):
    x, kind = np.random.default_rng(0).normal(50, 10, (2, 60)).round(1).astype(object)
    x[0] = "NA"
    assert "repeats" not in notes(load(table(x=x, kind=kind)))
    x[5::12], kind[7::20] = "{0}", "{0}"
    content = table(x=x, kind=kind)
    saved = content.format("-200.0").translate(dialect)
    assert "-200 repeats far from the other values, in x (5), kind (3)" in notes(load(saved))
    assert "dataset.missing = [-200]" in notes(load(saved))
    data = load(saved, missing=missing)
    assert_same(data, load(content.format("")))
    assert "repeats" not in notes(data) and read("csv", data, ["-200"]).inputs[0, 0].isnan()


def test_dates_that_have_lost_their_format_are_named(load):
    serials = range(44_939, 44_969)
    data = load(table(sale_date=serials, update_count=serials, day=range(30), kind="ab" * 15))
    assert [note.split("'")[1] for note in data.notes if "spreadsheet" in note] == ["sale_date"]


def test_a_far_price_that_repeats_is_no_placeholder(load):
    assert "repeats" not in notes(load(table(x=[*range(30), *[512.3292] * 3], kind=range(33))))
    assert "999.9 repeats" in notes(load(table(x=[*range(30), *[999.9] * 3], kind=range(33))))


def test_a_run_of_release_0_2_keeps_its_reading(build, load, read, write, tmp_path):
    lines = [f"{['Москва', 'Казань', '#REF!'][row % 3]},{row},{row / 2}" for row in range(30)]
    lines[10], lines[20] = '"Тверь,10,5.0', 'Тверь",20,10.0'
    content = "\n".join(["town,x,kind", *lines, "Итого,435,217.5"]).encode("cp1251")
    old = load(content, reading=1, categories=["town"])
    assert len(old.train[0]) == 21
    assert {"Ìîñêâà", "#REF!"} < set(old.state["features"][0]["categories"])
    state = as_stored_by_0_2(old)
    assert_same(load(content, resumes=state, categories=["town"]), old)
    # Its answers stay too, but no row goes without one.
    rows = read("csv", gpurun.Data(train=old.train, state=state), write(content))
    assert len(rows.inputs) == 31 and torch.equal(rows.inputs[:10], old.train[0][:10])

    path = merged_xlsx(tmp_path / "merged.xlsx")
    old = build("table", path=path, target="kind", test_fraction=0, reading=1)
    assert old.train[0].tolist() == [[1, 1], [0, 2]]
    stored = gpurun.Data(train=old.train, state=as_stored_by_0_2(old))
    assert torch.equal(read("table", stored, path).inputs[:2], old.train[0])


def test_a_plugin_can_read_a_table_as_it_did_before(write):
    path = write(table(text=["Москва", "Казань"] * 5, kind=["да", "нет"] * 5).encode("cp1251"))
    first = gpurun.read_table(path, ["text"], labels=["kind"])
    short = write("text\nя\n".encode("cp1251"), "short.csv")
    assert gpurun.read_table(short, ["text"], reading=first.reading).columns["text"] == ["я"]
    assert gpurun.read_table(path, [], labels=["kind"], reading={}).columns["kind"][0] == "äà"


def test_a_column_of_a_longer_header_that_predict_lacks_is_named(load, read, write):
    data = load(f"town,size,age,kind\n-,m2,years,EUR\n{BODY}", header=2)
    with pytest.raises(gpurun.InputError, match="no column 'town -'"):
        read("csv", data, write("size,age\n1,2\n", "new.csv"))


def test_a_cell_without_quotes_may_be_of_any_length(write):
    long = "x" * 200_000
    found = gpurun.read_table(write(f"text,kind\nshort,a\n{long},b\n"), ["text"])
    assert found.columns["text"] == ["short", long]


def test_the_training_workbook_as_test_path_gives_the_same_sheet(build, tmp_path):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter(path := tmp_path / "two.xlsx") as book:
        for name, x in {"first": [1, 2], "second": [3, 4]}.items():
            pd.DataFrame({"x": x, "kind": ["a", "b"]}).to_excel(book, sheet_name=name, index=False)
    data = build("table", path=path, test_path=path, sheet="second", target="kind")
    assert data.test[0].tolist() == [[3], [4]]


def test_a_run_of_release_0_2_on_arrays_answers_for_each_row_of_numbers(
    build, read, write, tmp_path
):
    np.savez(tmp_path / "a.npz", x=np.eye(4, 2), y=[0, 1, 0, 1])
    data = build("npz", path=tmp_path / "a.npz", test_fraction=0)
    path = write("10,20\n30,40\n50,60\n90,120\n")
    assert len(read("npz", data, path).inputs) == 3
    stored = gpurun.Data(train=data.train, state=as_stored_by_0_2(data))
    assert len(read("npz", stored, path).inputs) == 4
