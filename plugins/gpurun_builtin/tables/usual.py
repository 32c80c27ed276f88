"""What a table's rows are usually like, by which a header, a footnote or a total stands out."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from statistics import median_low

from gpurun_builtin.tables.numerals import is_numeral
from gpurun_builtin.tables.text import SEPARATOR

_MOST_ROWS = 500
_FEWEST_ROWS = 20
_MOST_CELLS = 20_000


def cells_of(row: str) -> list[str]:
    return [cell.strip() for cell in row.split(SEPARATOR)]


def count_filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


class Usual:
    """Describes rows by a sample that is spread over them. There must be at least one."""

    def __init__(self, rows: Sequence[str]) -> None:
        width = rows[0].count(SEPARATOR) + 1
        count = min(_MOST_ROWS, max(_FEWEST_ROWS, _MOST_CELLS // width))
        step = max(1, len(rows) // count)
        self._sample = [cells_of(row) for row in rows[::step]]
        self._distinct: dict[int, set[str]] = {}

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

    def is_always_filled(self, column: int) -> bool:
        return len(self.cells(column)) == len(self._sample)

    def holds_numbers(self, column: int) -> bool:
        cells = self.cells(column)
        return 2 * sum(map(is_numeral, cells)) > len(cells)

    def has(self, column: int, cell: str) -> bool:
        if column not in self._distinct:
            self._distinct[column] = set(self.cells(column))
        return cell in self._distinct[column]

    def has_data(self, cells: Sequence[str]) -> bool:
        """Whether any of a row's cells is a number among numbers, or a value of its column."""
        for column, cell in enumerate(cells):
            if self.has(column, cell) or (is_numeral(cell) and self.holds_numbers(column)):
                return True
        return False

    def has_characters_of(self, column: int, cell: str) -> bool:
        """Whether the column has each kind of character in a cell: letters, digits, each sign."""
        return _kinds_in(cell) <= _kinds_in("".join(self.cells(column)))


def _kinds_in(text: str) -> set[str]:
    kinds = set()
    for character in set(text):
        if character.isalpha():
            kinds.add("letter")
        elif character.isdigit():
            kinds.add("digit")
        else:
            kinds.add(character)
    return kinds
