"""Reads cells that give an image several labels, as "rust scab" or "rust; scab" does."""

import re
from collections import Counter
from collections.abc import Collection
from itertools import chain

from gpurun_builtin.images.layout import class_key

# The first that fits is taken. A space is last, since it may also be within a label.
_SEPARATORS = ("[;|\uff1b]", "[,\uff0c\u3001]", "[+]", "/", r"\s")
# As in ['rust', 'scab'], which pandas writes for a list.
_AROUND_LABELS = " []'\""


def are_combinations(cells: Collection[str]) -> bool:
    """Whether these different cells look like combinations of labels, and not like classes."""
    return _telling_separator(cells) is not None


def split(cells: Collection[str]) -> dict[str, list[str]]:
    """Returns each cell's labels, each in its commonest spelling."""
    present = (mark for mark in _SEPARATORS if any(re.search(mark, cell) for cell in cells))
    separator = _telling_separator(cells) or next(present, _SEPARATORS[0])
    parts = {cell: _parts(cell, separator) for cell in sorted(cells)}
    spellings: dict[str, str] = {}
    for label, _ in Counter(chain.from_iterable(parts.values())).most_common():
        spellings.setdefault(class_key(label), label)
    return {cell: [spellings[class_key(part)] for part in parts[cell]] for cell in cells}


def _parts(cell: str, separator: str) -> list[str]:
    parts = [part.strip(_AROUND_LABELS) for part in re.split(separator, cell)]
    return [part for part in parts if part]


def _telling_separator(cells: Collection[str]) -> str | None:
    for separator in _SEPARATORS:
        sets = [frozenset(_parts(class_key(cell), separator)) for cell in cells]
        if _are_made_of_each_other(sets, is_space=separator == _SEPARATORS[-1]):
            return separator
    return None


def _are_made_of_each_other(sets: list[frozenset[str]], is_space: bool) -> bool:
    """Whether cells, as sets of their parts, share more than the names of classes do.

    Between spaces one shared word shows nothing: a border collie is no collie with a border.
    """
    several = [parts for parts in sets if len(parts) > 1]
    if not several:
        return False
    alone = frozenset().union(*(parts for parts in sets if len(parts) == 1))
    if len(set(several)) < len(several) or any(parts <= alone for parts in several):
        return True
    if not is_space and any(parts & alone for parts in several):
        return True
    # Names on a grid, as "red circle" is, differ little in their number of words.
    are_alike = is_space and len(set(map(len, sets))) < 3
    return len(sets) > len(frozenset().union(*sets)) and not are_alike
