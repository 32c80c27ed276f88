"""What a table's rows are usually like, by which a header, a footnote or a total stands out."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from statistics import median_low

from gpurun_builtin.tables.grid.text import SEPARATOR
from gpurun_builtin.tables.numerals import is_numeral

_MOST_ROWS = 500
_FEWEST_ROWS = 20
_MOST_CELLS = 20_000
_LONG_NAME = 30
_SIGNS_IN_NAMES = " -.'\u2019"


def cells_of(row: str) -> list[str]:
    return [cell.strip() for cell in row.split(SEPARATOR)]


def cell_of(row: str, column: int) -> str:
    """Returns "" where the row is too short."""
    cells = row.split(SEPARATOR, column + 1)
    if column >= len(cells):
        return ""
    return cells[column]


def count_filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


class Usual:
    """Describes rows by a sample that is spread over them. There must be at least one."""

    def __init__(self, rows: Sequence[str]) -> None:
        width = rows[0].count(SEPARATOR) + 1
        count = min(_MOST_ROWS, max(_FEWEST_ROWS, _MOST_CELLS // width))
        step = max(1, len(rows) // count)
        self._sample = [cells_of(row) for row in rows[::step]]
        self._values: dict[int, Counter[str]] = {}
        self._holds_numbers: dict[int, bool] = {}

    @cached_property
    def width(self) -> int:
        """The commonest number of cells."""
        [(width, _)] = Counter(map(len, self._sample)).most_common(1)
        return width

    @cached_property
    def filled(self) -> int:
        """The median number of filled cells."""
        return median_low(map(count_filled, self._sample))

    def cells(self, column: int) -> list[str]:
        """Returns a column's filled cells."""
        return [row[column] for row in self._sample if column < len(row) and row[column]]

    def values(self, column: int) -> Counter[str]:
        """Counts a column's different cells."""
        if column not in self._values:
            self._values[column] = Counter(self.cells(column))
        return self._values[column]

    def has(self, column: int, cell: str) -> bool:
        return cell in self.values(column)

    def is_always_filled(self, column: int) -> bool:
        return self.values(column).total() == len(self._sample)

    def holds_numbers(self, column: int) -> bool:
        if column not in self._holds_numbers:
            cells = self.cells(column)
            self._holds_numbers[column] = 2 * sum(map(is_numeral, cells)) > len(cells)
        return self._holds_numbers[column]

    def fits(self, column: int, cell: str) -> bool:
        """Whether a cell is a value of its column, or a number among numbers."""
        return self.has(column, cell) or (is_numeral(cell) and self.holds_numbers(column))

    def takes_any_text(self, column: int) -> bool:
        """Whether a column holds words that mostly don't repeat."""
        values = self.values(column)
        return not self.holds_numbers(column) and 2 * len(values) > values.total()

    def has_data(self, cells: Sequence[str]) -> bool:
        return any(self.fits(column, cell) for column, cell in enumerate(cells))

    def could_hold(self, column: int, cell: str) -> bool:
        """Whether the column has cells of about this length, and with such characters."""
        values = self.values(column)
        is_short_enough = len(cell) <= max(_LONG_NAME, 2 * max(map(len, values), default=0))
        return is_short_enough and _kinds_in(cell) <= _kinds_in("".join(values))


def _kinds_in(text: str) -> set[str]:
    """Returns a text's signs, "0" for any digit, and for any letter all that names have."""
    kinds: set[str] = set()
    for character in set(text):
        if character.isalpha():
            kinds.update("a", _SIGNS_IN_NAMES)
        elif character.isdigit():
            kinds.add("0")
        else:
            kinds.add(character)
    return kinds
