import datetime
import math

import numpy as np
import pytest

import gpurun
from support import table

FIRST = datetime.datetime(2019, 12, 30)
DAYS = [FIRST + datetime.timedelta(days=17 * n) for n in range(40)]
MOMENTS = [day + datetime.timedelta(minutes=97 * n % 1440) for n, day in enumerate(DAYS)]


def dated(cells):
    return table(kind=("ab" * 50)[: len(cells)], when=[f'"{cell}"' for cell in cells])


def test_the_inputs_are_those_of_the_calendar(load):
    data = load(dated(MOMENTS))
    for found, moment in zip(data.train[0].tolist(), MOMENTS, strict=True):
        year, hours = (moment.timetuple().tm_yday - 1) / 365.25, moment.hour + moment.minute / 60
        assert found[0] == pytest.approx((moment - FIRST).total_seconds() / 86_400)
        assert found[1:3] == pytest.approx(
            [f(math.tau * year) for f in (math.sin, math.cos)], abs=0.02
        )
        assert found[3] == moment.day and found[4:11].index(1) == moment.weekday()
        clock = [f(math.tau * hours / 24) for f in (math.sin, math.cos)]
        assert found[11:] == pytest.approx([hours, *clock], abs=1e-4)
    assert data.extra["numbers"] == [0, 1, 2, 3, 11, 12, 13]


@pytest.mark.parametrize(
    "form",
    [
        *("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%y", "%m/%d/%y", "%Y%m%d"),
        *("%d %B %Y", "%B %d, %Y", "%d-%b-%y", "%a, %d %b %Y", "%d%b%Y", "%Y年%m月%d日"),
        *(
            "%Y-%m-%d 00:00:00",
            "%Y%m%dT000000",
            "{0.month}/{0.day}/{0.year}",
            "{0.day}.{0.month}.%y",
            "%b. %dth, %Y",
        ),
    ],
)
def test_spellings_of_a_day_agree(load, form):
    expected = load(dated([day.date() for day in DAYS])).train[0]
    assert load(dated([day.strftime(form).format(day) for day in DAYS])).train[0].equal(expected)


@pytest.mark.parametrize(
    ("form", "hours"),
    [
        ("%Y-%m-%dT%H:%M:%S.000Z", 0),
        ("%m/%d/%Y %I:%M %p", 0),
        ("%d.%m.%Y, %H:%M", 0),
        ("%Y-%m-%d %H:%M:%S+05:30", 5.5),
        ("%a, %d %b %Y %H:%M:%S -0800", -8),
        ("%Y-%m-%d %H:%M:%S UTC", 0),
    ],
)
def test_spellings_of_a_moment_agree(load, form, hours):
    cells = [(moment + datetime.timedelta(hours=hours)).strftime(form) for moment in MOMENTS]
    assert load(dated(cells)).train[0].equal(load(dated(MOMENTS)).train[0])


def test_where_day_and_month_cannot_be_told_apart(load, read):
    content = dated(["01/02/2020", "01/03/2020"])
    with pytest.raises(gpurun.InputError, match=r"line 2.*day or the month.*dataset\.date_format"):
        load(content)
    for form, gap, to_march in [("%d/%m/%Y", 29, 29), ("%m/%d/%Y", 1, 59)]:
        data = load(content, date_format=form)
        assert data.train[0][1, 0] == read("table", data, ["1/3/2020"]).inputs[0, 0] == gap
        assert read("table", data, ["2020-03-01"]).inputs[0, 0] == to_march
    assert load(dated(["01.02.2020", "01.03.2020"])).train[0][1, 0] == 29
    with pytest.raises(gpurun.InputError, match="or the year first"):
        load(dated(["19-03-23", "19-03-14", "19-04-01"]))


def test_predict_takes_the_order_from_training_unless_the_file_shows_its_own(load, read, write):
    data = load(dated(["01/01/2020", "01/13/2020"]))
    assert read("table", data, ["02/01/2020"]).inputs.tolist() == [[31]]
    rows = read("table", data, write("when\n02/01/2020\n14/01/2020\n", "new.csv"))
    assert rows.inputs.tolist() == [[1], [13]] and "Training had the month first" in rows.notes[0]
    (far,) = read("table", data, ["2035-01-01"]).notes
    assert "far outside the training rows' dates, 2020-01-01 to 2020-01-13" in far
    with pytest.raises(gpurun.InputError, match="day or the month") as caught:
        read("table", load(dated(["2020-01-01", "2020-01-05"])), ["02/01/2020"])
    assert "dataset." not in str(caught.value)


@pytest.mark.parametrize(
    "wrong",
    ["soon", "today", "17:45", "9999-12-31", "2021-02-30", "13/25/2020", "2020-01-01 25:00"],
)
def test_a_cell_that_is_no_date_is_named(load, wrong):
    with pytest.raises(gpurun.InputError, match=r"line 42, column 'when'.*is not a date"):
        load(dated([*DAYS, wrong]))


def test_two_orders_in_one_column_are_an_error(load):
    with pytest.raises(gpurun.InputError, match=r"line 4.*with the day first"):
        load(dated(["13/01/2020", "14/01/2020", "01/15/2020"]))


@pytest.mark.parametrize(
    "cells",
    [
        "1.2.10 1.3.11",
        "10-12 11-13",
        "10-10-10 20-10-10 5-10-5",
        "May June",
        "2019-20 2020-21",
        "2019.5 2020.1",
        "1/2 3/4",
    ],
)
def test_what_only_resembles_dates(load, cells):
    assert "date" not in load(dated(cells.split())).state["features"][0]


@pytest.mark.parametrize(
    ("cells", "parts"),
    [
        ([f"{2000 + n // 12}-{n % 12 + 1:02}" for n in range(30)], ["trend", "season"]),
        ([f"{year}-01-01" for year in range(2000, 2020)], ["trend"]),
        (["8:30", "12:00", "5:15 pm"], ["time of day"]),
        ([f"2020-01-{day:02}" for day in range(1, 8)], ["trend"]),
    ],
)
def test_only_cycles_that_the_rows_cover_are_inputs(load, cells, parts):
    assert load(dated(cells)).state["features"][0]["date"]["parts"] == parts


def test_the_options_name_dates(load):
    content = table(kind="ab", year=[2019, 2021], day=["2020-01-01", "2020-01-02"])
    named = load(content, dates=["year"], date_format="%Y")
    np.testing.assert_array_equal(named.train[0], [[0, 1, 0], [731, 0, 1]])
    assert load(content, dates=[]).train[0].shape == (2, 3)
    with pytest.raises(gpurun.InputError, match=r"dataset\.date_format.*bad directive"):
        load(content, date_format="%Q")


def test_years_of_two_digits(load):
    assert "1968-12-31 to 1969-01-13" in "".join(load(dated(["12/31/68", "01/13/69"])).notes)
    assert load(dated(["Jan-15", "Feb-15"]), date_format="%b-%y").train[0].tolist() == [[0], [31]]


def test_an_empty_date(load):
    inputs = load(dated([*DAYS, "", "NA", "NaT"])).train[0]
    assert inputs[-3:, :4].isnan().all() and inputs[-3:, 4:].tolist() == [[0] * 7 + [1]] * 3


@pytest.mark.parametrize(
    ("cell", "moment"),
    [
        ("Sept. 3, 2020 at 5:15 p.m.", "2020-09-03 17:15"),
        ("3 September 2020 12:15 AM", "2020-09-03 00:15"),
        ("2020-09-03 17:15 PM", "2020-09-03 17:15"),
        ("2020-09-03 17:15:30,25+02", "2020-09-03 15:15:30.25"),
        ("2020-09-03 17:15 GMT+0200", "2020-09-03 15:15"),
        ("20200903T1715Z", "2020-09-03 17:15"),
    ],
)
def test_rarer_spellings_agree(load, cell, moment):
    expected = load(dated([*MOMENTS, moment])).train[0]
    assert load(dated([*MOMENTS, cell])).train[0].equal(expected)


@pytest.mark.parametrize(
    "cells",
    [
        ["8:00-9:00", "9:00-9:30"],
        ["9:00am-10:00am", "10:00am-11:00am"],
        ["1:22:3", "2:14:7"],
        ["16:9", "21:9"],
        ["3 Januar 2020", "4 Juli 2020"],
    ],
)
def test_what_only_resembles_times_or_months(load, cells):
    assert "date" not in load(dated(cells)).state["features"][0]
