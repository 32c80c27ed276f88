"""A table's cells as text: `gpurun.read_table`, and the labels of images."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import dropwhile
from pathlib import Path

import numpy as np

import gpurun
from gpurun_builtin.datasets import wording
from gpurun_builtin.datasets.table import features
from gpurun_builtin.datasets.table.columns import Notation, read_columns
from gpurun_builtin.datasets.table.errors import without_advice
from gpurun_builtin.datasets.table.grid import Grid, read_grid
from gpurun_builtin.datasets.table.text import DELIMITERS, SEPARATOR


def read_table(
    path: Path,
    columns: Sequence[str],
    labels: Sequence[str],
    delimiter: str | None,
    encoding: str | None,
) -> gpurun.Table:
    notes: list[str] = []
    # Without labels the rows are to be answered, and the answers must line up with them.
    with nullcontext() if labels else without_advice():
        grid = read_grid(
            path,
            [*columns, *labels],
            notes,
            # The tab wins a tie, so that a lone column may hold commas.
            delimiter=delimiter or "\t" + DELIMITERS,
            encoding=encoding,
            keep_empty_rows=not labels,
            keep_totals=not labels,
            mend=_quote_stray_quotes,
        )
        found = {
            name: [" ".join(text.split()) for text in texts(grid, grid.find(name, "dataset"))]
            for name in columns
        }
        found |= {name: class_names(grid, grid.find(name, "dataset"), notes) for name in labels}
    return gpurun.Table(columns=found, lines=grid.lines, notes=notes)


def _quote_stray_quotes(lines: list[str]) -> list[str]:
    """Texts are often put between tabs as they are. Each line then has the same number of tabs."""
    below_titles = dropwhile(lambda line: "\t" not in line, lines)
    if len({line.count("\t") for line in below_titles if line.strip()}) != 1:
        return lines

    def quoted(cell: str) -> str:
        is_sound = '"' not in cell or re.fullmatch(r'\s*"[^"]*(""[^"]*)*"\s*', cell)
        return cell if is_sound else '"{}"'.format(cell.replace('"', '""'))

    return ["\t".join(map(quoted, line.split("\t"))) for line in lines]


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
    if words := sorted(
        {c for c, code in zip(texts(grid, index), codes, strict=True) if c and code < 0}
    ):
        notes.append(
            f"In {column.name!r}, {wording.some(words)} means no class. If it is one, rename it."
        )
    return ["" if code < 0 else classes[code] for code in codes.tolist()]
