"""Reads a table's cells as text, for `gpurun.read_table` and for the labels of images."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.reading import Reading
from gpurun_builtin.tables.columns import groups
from gpurun_builtin.tables.columns.categories import Matcher
from gpurun_builtin.tables.columns.column import read_as_text
from gpurun_builtin.tables.errors import without_advice
from gpurun_builtin.tables.grid.grid import Grid, read_grid
from gpurun_builtin.tables.grid.text import DELIMITERS

_WELL_QUOTED = re.compile(r'\s*"[^"]*(""[^"]*)*"\s*')


class TypedColumns(Mapping[str, Sequence[str]]):
    """The columns of tables that follow each other, each read when it is asked for."""

    def __init__(self, grids: Sequence[Grid]) -> None:
        self._grids = grids

    def __getitem__(self, name: str) -> list[str]:
        cells = []
        for grid in self._grids:
            column = grid.get(name)
            if column is None:
                raise KeyError(name)
            cells += grid.texts(column)
        return cells

    def __iter__(self) -> Iterator[str]:
        for name in self._grids[0].names:
            if all(name in grid.names for grid in self._grids):
                yield name

    def __len__(self) -> int:
        return sum(1 for _ in self)


def read_table(
    path: Path,
    columns: Sequence[str],
    labels: Sequence[str],
    delimiter: str | None,
    encoding: str | None,
    group: str | bool,
    stored: Mapping[str, Any] | None,
) -> gpurun.Table:
    """Does the work of `gpurun.read_table`."""
    notes: list[str] = []
    # Without labels the rows are to be answered, and the answers must line up with them.
    is_for_predict = not labels
    if stored is None:
        reading = Reading()
    elif is_for_predict:
        reading = Reading.for_predict(stored)
    else:
        reading = Reading.for_resume(stored)
    with ExitStack() as stack:
        if is_for_predict:
            stack.enter_context(without_advice())
        grid = read_grid(
            path,
            [*columns, *labels],
            notes,
            reading=reading,
            # The tab wins a tie, so that a lone column may hold commas.
            delimiter=delimiter or "\t" + DELIMITERS,
            encoding=encoding,
            keep_empty_rows=is_for_predict,
            keep_totals=is_for_predict,
            mend=_quote_stray_quotes,
        )
        found = {}
        for name in columns:
            texts = grid.texts(grid.find(name, "dataset"))
            found[name] = [" ".join(text.split()) for text in texts]
        for name in labels:
            found[name] = class_names(grid, grid.find(name, "dataset"), notes)
        others = set(range(len(grid.names))).difference(map(grid.find, found))
        group_column = groups.find_column(grid, group, sorted(others), notes)
    return gpurun.Table(
        columns=found,
        cells=TypedColumns([grid]),
        lines=grid.lines,
        groups=None if group_column is None else groups.of_rows(grid, group_column),
        reading=grid.reading.as_json(),
        notes=notes,
    )


def _quote_stray_quotes(lines: list[str]) -> list[str]:
    """Quotes the cells that hold a stray quote, in a file of tabs.

    Texts are often put between tabs as they are. Each line then has the same number of tabs.
    """
    below_titles = dropwhile(lambda line: "\t" not in line, lines)
    tab_counts = {line.count("\t") for line in below_titles if line.strip()}
    if len(tab_counts) != 1:
        return lines
    return ["\t".join(map(_quote_if_needed, line.split("\t"))) for line in lines]


def _quote_if_needed(cell: str) -> str:
    if '"' not in cell or _WELL_QUOTED.fullmatch(cell):
        return cell
    escaped = cell.replace('"', '""')
    return f'"{escaped}"'


def class_names(grid: Grid, index: int, notes: list[str]) -> list[str]:
    """Returns each row's class in its commonest spelling, and "" for a missing one."""
    column = read_as_text(grid, index)
    # 2.0 is the class 2.
    column.texts = [re.sub(r"^(-?\d+)[.,]0+$", r"\1", text) for text in column.texts]
    are_characters = all(len(text) <= 1 for text in column.texts)
    matcher = Matcher(case_sensitive=are_characters, by_value=False)
    classes = matcher.fit(column, np.arange(len(grid.rows)), notes, has_case_option=False)
    codes = matcher.codes(column, classes)

    names = []
    words_for_no_class = set()
    for cell, code in zip(grid.texts(index), codes.tolist(), strict=True):
        if code >= 0:
            names.append(classes[code])
            continue
        names.append("")
        if cell:
            words_for_no_class.add(cell)
    if words_for_no_class:
        listed = wording.some(sorted(words_for_no_class))
        notes.append(f"In {column.name!r}, {listed} means no class. If it is one, rename it.")
    return names
