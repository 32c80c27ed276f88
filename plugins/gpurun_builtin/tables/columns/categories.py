"""Decides which spellings are one category, and which category each row has."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpurun_builtin.common import wording
from gpurun_builtin.common.types import Array
from gpurun_builtin.tables.columns.column import Column

EMPTY = -1
UNKNOWN = -2
# Not 1.000, which may be a thousand.
_DECIMAL = re.compile(r"\+?(?!-?[1-9]\d{0,2}[.,]\d{3}$)(-?(?:0|[1-9]\d*))[.,](\d*?)0*")
_FLAGS = {"true": "1", "false": "0", "1": "true", "0": "false"}


@dataclass(frozen=True)
class Matcher:
    """Matches labels that are spelled differently."""

    case_sensitive: bool = False
    by_value: bool = True
    """Whether 2.0 is 2."""

    def key(self, label: str) -> str:
        """Returns what all spellings of this label have in common."""
        key = unicodedata.normalize("NFKC", label)
        number = _DECIMAL.fullmatch(key)
        if self.by_value and number:
            key = f"{number[1]}.{number[2]}"
        if key != ".":
            key = key.removesuffix(".")
        if self.case_sensitive:
            return key
        return key.casefold()

    def fit(
        self, column: Column, rows: Array, notes: list[str], has_case_option: bool = True
    ) -> list[str]:
        """Returns the labels in these rows, in order, each in its commonest spelling.

        A note names the spellings that were merged. `has_case_option` lets it point to that option.
        """
        counts = np.bincount(column.codes[rows], minlength=len(column.texts))
        spellings: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        for text, count in zip(column.texts, counts.tolist(), strict=True):
            if text and count:
                spellings[self.key(text)][text] += count

        groups = [group for group in spellings.values() if len(group) > 1]
        if groups:
            merged = [" = ".join(map(wording.quoted, group)) for group in groups]
            note = f"In {column.name!r}, {wording.some(merged, 3)}"
            if has_case_option:
                note += " (see dataset.case_sensitive)"
            notes.append(f"{note}.")
        return [max(group, key=group.__getitem__) for _, group in sorted(spellings.items())]

    def codes(self, column: Column, labels: Sequence[str]) -> Array:
        """Returns each row's place in `labels`, or else EMPTY or UNKNOWN."""
        places = {self.key(label): place for place, label in enumerate(labels)}
        have_one_length = len({len(key) for key in places}) == 1
        if self.by_value and have_one_length:
            # A spreadsheet that has opened the file has taken the zeros off its codes.
            for key, place in list(places.items()):
                if key.isdigit():
                    places[key.lstrip("0") or "0"] = place
        # Some programs save True as 1. An old run that resumes must still get its test rows.
        if not column.grid.reading.is_old_resume:
            flags = {_FLAGS.get(key.casefold()): place for key, place in places.items()}
            if None not in flags:
                places = {str(key): place for key, place in flags.items()} | places

        by_text = np.full(len(column.texts), EMPTY, np.int64)
        for code, text in enumerate(column.texts):
            if text:
                by_text[code] = places.get(self.key(text), UNKNOWN)
        by_row: Array = by_text[column.codes]
        return by_row
