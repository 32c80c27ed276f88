"""Judges what a column holds, by all of its cells and by its name."""

import re
from typing import Literal

import numpy as np

from gpurun_builtin.common.types import Array
from gpurun_builtin.tables import numerals
from gpurun_builtin.tables.columns.column import Column

Kind = Literal["numbers", "categories", "dates"]
MAX_CATEGORIES = 1000
_FEW_CATEGORIES = 20
_MOST_UNITS = 10
_ROW_NUMBERS = re.compile(
    r"(?i:(.*[ _.-])?(id|no\.?|n[°º]|#)|.*(nr\.?|nummer)|index|num(ber)?"
    r"|row[ _]?(id|names?|number)?)|.*[a-z]I[dD]"
)
_DATES = re.compile(r"(?i:(\b|_)(date|datum|day|time(stamp)?)(\b|_))|[a-z]Date")
_CODES = re.compile(
    r"(?i:(.*[ _.-])?(id|code|class|label|category|ticket|sku|zip|(zip|post)code))"
    r"|.*[a-z](I[dD]|Code|Class)"
)


def is_named_like_codes(name: str) -> bool:
    return _CODES.fullmatch(name) is not None


def are_row_numbers(name: str, values: Array) -> bool:
    """Whether a column holds distinct whole numbers under a name like id. `values` has no NaN."""
    if not _ROW_NUMBERS.fullmatch(name):
        return False
    return len(np.unique(values)) == len(values) and not (values % 1).any()


def are_few(count: int, filled: int) -> bool:
    """Whether so many different texts in so many cells can be learned as categories."""
    return count <= min(MAX_CATEGORIES, max(_FEW_CATEGORIES, filled // 2))


def holds_codes(column: Column) -> bool:
    """Whether a column that has mostly numbers, or amounts with units, is not meant as such."""
    if not column.texts:
        return False
    words = column.words
    numbers = list(set(column.texts).difference(words, [""]))
    if not all(re.fullmatch(r"\d+|\W+", text) for text in numbers):
        return False
    filled = int((~column.is_empty).sum())
    distinct = len(numbers) + len(words)
    if words:
        return _are_words_codes(column, distinct=distinct, filled=filled)
    repeat_or_identify = are_few(distinct, filled) or distinct == filled
    return repeat_or_identify and _are_zero_padded(numbers)


def _are_words_codes(column: Column, *, distinct: int, filled: int) -> bool:
    """Whether the words among whole numbers make them codes, and are no amounts or slips."""
    words = column.words
    if len(words) > _MOST_UNITS and all(map(numerals.has_unit, words)):
        return len(numerals.units(words)) > _MOST_UNITS
    if numerals.share_a_unit(words):
        return False
    # As in 0, 1, 2 and 3+. A slip of the finger does not repeat.
    rarest = np.bincount(column.codes)[column.is_word].min()
    if rarest >= max(3, filled / 50) and distinct <= _FEW_CATEGORIES:
        return True
    if is_named_like_codes(column.name) or _ROW_NUMBERS.fullmatch(column.name):
        return len(words) > 1
    with_digits = [word for word in words if re.search(r"\d", word) and not numerals.has_unit(word)]
    with_letters = [word for word in with_digits if re.search(r"^[^\W\d]|\d[^\W\d]+\d", word)]
    return len(with_letters) >= max(3, len(words) / 2, distinct / 20)


def _are_zero_padded(numbers: list[str]) -> bool:
    """Whether zeros fill the numbers up. A lone 07 beside 7 and 8 is only a way to write 7."""
    digits = [text for text in numbers if text.isdigit()]
    padded_lengths = [len(text) for text in digits if text[0] == "0" and len(text) > 1]
    if not padded_lengths:
        return False
    return min(map(len, digits)) >= min(padded_lengths)


def may_be_serial_dates(name: str, low: float, high: float) -> bool:
    """Whether numbers may be a spreadsheet's days since 1900, between 1954 and 2064."""
    return _DATES.search(name) is not None and low >= 20_000 and high <= 60_000


def may_be_compact_dates(column: Column) -> bool:
    """Whether what pandas has read as plain numbers may be dates such as 20241231."""
    if column.texts:
        return False
    values = numerals.without_nan(column.values)
    if not len(values):
        return False
    return bool(values.min() >= 19_000_101 and values.max() <= 20_991_231)
