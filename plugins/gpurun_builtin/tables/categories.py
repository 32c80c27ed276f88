"""Which spellings are one category, and which category each row has."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpurun_builtin.common import wording
from gpurun_builtin.common.types import Array
from gpurun_builtin.tables.columns import Column

ABOUT_CASE = " (see dataset.case_sensitive)"
EMPTY, UNKNOWN = -1, -2
# Not 1.000, which may be a thousand.
_DECIMAL = re.compile(r"\+?(?!-?[1-9]\d{0,2}[.,]\d{3}$)(-?(?:0|[1-9]\d*))[.,](\d*?)0*")


@dataclass(frozen=True)
class Matcher:
    case_sensitive: bool = False
    by_value: bool = True
    """Whether 2.0 is 2."""

    def key(self, label: str) -> str:
        key = unicodedata.normalize("NFKC", label)
        if self.by_value and (number := _DECIMAL.fullmatch(key)):
            key = f"{number[1]}.{number[2]}"
        key = key.removesuffix(".") or key
        return key if self.case_sensitive else key.casefold()

    def fit(self, column: Column, rows: Array, notes: list[str]) -> list[str]:
        """The labels in these rows, in order, each in its commonest spelling."""
        counts = np.bincount(column.codes[rows], minlength=len(column.texts))
        spellings: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        for text, count in zip(column.texts, counts.tolist(), strict=True):
            if text and count:
                spellings[self.key(text)][text] += count
        merged = [" = ".join(map(wording.quoted, s)) for s in spellings.values() if len(s) > 1]
        if merged:
            notes.append(f"In {column.name!r}, {wording.some(merged, 3)}{ABOUT_CASE}.")
        return [max(group, key=group.__getitem__) for _, group in sorted(spellings.items())]

    def codes(self, column: Column, labels: Sequence[str]) -> Array:
        """Each row's place in `labels`, or else EMPTY or UNKNOWN."""
        places = {self.key(label): place for place, label in enumerate(labels)}
        # A spreadsheet that has opened the file has taken the zeros off its codes.
        if self.by_value and len({len(key) for key in places}) == 1:
            places |= {key.lstrip("0") or "0": at for key, at in places.items() if key.isdigit()}
        known = [places.get(self.key(text), UNKNOWN) if text else EMPTY for text in column.texts]
        codes: Array = np.array(known, np.int64)[column.codes]
        return codes
