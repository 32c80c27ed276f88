"""Reads the start of a stream, for the checks that would look at a Dataset's rows."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gpurun.contract.errors import InputError
from gpurun.data.batches import Batch, all_tensors, split_batch
from gpurun.data.data_loaders import Given
from gpurun.data.kinds import stream
from gpurun.data.kinds.stream import StreamSplit
from gpurun.runtime import randomness

_USUAL_ROWS = 1000
_USUAL_BATCH_SIZE = 32
_MOST_ROWS_READ_WHOLE = 10_000
_MOST_KEPT_BYTES = 2**26
_MOST_TARGETS = 10**7
_MOST_ROWS = 1_000_000
_MOST_SECONDS = 10


@dataclass(frozen=True)
class StreamNeeds:
    """What a run asks of its streams."""

    must_end: dict[str, str] = field(default_factory=dict)
    """The splits whose stream must end, each with the advice for one that doesn't."""
    is_patient: bool = False
    """A resumed run has found that end before, so it waits for it."""


class _Seen:
    """What has been read of a stream."""

    def __init__(self) -> None:
        self.items = 0
        self.rows = 0
        self.has_ended = False
        self.first_digest: str | None = None
        self.kept_items: list[Any] = []
        self.targets: list[Tensor] = []
        self._kept_bytes = 0
        self._target_values = 0

    def add(self, items: list[Any], batch: Batch) -> None:
        if self.first_digest is None:
            self.first_digest = stream.digest(batch)
        if self.rows < _USUAL_ROWS and self._kept_bytes < _MOST_KEPT_BYTES:
            self.kept_items += items
            self._kept_bytes += sum(tensor.nbytes for tensor in all_tensors(batch.data))
        _, target = split_batch(batch.data)
        if isinstance(target, Tensor) and self._target_values < _MOST_TARGETS:
            self.targets.append(target.flatten())
            self._target_values += target.numel()
        self.items += len(items)
        self.rows += batch.rows


def preview(name: str, given: Given, needs: StreamNeeds) -> StreamSplit:
    """Reads the start of a split's stream, or all of it if it is short or its length is needed."""
    dataset = given.dataset
    length = _stated_length(dataset)
    first_state = stream.copy_of_state(dataset) if stream.has_state(dataset) else None
    with randomness.seeded(0):
        if length is None and name in needs.must_end:
            seen = _read_to_the_end(name, given, needs)
        else:
            seen = _read_the_start(given, length)
    if not seen.items:
        raise stream.no_rows(name)
    if seen.has_ended:
        length = seen.items

    begins_alike = _first_digest(given) == seen.first_digest
    if begins_alike and name != "train" and name not in needs.must_end:
        # Its evaluations stop halfway, and only that shows a stream that keeps its position.
        begins_alike = _first_digest(given) == seen.first_digest
    if first_state is not None:
        stream.restore_state(dataset, first_state)

    kept = given._replace(dataset=seen.kept_items, rows=None).as_dataset_split()
    targets = torch.cat(seen.targets) if seen.targets else None
    return StreamSplit(
        rows=kept.rows,
        loader=given.loader,
        dataset=dataset,
        preview=kept,
        known_length=length,
        seen_items=seen.items,
        seen_targets=targets,
        begins_alike=begins_alike,
    )


def _stated_length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def _read_to_the_end(name: str, given: Given, needs: StreamNeeds) -> _Seen:
    seconds = math.inf if needs.is_patient else _MOST_SECONDS
    deadline = time.monotonic() + seconds
    seen = _Seen()
    for items, batch in _chunks(given):
        seen.add(items, batch)
        if seen.rows > _MOST_ROWS or time.monotonic() > deadline:
            raise InputError(
                f"the {name} stream has not ended after {seen.rows:,} rows. If it is endless, "
                f"{needs.must_end[name]}. If it is only long, give it a __len__.",
                key="dataset",
            )
    seen.has_ended = True
    return seen


def _read_the_start(given: Given, stated_length: int | None) -> _Seen:
    """Reads all of a stream that says it is short, with room for a length that is too low."""
    seen = _Seen()
    for items, batch in _chunks(given):
        seen.add(items, batch)
        if stated_length is not None and stated_length <= _MOST_ROWS_READ_WHOLE:
            is_enough = seen.items >= 2 * stated_length + _USUAL_ROWS
        else:
            is_enough = seen.rows >= _USUAL_ROWS
        if is_enough:
            return seen
    seen.has_ended = True
    return seen


def _chunks(given: Given) -> Iterator[tuple[list[Any], Batch]]:
    """Yields a few items at a time, with the batch that they make."""
    size = _USUAL_BATCH_SIZE
    if given.has_whole_batches:
        size = 1
    elif given.loader and given.loader.batch_size:
        size = given.loader.batch_size
    for items in stream.in_lists(given.dataset, size):
        yield items, stream.collated(items, given.collate, given.has_whole_batches)


def _first_digest(given: Given) -> str | None:
    with randomness.seeded(0):
        for _, batch in _chunks(given):
            return stream.digest(batch)
    return None
