"""Finds the rows whose inputs are copies of each other."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Sampler = Callable[[Array], Sequence[Array] | None]
"""Returns the inputs of the rows at these positions, or None if they have no columns."""

_WORDS_DIGESTED_AT_ONCE = 2**16
_FEWEST_DISTINCT_ROWS = 10
_MOST_SAMPLED_ROWS = 2000
_MOST_SAMPLED_VALUES = 2**22
# Columns that depend on each other, as one-hot ones do, repeat more often than independent ones.
_MARGIN_FOR_DEPENDENCE = 20


def digest_rows(inputs: Sequence[Array]) -> NDArray[np.uint64]:
    """Returns a digest of each row, which stored runs hold. Each array has one entry a row."""
    keys = np.random.PCG64(0)
    digests = np.zeros(len(inputs[0]), np.uint64)
    for array in inputs:
        _add_digests(digests, array, keys)
    return digests


def _add_digests(digests: NDArray[np.uint64], array: Array, keys: np.random.PCG64) -> None:
    """Adds a random sum of each row's 64-bit words. hashlib, row by row, is ten times as slow."""
    row_bytes = array[:1].nbytes
    words = math.ceil(row_bytes / 8)
    if not words:
        return
    factors = keys.random_raw(words) | np.uint64(1)
    step = max(1, _WORDS_DIGESTED_AT_ONCE // words)
    padded = np.zeros((min(step, len(array)), words * 8), np.uint8)
    for start in range(0, len(array), step):
        rows = array[start : start + step]
        count = len(rows)
        padded[:count, :row_bytes] = rows.flatten().view(np.uint8).reshape(count, -1)
        values = padded[:count].view(np.uint64)
        # Or a float such as 1.0, whose low bits are zero, would reach only the sum's top bits.
        folded = values ^ (values >> np.uint64(32))
        digests[start : start + step] += folded @ factors


def numbered(values: Iterable[Hashable]) -> Array:
    """Numbers the distinct values in the order in which they first come."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int64)


def find_copies(inputs: Array | tuple[Array, ...]) -> Array | None:
    """Returns a number for each row that its copies share, or None if there are no copies.

    The inputs are arrays of numbers, or one array with a text or a digest for each row.
    """
    arrays = inputs if isinstance(inputs, tuple) else (np.asarray(inputs),)
    if arrays[0].dtype.kind in "OSU":
        digests = numbered(arrays[0].tolist())
        found = are_copies(digests, sample=lambda positions: None)
    else:
        digests = digest_rows(arrays)
        found = are_copies(digests, sample=lambda positions: [each[positions] for each in arrays])
    return digests if found else None


def are_copies(digests: Array, sample: Sampler) -> bool:
    """Whether rows repeat, and more often than inputs with so few values would by chance."""
    rows = len(digests)
    _, counts = np.unique(digests, return_counts=True)
    if len(counts) == rows or len(counts) < _FEWEST_DISTINCT_ROWS:
        return False
    first_row = sample(np.arange(1))
    if first_row is None:
        return True
    width = max(1, sum(array.size for array in first_row))
    size = min(rows, _MOST_SAMPLED_ROWS, max(_FEWEST_DISTINCT_ROWS, _MOST_SAMPLED_VALUES // width))
    positions = np.random.PCG64(0).random_raw(rows).argsort()[:size]
    sampled = sample(np.sort(positions))
    if sampled is None:
        return True
    by_chance = math.prod(map(_chance_of_equal_rows, sampled))
    equal_pairs = (counts * (counts - 1.0)).sum() / (rows * (rows - 1.0))
    return bool(equal_pairs > _MARGIN_FOR_DEPENDENCE * by_chance)


def _chance_of_equal_rows(array: Array) -> float:
    """Returns how often two rows would be equal if the columns were independent."""
    rows = len(array)
    columns = np.sort(np.nan_to_num(array.reshape(rows, -1)), axis=0)
    positions = np.arange(1, rows)[:, None]
    run_starts = np.maximum.accumulate(np.where(columns[1:] != columns[:-1], positions, 0), axis=0)
    equal_pairs = (positions - run_starts).sum(0)
    return float(np.prod(equal_pairs / (rows * (rows - 1) / 2)))
