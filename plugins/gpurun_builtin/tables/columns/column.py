"""Reads a grid's columns as numbers or as text.

pandas reads the plain numbers. Everything else is checked here.
"""

import io
import re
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
from gpurun_builtin.tables.grid.grid import Grid
from gpurun_builtin.tables.grid.text import SEPARATOR

_MISSING = ("NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N", "?")
# Among words, these are words: "None" is a fine answer to "Garage type".
_MISSING_AMONG_NUMBERS = ("none", "n.a.", "-", "--", "\u2013", "\u2014", ".")
_FORMULA_ERROR = re.compile(r"#[¡¿]?((VALUE|REF|NUM|NULL|SPILL|CALC|\w+/0)!|NAME\?|\w/\w)")
# In any language, as #WERT! or #ЗНАЧ!. Among words, #WOW! is a word.
_FORMULA_ERROR_AMONG_NUMBERS = re.compile(r"#[¡¿]?[^\W\d_]+[!?]|#NV|Err:\d{3}")
_FEW_VALUES = 10
_BYTES_AT_ONCE = 2**18


@dataclass(frozen=True, kw_only=True)
class Notation:
    """How numbers and empty cells are written."""

    decimal: str | None = None
    """The mark that the user named."""
    likely_decimal: str | None = None
    """The mark to assume where the file itself leaves it open."""
    missing: Sequence[str | float] | None = None
    """The words and the numbers that the user named for an empty cell."""

    @property
    def named_words(self) -> list[str] | None:
        """The words that replace the usual ones. Numbers alone leave those in place."""
        if self.missing is None:
            return None
        words = [item for item in self.missing if isinstance(item, str)]
        if self.missing and not words:
            return None
        return words

    @property
    def empty_words(self) -> Sequence[str]:
        """The words for an empty cell in a column of any kind."""
        if self.named_words is None:
            return _MISSING
        return self.named_words

    @property
    def empty_keys(self) -> set[str]:
        """The words for an empty cell in a column of numbers, in lower case."""
        keys = {word.strip().casefold() for word in self.empty_words}
        if self.named_words is None:
            keys.update(_MISSING_AMONG_NUMBERS)
        return keys

    def empty_numbers(self, grid: Grid) -> Array:
        """Returns the values that mean an empty cell, however they are written."""
        items = self.missing or ()
        if grid.reading.is_old:
            items = [item for item in items if not isinstance(item, str)]
        values = numerals.parse([str(item).strip() for item in items], ".")
        return numerals.without_nan(values)


@dataclass
class Column:
    """A column as numbers, and also as text unless it holds only plain numbers."""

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
    """For each of `texts`, whether it is filled and is no number."""
    is_ambiguous: Array = field(default_factory=lambda: np.empty(0, bool))
    """For each of `texts`, whether its value depends on a decimal mark that is not known."""
    as_dates: dict[str | None, Any] = field(default_factory=dict)
    """Its readings as dates, kept by format, since each split and each seed asks for them."""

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
        """Whether each row is empty, for a column that was read as text."""
        is_empty: Array = np.array([not text for text in self.texts])[self.codes]
        return is_empty

    def numbers(self) -> Array:
        """Returns `values`, or names the first cell that is not clearly a number."""
        if self.is_word.any():
            place, cell = self.first_flagged(self.is_word)
            problem = f"{wording.quoted(cell)} is not a finite number, in a column of numbers."
            if numerals.has_unit(cell):
                problem += " Remove any unit from the column."
            raise TableError(
                f"{place}: {problem}",
                "Correct the cell; or list it in dataset.missing if it means no value; or list "
                "the column in dataset.categories or dataset.ignore.",
            )
        if self.is_ambiguous.any():
            place, cell = self.first_flagged(self.is_ambiguous)
            with_point = wording.number(numerals.parse([cell], ".")[0])
            with_comma = wording.number(numerals.parse([cell], ",")[0])
            raise TableError(
                f"{place}: {cell!r} could be {with_point} or {with_comma}. "
                "Write it as one of those.",
                'Or set dataset.decimal to "." or ",".',
            )
        return self.values

    def first_flagged(self, flags: Array) -> tuple[str, str]:
        """Returns the place and the text of the first cell that is flagged among `texts`."""
        row = int(flags[self.codes].argmax())
        return self.grid.place(row, self.index), self.texts[self.codes[row]]


def read_columns(
    grid: Grid, wanted: Collection[int], as_text: Collection[int], notation: Notation
) -> tuple[dict[int, Column], str | None]:
    """Returns the wanted columns, and the file's decimal mark if it shows one."""
    body = _body(grid.rows)
    notation = replace(notation, decimal=grid.decimal or notation.decimal)
    plain = _read_plain(body, grid, set(wanted).difference(as_text), notation)
    columns = {index: Column(grid, index, values) for index, values in plain.numbers.items()}

    # Where the spelling matters, as in 1.250 or TRUE, the column is read again as text. Reading
    # every column that way takes thirty times as long.
    unread = set(wanted).difference(plain.numbers, plain.texts)
    texts = plain.texts | _parse(body, grid, unread, dtype=object, na_filter=False)
    distinct = {index: _DistinctCells(cells, grid, notation) for index, cells in texts.items()}

    marks = set()
    if plain.has_decimal_point:
        marks.add(".")
    for index, cells in distinct.items():
        if cells.decimal and index not in as_text:
            marks.add(cells.decimal)
    file_decimal = notation.decimal
    if not file_decimal and len(marks) == 1:
        file_decimal = marks.pop()

    for index, cells in distinct.items():
        mark = notation.decimal or cells.decimal or file_decimal or notation.likely_decimal
        if not mark and grid.delimiter == "," and not any("," in text for text in cells.texts):
            mark = "."
        columns[index] = cells.column(index, mark)
    return columns, file_decimal


def read_as_text(grid: Grid, index: int) -> Column:
    """Reads one column as text, with the usual words for an empty cell."""
    columns, _ = read_columns(grid, wanted=[index], as_text=[index], notation=Notation())
    return columns[index]


@dataclass
class _PlainColumns:
    """The columns that pandas has read beyond doubt, by their index."""

    numbers: dict[int, Array] = field(default_factory=dict)
    texts: dict[int, Array] = field(default_factory=dict)
    has_decimal_point: bool = False


def _read_plain(body: bytes, grid: Grid, wanted: set[int], notation: Notation) -> _PlainColumns:
    """Lets pandas choose each column's type, and leaves out those that it may have misread."""
    commas_possible = grid.delimiter != "," or notation.likely_decimal == "," or b"," in body
    points_in_doubt = commas_possible and notation.decimal != "."
    empty_words = ["", *notation.empty_words]
    empty_numbers = notation.empty_numbers(grid)
    plain = _PlainColumns()
    for index, values in _parse(body, grid, wanted, na_values=empty_words).items():
        if values.dtype.kind == "f":
            if notation.decimal == "," or np.isinf(values).any():
                continue
            if points_in_doubt and numerals.could_be_thousands(values):
                continue
            if (values % 1 > 0).any():
                plain.has_decimal_point = True
        if values.dtype.kind in "iuf":
            if len(empty_numbers):
                values = np.where(np.isin(values, empty_numbers), np.nan, values)
            plain.numbers[index] = values
        elif notation.missing is None and pd.api.types.infer_dtype(values) == "string":
            plain.texts[index] = np.where(pd.isna(values), "", values)
    return plain


def zero_padded(grid: Grid) -> set[int]:
    """Finds the columns with a cell such as 007, whose zeros pandas would drop."""
    # Pieces that fit the processor's cache take a fifth of the time.
    step = max(1, _BYTES_AT_ONCE // (len(grid.rows[0]) + 1))
    columns = set()
    for start in range(0, len(grid.rows), step):
        columns.update(_zero_padded_in(grid.rows[start : start + step], len(grid.names)))
    return columns


def _zero_padded_in(rows: Sequence[str], width: int) -> list[int]:
    content = np.frombuffer(b"\n" + _body(rows).replace(b" ", b"") + b"\0\0", np.uint8)
    before = content[:-2]
    first = content[1:-1]
    second = content[2:]
    begins_cell = (before == ord("\n")) | (before == ord(SEPARATOR))
    is_padded = begins_cell & (first == ord("0")) & (second >= ord("0")) & (second <= ord("9"))
    if not is_padded.any():
        return []
    by_cell = is_padded[begins_cell][:-1].reshape(-1, width)
    columns: list[int] = np.flatnonzero(by_cell.any(0)).tolist()
    return columns


def _body(rows: Sequence[str]) -> bytes:
    return "\n".join([*rows, ""]).encode(errors="replace")


def _parse(body: bytes, grid: Grid, columns: set[int], **settings: Any) -> dict[int, Array]:
    """Reads these columns with pandas, to which `settings` are passed."""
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

    def __init__(self, cells: Array, grid: Grid, notation: Notation) -> None:
        self._grid = grid
        self._empty_numbers = notation.empty_numbers(grid)
        self.codes, distinct = pd.factorize(cells)
        self.texts = _tidy_texts(distinct, notation.empty_words)
        if not grid.reading.is_old:
            self.texts = _without_formula_errors(self.texts)
        self.values = {mark: numerals.parse(self.texts, mark) for mark in ".,"}
        blanks = {"", *notation.empty_keys}
        self.is_filled = np.array([text.casefold() not in blanks for text in self.texts])

        counts = np.bincount(self.codes)
        with_point = np.isfinite(self.values["."])
        with_comma = np.isfinite(self.values[","])
        self.is_numeric = self._is_numeric(with_point | with_comma, counts)
        self.decimal = None
        """The mark under which more cells are numbers."""
        # Something like a version number, in a column of words, says nothing about the file.
        if self.is_numeric:
            lead_of_point = counts[with_point].sum() - counts[with_comma].sum()
            if lead_of_point > 0:
                self.decimal = "."
            elif lead_of_point < 0:
                self.decimal = ","

    def _is_numeric(self, is_number: Array, counts: Array) -> bool:
        """Whether numbers outweigh words, in all cells or distinct ones, or words are amounts."""
        is_word = self.is_filled & ~is_number
        words = [self.texts[code] for code in np.flatnonzero(is_word)]
        if counts[is_number].sum() >= counts[is_word].sum() or is_number.sum() > len(words):
            return True
        amounts = sum(map(numerals.has_unit, words))
        return amounts > max(_FEW_VALUES, 0.9 * len(words))

    def column(self, index: int, mark: str | None) -> Column:
        values = self.values[mark or "."]
        is_word = np.isnan(values) & self.is_filled
        texts = self.texts
        means_empty = np.isin(values, self._empty_numbers)
        if means_empty.any():
            values = np.where(means_empty, np.nan, values)
            texts = ["" if empty else text for text, empty in zip(texts, means_empty, strict=True)]
        depends_on_mark = np.abs(values - self.values[","]) > 0
        return Column(
            self._grid,
            index,
            values[self.codes],
            is_numeric=self.is_numeric,
            texts=texts,
            codes=self.codes,
            is_word=is_word,
            is_ambiguous=depends_on_mark & (mark is None),
        )


def _tidy_texts(cells: Array, empty_words: Sequence[str]) -> list[str]:
    """Normalizes the cells' characters and spaces, and empties those that mean no value."""
    empty_keys = {word.strip().casefold() for word in empty_words}
    texts = []
    for cell in cells:
        text = " ".join(unicodedata.normalize("NFC", cell).split())
        if text.casefold() in empty_keys:
            text = ""
        texts.append(text)
    return texts


def _without_formula_errors(texts: list[str]) -> list[str]:
    """Empties a formula's errors, as the reader of workbooks does."""
    suspects = [text for text in texts if text.startswith(("#", "Err:"))]
    errors = set(filter(_FORMULA_ERROR.fullmatch, suspects))
    if suspects and any(map(numerals.is_numeral, texts)):
        errors.update(filter(_FORMULA_ERROR_AMONG_NUMBERS.fullmatch, suspects))
    return ["" if text in errors else text for text in texts]
