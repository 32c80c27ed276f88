"""The answers of `predict` as columns: for the terminal, and for a file to hand in."""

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


def shown(rows: Sequence[Json], probabilities: bool) -> Columns:
    lead = _kept(rows) or [("input", [row["input"] for row in rows])]
    own = [
        (key, [row[key] for row in rows])
        for key in ("prediction", "probability")
        if rows and key in rows[0]
    ]
    return lead + own + (_probabilities(rows) if probabilities else [])


def check_output(output: Path, others: Iterable[object]) -> None:
    """`others` may name files of data."""
    if output.suffix.lower() != ".csv":
        raise InputError(f"{output}: the name must end in .csv")
    if not output.parent.is_dir():
        raise InputError(f"{output}: there is no folder {output.parent}")
    # os.path, since a Path raises on a sentence that is too long for a file's name.
    files = filter(os.path.isfile, (each for each in others if isinstance(each, str)))
    if output.exists() and any(map(output.samefile, files)):
        raise InputError(f"{output} holds data, which the predictions would replace")


def to_keep(asked: Sequence[str], inputs: Iterable[str]) -> tuple[str, ...]:
    """The order of a folder's files is not the user's, so an answer alone would mean nothing."""
    return tuple(asked) or (("input",) if any(map(os.path.isdir, inputs)) else ())


def write(
    output: Path, rows: Sequence[Json], target_names: Sequence[str], probabilities: bool
) -> list[str]:
    """Returns the file's headers."""
    columns = _to_hand_in(rows, target_names, probabilities)
    saving.write_bytes(output, f"{as_csv(columns)}\n".encode())
    return [name for name, _ in columns]


def _to_hand_in(rows: Sequence[Json], target_names: Sequence[str], probabilities: bool) -> Columns:
    answers, names = [row["prediction"] for row in rows], list(target_names) or ["prediction"]
    own = [(names[0], answers)]
    if len(names) > 1:
        own = list(zip(names, map(list, zip(*answers, strict=True)), strict=True))
    kept = _kept(rows)
    # The true values may be among the kept columns.
    taken = {name for name, _ in kept}
    own = [(f"predicted_{name}" if name in taken else name, cells) for name, cells in own]
    return kept + own + (_probabilities(rows) if probabilities else [])


def _kept(rows: Sequence[Json]) -> Columns:
    names = rows[0].get("kept", ()) if rows else ()
    return [(name, [row["kept"][name] for row in rows]) for name in names]


def _probabilities(rows: Sequence[Json]) -> Columns:
    if not rows or "probabilities" not in rows[0]:
        option = spelling.name("probabilities")
        raise InputError(f"{option}: this run does not predict one class for each row")
    return [
        (f"probability_{label}", [float(f"{row['probabilities'][label]:.7g}") for row in rows])
        for label in rows[0]["probabilities"]
    ]


def as_csv(columns: Columns) -> str:
    headers, cells = zip(*columns, strict=True)
    return text.as_csv(zip(*cells, strict=True), headers)


def as_table(columns: Columns) -> str:
    headers, cells = zip(*columns, strict=True)
    rows = [
        [vectors.Cuttable(first or ""), *map(vectors.cell, others)]
        for first, *others in zip(*cells, strict=True)
    ]
    return vectors.table(rows, list(headers), "--json or --csv")
