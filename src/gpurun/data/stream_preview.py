"""Reads the start of a stream, for the checks that would look at a Dataset's rows."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from gpurun.contract.errors import InputError
from gpurun.data import streams
from gpurun.data.batches import Batch, count_rows, leaves, split_batch
from gpurun.data.data_loaders import Given
from gpurun.data.splits import DatasetSplit, Stream
from gpurun.runtime import randomness

_USUAL_ROWS = 1000
_MOST_ROWS_READ_WHOLE = 10_000
_MOST_KEPT_BYTES = 2**26
_MOST_TARGETS = 10**7
_MOST_ROWS, _MOST_SECONDS = 1_000_000, 10


@dataclass(frozen=True)
class Needs:
    """What a run asks of its streams."""

    an_end: dict[str, str] = field(default_factory=dict)
    """The splits whose stream must end, and what to do about one that doesn't."""
    is_patient: bool = False
    """A resumed run has found that end before, so it waits for it."""


def survey(name: str, given: Given, needs: Needs) -> DatasetSplit:
    dataset, stated = given.dataset, None
    with suppress(TypeError, NotImplementedError):
        stated = len(dataset)
    way_out = needs.an_end.get(name) if stated is None else None
    reads_all = way_out or (stated is not None and stated <= _MOST_ROWS_READ_WHOLE)
    most = 2 * stated + _USUAL_ROWS if reads_all and stated is not None else _USUAL_ROWS
    deadline = math.inf if needs.is_patient else time.monotonic() + _MOST_SECONDS
    first_state = streams.own_state(dataset) if streams.has_state(dataset) else None
    kept, targets, count, rows, size, values = list[Any](), list[Tensor](), 0, 0, 0, 0
    has_ended, first = True, None
    with randomness.seeded(0):
        for items, batch in _chunks(given):
            first = first or streams.digest(batch)
            if rows < _USUAL_ROWS and size < _MOST_KEPT_BYTES:
                kept += items
                size += sum(tensor.nbytes for tensor in leaves(batch.data))
            if isinstance(target := split_batch(batch.data)[1], Tensor) and values < _MOST_TARGETS:
                targets.append(target.flatten())
                values += target.numel()
            count, rows = count + len(items), rows + batch.rows
            if way_out and (rows > _MOST_ROWS or time.monotonic() > deadline):
                raise InputError(
                    f"the {name} stream has not ended after {rows:,} rows. If it is "
                    f"endless, {way_out}. If it is only long, give it a __len__.",
                    key="dataset",
                )
            if not way_out and (count if reads_all else rows) >= most:
                has_ended = False
                break
    if not count:
        raise streams.no_rows(name)
    # One that keeps its place shows that only after a pass that was left halfway.
    is_cut_short = name != "train" and name not in needs.an_end
    is_steady = all(_first_digest(given) == first for _ in range(1 + is_cut_short))
    if first_state is not None:
        streams.restore(dataset, first_state)
    stream = Stream(
        dataset=dataset,
        length=count if has_ended else stated,
        targets=torch.cat(targets) if targets else None,
        surveyed=count,
        is_steady=is_steady,
    )
    return DatasetSplit(
        rows=torch.arange(len(kept)),
        dataset=kept,
        collate=given.collate,
        loader=given.loader,
        has_whole_batches=given.has_whole_batches,
        stream=stream,
    )


def _chunks(given: Given) -> Iterator[tuple[list[Any], Batch]]:
    items = iter(given.dataset)
    size = 1 if given.has_whole_batches else (given.loader and given.loader.batch_size) or 32
    while taken := list(islice(items, size)):
        data = (given.collate or default_collate)(taken)
        yield taken, Batch(data, count_rows(data) if given.has_whole_batches else len(taken))
        if len(taken) < size:
            return


def _first_digest(given: Given) -> str | None:
    with randomness.seeded(0):
        return next((streams.digest(batch) for _, batch in _chunks(given)), None)
