"""A table's cells as text: `gpurun.read_table`, and the labels of images."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import gpurun
from gpurun_builtin.datasets.table import features
from gpurun_builtin.datasets.table.columns import Notation, read_columns
from gpurun_builtin.datasets.table.grid import Grid, read_grid
from gpurun_builtin.datasets.table.text import SEPARATOR


def read_table(
    path: Path,
    columns: Sequence[str],
    labels: Sequence[str],
    delimiter: str | None,
    encoding: str | None,
) -> gpurun.Table:
    notes: list[str] = []
    # Without labels the rows are to be answered, and the answers must line up with them.
    grid = read_grid(
        path,
        [*columns, *labels],
        notes,
        delimiter=delimiter,
        encoding=encoding,
        keep_empty_rows=not labels,
        keep_totals=not labels,
    )
    found = {name: texts(grid, grid.find(name, "dataset")) for name in columns}
    found |= {name: class_names(grid, grid.find(name, "dataset"), notes) for name in labels}
    return gpurun.Table(columns=found, lines=grid.lines, notes=notes)


def texts(grid: Grid, index: int) -> list[str]:
    return [row.split(SEPARATOR, index + 1)[index].strip() for row in grid.rows]


def class_names(grid: Grid, index: int, notes: list[str]) -> list[str]:
    """Each class in its commonest spelling, and "" for a missing one."""
    column = read_columns(grid, [index], [index], Notation())[0][index]
    column.texts = [re.sub(r"^(-?\d+)[.,]0+$", r"\1", text) for text in column.texts]
    are_letters = all(len(text) <= 1 for text in column.texts)
    said: list[str] = []
    classes = features.fit_labels(column, np.arange(len(grid.rows)), are_letters, said)
    notes += [note.replace(features.ABOUT_CASE, "") for note in said]
    codes = features.label_codes(column, classes, are_letters)
    return ["" if code < 0 else classes[code] for code in codes.tolist()]
