"""The answers of `predict` as columns: for the terminal, and for a file to hand in."""

from collections.abc import Sequence
from typing import Any

from gpurun.contract.errors import InputError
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


def to_hand_in(rows: Sequence[Json], target_names: Sequence[str], probabilities: bool) -> Columns:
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
        raise InputError("--probabilities: this run does not predict one class for each row")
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
