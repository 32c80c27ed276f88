"""Finds a table's column of groups, such as patients, whose rows belong together."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.tables.columns.categories import Matcher
from gpurun_builtin.tables.columns.column import read_as_text
from gpurun_builtin.tables.grid.grid import Grid

_FEWEST_THAT_REPEAT = 15
_ID = re.compile(
    r"(?i:(.*[ _.-])?(uu|gu)?id|id[ _.-].*"
    r"|(patient|subject|participant|person|speaker|student|user|customer|client)"
    r"[ _.-]?(id|no\.?|nbr|nr\.?|number|code)?)"
    r"|.*[a-z]I[dD]"
)
_ID_OF_A_KIND = re.compile(r"category|class|type|status", re.IGNORECASE)


def of_rows(grid: Grid, index: int) -> list[str]:
    """Returns each row's group. A row with an empty cell is a group of its own."""
    column = read_as_text(grid, index)
    keys = [Matcher().key(text) for text in column.texts]
    return [keys[code] or f"\n{row}" for row, code in enumerate(column.codes.tolist())]


def likely_columns(grid: Grid, among: Iterable[int]) -> list[int]:
    """Returns the columns that are named like an id, and have many values that each repeat."""
    found = {}
    for index in among:
        name = grid.names[index]
        if _ID.fullmatch(name) and not _ID_OF_A_KIND.search(name):
            values = of_rows(grid, index)
            if sum(count > 1 for count in Counter(values).values()) >= _FEWEST_THAT_REPEAT:
                found[index] = values
    for index, values in found.items():
        # Keeping each patient's rows together does so for each of their visits too.
        if all(determines(others, values) for others in found.values()):
            return [index]
    return list(found)


def determines(groups: Sequence[Hashable], values: Sequence[Hashable]) -> bool:
    """Whether all the rows of a group have the same value."""
    return len(set(zip(groups, values, strict=True))) == len(set(groups))


def only_one(grid: Grid, columns: list[int], way_out: str) -> int | None:
    """Returns the one likely column, if there is one, and refuses to choose among several."""
    if len(columns) > 1:
        names = [repr(grid.names[index]) for index in columns]
        raise gpurun.InputError(
            f"In {grid.origin}, rows may belong together by each of {wording.some(names)}, and a "
            f"split can follow only one. {way_out}"
        )
    return columns[0] if columns else None


def find_column(
    grid: Grid, wanted: str | bool, among: Iterable[int], notes: list[str]
) -> int | None:
    """Returns the column that is named, or for True the likely one, and says so in a note."""
    if isinstance(wanted, str):
        index: int | None = grid.find(wanted, "dataset.group")
    elif wanted:
        way_out = "Set dataset.group to the one whose new values are to be scored, or to false."
        index = only_one(grid, likely_columns(grid, among), way_out)
    else:
        return None
    if index is not None:
        notes.append(
            f"Split: the rows of one {grid.names[index]!r} stay together. dataset.group names "
            "another column, or is false for none."
        )
    return index
