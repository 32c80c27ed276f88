"""A table's cells as text: `gpurun.read_table`, and the labels of images."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import dropwhile
from pathlib import Path

import numpy as np

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.tables.categories import ABOUT_CASE, Matcher
from gpurun_builtin.tables.columns import Notation, read_columns
from gpurun_builtin.tables.errors import without_advice
from gpurun_builtin.tables.grid import Grid, read_grid
from gpurun_builtin.tables.text import DELIMITERS


class TypedColumns(Mapping[str, Sequence[str]]):
    """The columns of tables that follow each other, each read when it is asked for."""

    def __init__(self, grids: Sequence[Grid]) -> None:
        self._grids = grids

    def __getitem__(self, name: str) -> list[str]:
        try:
            return [cell for grid in self._grids for cell in grid.texts(grid.find(name, ""))]
        except gpurun.InputError:
            raise KeyError(name) from None

    def __iter__(self) -> Iterator[str]:
        return (n for n in self._grids[0].names if all(n in grid.names for grid in self._grids))

    def __len__(self) -> int:
        return sum(1 for _ in self)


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
            name: [" ".join(text.split()) for text in grid.texts(grid.find(name, "dataset"))]
            for name in columns
        }
        found |= {name: class_names(grid, grid.find(name, "dataset"), notes) for name in labels}
    return gpurun.Table(columns=found, cells=TypedColumns([grid]), lines=grid.lines, notes=notes)


def _quote_stray_quotes(lines: list[str]) -> list[str]:
    """Texts are often put between tabs as they are. Each line then has the same number of tabs."""
    below_titles = dropwhile(lambda line: "\t" not in line, lines)
    if len({line.count("\t") for line in below_titles if line.strip()}) != 1:
        return lines

    def quoted(cell: str) -> str:
        is_sound = '"' not in cell or re.fullmatch(r'\s*"[^"]*(""[^"]*)*"\s*', cell)
        return cell if is_sound else '"{}"'.format(cell.replace('"', '""'))

    return ["\t".join(map(quoted, line.split("\t"))) for line in lines]


def class_names(grid: Grid, index: int, notes: list[str]) -> list[str]:
    """Each class in its commonest spelling, and "" for a missing one."""
    column = read_columns(grid, [index], [index], Notation())[0][index]
    column.texts = [re.sub(r"^(-?\d+)[.,]0+$", r"\1", text) for text in column.texts]
    matcher = Matcher(case_sensitive=all(len(text) <= 1 for text in column.texts), by_value=False)
    said: list[str] = []
    classes = matcher.fit(column, np.arange(len(grid.rows)), said)
    notes += [note.replace(ABOUT_CASE, "") for note in said]
    codes = matcher.codes(column, classes)
    if words := sorted(
        {c for c, code in zip(grid.texts(index), codes, strict=True) if c and code < 0}
    ):
        notes.append(
            f"In {column.name!r}, {wording.some(words)} means no class. If it is one, rename it."
        )
    return ["" if code < 0 else classes[code] for code in codes.tolist()]
