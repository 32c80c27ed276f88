"""A grid's columns as numbers or text. pandas reads the plain numbers; the rest is checked here."""

import io
import unicodedata
import warnings
from collections.abc import Collection, Sequence
from csv import QUOTE_NONE
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from gpurun_builtin.common import wording
from gpurun_builtin.common.types import Array
from gpurun_builtin.tables import numerals
from gpurun_builtin.tables.errors import TableError
from gpurun_builtin.tables.grid import Grid
from gpurun_builtin.tables.text import SEPARATOR

_MISSING = ("NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N", "?")
# Among words, these are words: "None" is a fine answer to "Garage type".
_MISSING_AMONG_NUMBERS = ("none", "n.a.", "-", "--", "\u2013", "\u2014", ".")
_FEW_VALUES = 10


@dataclass(frozen=True, kw_only=True)
class Notation:
    decimal: str | None = None
    """The mark that the user named."""
    likely_decimal: str | None = None
    """The mark to assume where the file itself leaves it open."""
    missing: Sequence[str] | None = None


@dataclass
class Column:
    grid: Grid
    index: int
    values: Array
    """A number for each row, and NaN for empty cells and words."""
    is_numeric: bool = True
    """Whether it is meant as numbers, stray words or not."""
    texts: list[str] = field(default_factory=list)
    """The distinct cells, with "" for the missing ones. Empty if pandas read plain numbers."""
    codes: Array = field(default_factory=lambda: np.empty(0, np.int64))
    """Each row's place in `texts`."""
    is_word: Array = field(default_factory=lambda: np.empty(0, bool))
    is_ambiguous: Array = field(default_factory=lambda: np.empty(0, bool))
    """Like `is_word`, one for each of `texts`."""
    as_dates: dict[str | None, Any] = field(default_factory=dict)
    """Kept by format, since each split and each seed asks for them."""

    @property
    def name(self) -> str:
        return self.grid.names[self.index]

    @property
    def words(self) -> list[str]:
        return [self.texts[code] for code in np.flatnonzero(self.is_word)]

    @property
    def has_unit(self) -> bool:
        """Whether it holds amounts of one unit, however few."""
        return sum(map(bool, self.texts)) > 1 and numerals.share_a_unit(self.words)

    @property
    def is_empty(self) -> Array:
        """For each row of a column that was read as text."""
        is_empty: Array = np.array([not text for text in self.texts])[self.codes]
        return is_empty

    def numbers(self) -> Array:
        """`values`, or an error that names the first cell that is not clearly a number."""
        if self.is_word.any():
            place, cell = self.first_flagged(self.is_word)
            unit = " Remove any unit from the column." if numerals.has_unit(cell) else ""
            raise TableError(
                f"{place}: {wording.quoted(cell)} is not a finite number, in a column of numbers."
                f"{unit}",
                "Correct the cell; or list it in dataset.missing if it means no value; or list "
                "the column in dataset.categories or dataset.ignore.",
            )
        if self.is_ambiguous.any():
            place, cell = self.first_flagged(self.is_ambiguous)
            point, comma = (wording.number(numerals.parse([cell], mark)[0]) for mark in ".,")
            raise TableError(
                f"{place}: {cell!r} could be {point} or {comma}. Write it as one of those.",
                'Or set dataset.decimal to "." or ",".',
            )
        return self.values

    def first_flagged(self, flags: Array) -> tuple[str, str]:
        """The place and the text of the first cell that is flagged among `texts`."""
        row = int(flags[self.codes].argmax())
        return self.grid.place(row, self.index), self.texts[self.codes[row]]


def read_columns(
    grid: Grid, wanted: Collection[int], as_text: Collection[int], notation: Notation
) -> tuple[dict[int, Column], str | None]:
    """The wanted columns, and the file's decimal mark if it shows one."""
    body, notation = _body(grid), replace(notation, decimal=grid.decimal or notation.decimal)
    missing = _MISSING if notation.missing is None else notation.missing
    commas_about = grid.delimiter != "," or notation.likely_decimal == "," or b"," in body
    points_in_doubt = commas_about and notation.decimal != "."
    columns, cells, marks = {}, {}, set()
    plain = set(wanted).difference(as_text)
    for index, values in _parse(body, grid, plain, na_values=["", *missing]).items():
        if values.dtype.kind == "f":
            if notation.decimal == "," or np.isinf(values).any():
                continue
            if points_in_doubt and numerals.could_be_thousands(values):
                continue
            if (values % 1 > 0).any():
                marks.add(".")
        if values.dtype.kind in "iuf":
            columns[index] = Column(grid, index, values)
        elif notation.missing is None and pd.api.types.infer_dtype(values) == "string":
            cells[index] = np.where(pd.isna(values), "", values)

    # Where the spelling matters, as in 1.250 or TRUE, the column is read again as text. Reading
    # every column that way takes thirty times as long.
    unread = set(wanted).difference(columns, cells)
    cells |= _parse(body, grid, unread, dtype=object, na_filter=False)
    readings = {index: _DistinctCells(values, notation.missing) for index, values in cells.items()}
    marks |= {r.own_mark for i, r in readings.items() if r.own_mark and i not in as_text}
    decimal = notation.decimal or (marks.pop() if len(marks) == 1 else None)
    for index, reading in readings.items():
        mark = notation.decimal or reading.own_mark or decimal
        mark = mark or notation.likely_decimal
        if not mark and grid.delimiter == "," and not any("," in text for text in reading.texts):
            mark = "."
        columns[index] = reading.column(grid, index, mark)
    return columns, decimal


def zero_padded(grid: Grid) -> set[int]:
    """The columns with a cell such as 007, whose zeros pandas would drop."""
    content = np.frombuffer(b"\n" + _body(grid).replace(b" ", b"") + b"\0\0", np.uint8)
    before, first, second = content[:-2], content[1:-1], content[2:]
    begins_cell = (before == ord("\n")) | (before == ord(SEPARATOR))
    is_padded = begins_cell & (first == ord("0")) & (second >= ord("0")) & (second <= ord("9"))
    if not is_padded.any():
        return set()
    by_cell = is_padded[begins_cell][:-1].reshape(-1, len(grid.names))
    return set(np.flatnonzero(by_cell.any(0)).tolist())


def _body(grid: Grid) -> bytes:
    return "\n".join([*grid.rows, ""]).encode(errors="replace")


def _parse(body: bytes, grid: Grid, columns: set[int], **settings: Any) -> dict[int, Array]:
    if not columns:
        return {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # Such a column is read again.
        try:
            frame = pd.read_csv(
                io.BytesIO(body),
                sep=SEPARATOR,
                names=range(len(grid.names)),
                usecols=sorted(columns),
                quoting=QUOTE_NONE,
                skip_blank_lines=False,
                keep_default_na=False,
                **settings,
            )
        except OverflowError:  # An integer of hundreds of digits: leave all to the text path.
            return {}
    return {index: frame[index].to_numpy() for index in sorted(columns)}


class _DistinctCells:
    """A column's distinct cells, as numbers under each decimal mark."""

    def __init__(self, cells: Array, missing: Sequence[str] | None) -> None:
        self.codes, distinct = pd.factorize(cells)
        absent = {word.strip().casefold() for word in (_MISSING if missing is None else missing)}
        tidy = (" ".join(unicodedata.normalize("NFC", cell).split()) for cell in distinct)
        self.texts = ["" if text.casefold() in absent else text for text in tidy]
        self.values = {mark: numerals.parse(self.texts, mark) for mark in ".,"}
        blanks = {"", *(_MISSING_AMONG_NUMBERS if missing is None else ())}
        self.is_filled = np.array([text.casefold() not in blanks for text in self.texts])
        counts = np.bincount(self.codes)
        with_point, with_comma = (np.isfinite(self.values[mark]) for mark in ".,")
        self.is_numeric = self._is_numeric(with_point | with_comma, counts)
        # Something like a version number, in a column of words, says nothing about the file.
        lead = counts[with_point].sum() - counts[with_comma].sum() if self.is_numeric else 0
        self.own_mark = ("." if lead > 0 else ",") if lead else None

    def _is_numeric(self, is_number: Array, counts: Array) -> bool:
        is_word = self.is_filled & ~is_number
        words = [self.texts[code] for code in np.flatnonzero(is_word)]
        return bool(
            counts[is_number].sum() >= counts[is_word].sum()
            or is_number.sum() > len(words)
            or sum(map(numerals.has_unit, words)) > max(_FEW_VALUES, 0.9 * len(words))
        )

    def column(self, grid: Grid, index: int, mark: str | None) -> Column:
        values = self.values[mark or "."]
        differ = np.abs(values - self.values[","]) > 0
        return Column(
            grid,
            index,
            values[self.codes],
            is_numeric=self.is_numeric,
            texts=self.texts,
            codes=self.codes,
            is_word=np.isnan(values) & self.is_filled,
            is_ambiguous=differ & (mark is None),
        )
