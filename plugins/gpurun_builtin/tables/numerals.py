"""Reads numbers as people write them: with either decimal mark, and any thousands separator."""

import math
import re
from collections.abc import Sequence

import numpy as np

from gpurun_builtin.common.types import Array

# Not NFKC, which would turn 10³ into 103.
_PLAIN_CHARACTERS = {
    **{code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)},  # Full-width forms.
    0x2212: ord("-"),
    0x2019: ord("'"),
}
_WITH_UNIT = re.compile(
    r"[-(]?([$€£¥₹]|EUR|USD|GBP|CHF) ?-?\d[\d.,' ]*\)?"
    r"|[-+]?\d[\d.,' ]*(?![-_]\w)([^\d\s.,' ][^\d\s]{0,11}|[ck]?m[23])"
)


def _pattern(*, decimal: str, thousands: str) -> re.Pattern[str]:
    """Matches a number in this notation. An apostrophe or a space may also part its thousands."""
    grouped = rf"[1-9]\d{{0,2}}(?P<mark>[{thousands}' ])(?:\d{{3}}(?P=mark))*\d{{3}}"
    whole_forms = [r"\d+", grouped]
    if decimal == ".":
        indian = rf"[1-9]\d?(?:[{thousands}]\d\d)+[{thousands}]\d{{3}}"
        whole_forms.append(indian)
    whole = f"(?:{'|'.join(whole_forms)})"
    return re.compile(rf"[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?")


# By decimal mark: the pattern of a number, and how to translate one for `float`.
_NOTATIONS = {
    ".": (_pattern(decimal=".", thousands=","), str.maketrans("", "", ",' ")),
    ",": (_pattern(decimal=",", thousands="."), str.maketrans(",", ".", ".' ")),
}


def parse(texts: Sequence[str], decimal: str) -> Array:
    """Returns each text's value under one decimal mark, and NaN for what is no finite number."""
    pattern, to_python = _NOTATIONS[decimal]
    numbers = []
    for text in texts:
        plain = text if text.isascii() else text.translate(_PLAIN_CHARACTERS)
        if pattern.fullmatch(plain):
            numbers.append(float(plain.translate(to_python)))
        else:
            numbers.append(math.nan)
    values = np.array(numbers)
    values[np.isinf(values)] = math.nan
    return values


def without_nan(values: Array) -> Array:
    """Returns the filled values, and makes no copy where all are."""
    is_empty = np.isnan(values)
    if is_empty.any():
        return np.asarray(values[~is_empty])
    return values


def is_numeral(cell: str) -> bool:
    """Whether it looks like a number in some notation."""
    return re.fullmatch(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*", cell) is not None


def has_unit(text: str) -> bool:
    """Whether it is an amount such as "$5", "12%" or "3.5 kg", but not "7590-VHVEG"."""
    return _WITH_UNIT.fullmatch(text) is not None


def units(texts: Sequence[str]) -> set[str]:
    return {re.sub(r"[-+()\d.,' ]", "", text).casefold() for text in texts}


def share_a_unit(texts: Sequence[str]) -> bool:
    """Whether all are like "5 kg" and "12kg", and not like "1st" and "2nd", or "18+" and "65+"."""
    if not all(map(has_unit, texts)):
        return False
    found = units(texts)
    return len(found) == 1 and "" not in found


def could_be_thousands(values: Array) -> bool:
    """Whether a column that was read with decimal points may have meant 1.234 as 1234."""
    size = np.abs(values[values % 1 > 0])
    in_range = ((size >= 1) & (size < 1000)).all()
    if not in_range:
        return False
    return bool(np.allclose(size.round(3), size, rtol=0, atol=1e-10))
