"""Lets a plugin read a table as the built-in `table` data set does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Table:
    """Some columns of a file, as text."""

    columns: Mapping[str, Sequence[str]]
    """By the names that were asked for, with single spaces between the words."""
    cells: Mapping[str, Sequence[str]]
    """Every column as it was typed, for `Rows.columns`."""
    lines: Sequence[int]
    """Each row's line in the file."""
    groups: Sequence[str] | None = None
    """Each row's group, for `hold_out` and `Data.groups`, if a column of them was found."""
    reading: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that say how it was read, for `Data.state` and a later `read_table`."""
    notes: Sequence[str]
    """What was inferred or skipped."""


def read_table(
    path: Path,
    columns: Sequence[str],
    *,
    labels: Sequence[str] = (),
    delimiter: str | None = None,
    encoding: str | None = None,
    group: str | bool = False,
    reading: Mapping[str, Any] | None = None,
) -> Table:
    """Read columns as the `table` data set would find them, whatever the file's dialect.

    `labels` are more columns, of classes. Each class gets one spelling, and a missing one "".
    Without them, empty rows, totals and footnotes are kept, so that answers line up.
    `group` names a column whose rows belong together. True looks for one as `table` does.
    `reading` is an earlier `Table.reading`, to read as then. An empty one is release 0.2.0's.
    """
    # The reader belongs to the built-in data sets, which the core knows only by entry points.
    reader = metadata.entry_points(group="gpurun.readers")["table"].load()
    table: Table = reader(path, columns, labels, delimiter, encoding, group, reading)
    return table
