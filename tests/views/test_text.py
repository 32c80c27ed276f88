"""Tables fit the terminal, and show every value as it is."""

import os

import pytest

from gpurun.views import text


def widest(table):
    return max(len(line) + line.count("猫") for line in table.splitlines())


@pytest.mark.parametrize("value", ["False", "1,000", "1,000.5", "007", "1e5", "/a-b" * 30])
def test_folding_changes_no_value_and_cuts_no_path(monkeypatch, value):
    monkeypatch.setenv("COLUMNS", "60")
    assert text.table([("key", value)], wrap_last=True) == f"key  {value}"


@pytest.mark.parametrize("headers", [(), ("name", "meaning")])
def test_a_folded_table_counts_wide_characters_twice(monkeypatch, headers):
    monkeypatch.setenv("COLUMNS", "60")
    table = text.table([("猫" * 6, "猫猫 " * 30)], headers, wrap_last=True)
    assert 55 <= widest(table) <= 60
    assert table.count("猫") == 66


def test_a_wide_table_comes_in_blocks_that_each_start_with_the_first_column(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setattr(os, "isatty", lambda descriptor: True)
    table = text.table([("a\x1b", "猫" * 15, "猫" * 15, 0.12345)], ("", "one", "two", "three"))
    rows = [block.splitlines()[2].split() for block in table.split("\n\n")]
    assert rows == [[r"a\x1b", "猫" * 15], [r"a\x1b", "猫" * 15, "0.12345"]]
    assert widest(table) <= 60
