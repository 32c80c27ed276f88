"""One pass over an IterableDataset, a batch at a time."""

import copy
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from gpurun.contract.errors import InputError
from gpurun.data.batches import Batch, count_rows, leaves
from gpurun.data.loader_workers import Workers
from gpurun.data.orders import Batching
from gpurun.data.splits import DatasetSplit, Stream
from gpurun.runtime.randomness import OwnDraws
from gpurun.store.tensors import sha256


class Reading(NamedTuple):
    """How a stream's rows become batches."""

    split: DatasetSplit
    batching: Batching
    workers: Workers | None
    must_end: bool

    @property
    def stream(self) -> Stream:
        assert self.split.stream
        return self.split.stream

    def one_pass(self, draws: OwnDraws, seed: int) -> Generator[Batch]:
        """`draws` serves the stream in this process, and `seed` its workers."""
        stream, is_whole = self.stream, self.split.has_whole_batches
        read = partial(_batches, stream.dataset, self.split.collate, self.batching, is_whole)
        if self.workers:
            found = _distinct(self.workers.iterate(stream.dataset, read, seed), self.workers.count)
        else:
            found = _drawing(draws, read())
        seen = 0
        with closing(found):
            for data, rows, _ in found:
                seen += 1 if is_whole else rows
                if self.must_end and stream.length is not None and seen > 10 * stream.length + 1000:
                    raise InputError(
                        f"a stream of {stream.length:,} rows has not ended after "
                        f"{seen:,}. If it is endless, set train.steps and train.evaluate_batches.",
                        key="dataset",
                    )
                yield Batch(self.split.checked(data), rows)


def has_state(dataset: Any) -> bool:
    return hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")


def own_state(dataset: Any) -> Any:
    """A copy, since a stream may hand out what it goes on changing."""
    return copy.deepcopy(dataset.state_dict())


def restore(dataset: Any, state: Any) -> None:
    dataset.load_state_dict(copy.deepcopy(state))


def digest(batch: Batch) -> str:
    return sha256({str(place): tensor for place, tensor in enumerate(leaves(batch.data))})


def no_rows(name: str) -> InputError:
    return InputError(
        f"the {name} stream gives no batch. It must begin again each time it is "
        "iterated, and have enough rows for one.",
        key="dataset",
    )


def _batches(dataset: Any, collate: Any, batching: Batching, is_whole: bool) -> Iterator[Batch]:
    rows = iter(dataset)
    fewest = batching.size if batching.drop_last else min(batching.smallest, batching.size)
    while len(taken := list(islice(rows, batching.size))) >= fewest:
        data = (collate or default_collate)(taken)
        yield Batch(data, count_rows(data) if is_whole else len(taken))
        if len(taken) < batching.size:
            return


def _drawing(draws: OwnDraws, batches: Iterator[Batch]) -> Generator[Batch]:
    while True:
        with draws.drawing():
            batch = next(batches, None)
        if batch is None:
            return
        yield batch


def _distinct(batches: Any, workers: int) -> Generator[Batch]:
    """Each worker has a copy of the stream, and by itself would read all of it."""
    with closing(batches):
        first = list(islice(batches, 4 * workers if workers > 1 else 0))
        digests = [digest(batch) for batch in first]
        if len(first) >= workers > 1 and digests[::workers] == digests[1::workers]:
            raise InputError(
                f"each of the {workers} workers gives the stream's same rows. Have "
                "it share them out by torch.utils.data.get_worker_info(), or use 1 worker.",
                key="train.workers",
            )
        yield from first
        yield from batches
