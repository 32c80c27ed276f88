"""Arranges the answers of `predict` in columns: for the terminal, and for a file to hand in."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from gpurun.contract import spelling
from gpurun.contract.errors import InputError
from gpurun.store import saving
from gpurun.store.records import Json
from gpurun.views import text, vectors

Columns = list[tuple[str, list[Any]]]
"""Each column's name with its cells. Two may share a name."""


def shown(rows: Sequence[Json], probabilities: bool) -> Columns:
    """Returns the columns to show: the kept ones or else the input, and then the answers."""
    columns = _kept_columns(rows)
    if not columns:
        columns.append(("input", [row["input"] for row in rows]))
    for name in ("prediction", "probability"):
        if rows and name in rows[0]:
            columns.append((name, [row[name] for row in rows]))
    if probabilities:
        columns += _probability_columns(rows)
    return columns


def check_output(output: Path, others: Iterable[object]) -> None:
    """Refuses an output file that is not CSV, has no folder, or would replace data.

    Any text among `others` may be the name of a file of data.
    """
    saving.check_output(output, (".csv",), str(output))
    if not output.exists():
        return
    names = [other for other in others if isinstance(other, str)]
    # os.path, since a Path raises on a sentence that is too long for a file's name.
    for data_file in filter(os.path.isfile, names):
        if output.samefile(data_file):
            raise InputError(f"{output} holds data, which the predictions would replace")


def to_keep(asked: Sequence[str], inputs: Iterable[str]) -> tuple[str, ...]:
    """Returns the input columns to copy to the output: those asked for, or a folder's file names.

    The order of a folder's files is not the user's, so an answer alone would mean nothing.
    """
    if asked:
        return tuple(asked)
    if any(map(os.path.isdir, inputs)):
        return ("input",)
    return ()


def write(
    output: Path, rows: Sequence[Json], target_names: Sequence[str], probabilities: bool
) -> list[str]:
    """Writes the answers as CSV, under the targets' names, and returns the file's headers."""
    columns = _kept_columns(rows)
    kept_names = {name for name, _ in columns}
    for name, cells in _answer_columns(rows, target_names):
        # The true values may be among the kept columns.
        if name in kept_names:
            name = f"predicted_{name}"
        columns.append((name, cells))
    if probabilities:
        columns += _probability_columns(rows)
    saving.write_bytes(output, f"{as_csv(columns)}\n".encode())
    return [name for name, _ in columns]


def _kept_columns(rows: Sequence[Json]) -> Columns:
    if not rows:
        return []
    columns = []
    for name in rows[0].get("kept", ()):
        columns.append((name, [row["kept"][name] for row in rows]))
    return columns


def _answer_columns(rows: Sequence[Json], target_names: Sequence[str]) -> Columns:
    """Returns one column of predictions for each target."""
    answers = [row["prediction"] for row in rows]
    names = list(target_names) or ["prediction"]
    if len(names) == 1:
        return [(names[0], answers)]
    by_target = zip(*answers, strict=True)
    return [(name, list(cells)) for name, cells in zip(names, by_target, strict=True)]


def _probability_columns(rows: Sequence[Json]) -> Columns:
    if not rows or "probabilities" not in rows[0]:
        option = spelling.name("probabilities")
        raise InputError(f"{option}: this run does not predict one class for each row")
    columns = []
    for label in rows[0]["probabilities"]:
        rounded = [float(f"{row['probabilities'][label]:.7g}") for row in rows]
        columns.append((f"probability_{label}", rounded))
    return columns


def as_csv(columns: Columns) -> str:
    headers, cells = zip(*columns, strict=True)
    return text.as_csv(zip(*cells, strict=True), headers)


def as_table(columns: Columns) -> str:
    """Lays the columns out for a terminal. The first, which names the row, may be shortened."""
    headers, cells = zip(*columns, strict=True)
    rows = []
    for first, *others in zip(*cells, strict=True):
        rows.append([vectors.Cuttable(first or ""), *map(vectors.cell, others)])
    return vectors.table(rows, list(headers), whole_with="--json or --csv")
