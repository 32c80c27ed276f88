"""An IterableDataset: a stream that can only be read from its start, and may have no end."""

import copy
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, ClassVar, Self

from torch import Tensor
from torch.utils.data import default_collate

from gpurun.contract.errors import InputError
from gpurun.contract.messages import note, warn
from gpurun.data.batches import Batch, Batching, count_rows, identifying_tensors
from gpurun.data.kinds.dataset import Collate, DatasetSplit
from gpurun.data.kinds.split import (
    SEVERAL_RANKS,
    Fixed,
    LabelCheck,
    Relabel,
    Split,
    conflict,
    no_hold_out,
)
from gpurun.data.kinds.whole_batches import with_positions
from gpurun.data.loader_workers import Reader, Workers
from gpurun.process.ranks import Ranks
from gpurun.runtime.randomness import OwnDraws, derive
from gpurun.store.tensors import sha256


@dataclass(frozen=True, kw_only=True, eq=False)
class StreamSplit(Split):
    """A stream of rows or of whole batches. `rows` and `take` reach only its preview."""

    has_row_numbers: ClassVar[bool] = False

    dataset: Any
    preview: DatasetSplit
    """The first items, which the checks look at."""
    known_length: int | None
    """None if the stream states no length and was not seen to end."""
    seen_items: int
    """How many were read for the preview, which keeps only the first of them."""
    seen_targets: Tensor | None
    begins_alike: bool
    """Each pass begins with the same rows, if the global generators start the same."""
    was_read: bool = True
    """`dataset` is the very object that the preview was read from."""

    @property
    def length(self) -> int | None:
        return self.known_length

    def chunk_size(self, rows: int) -> int:
        return self.preview.chunk_size(rows)

    def take(self, index: Tensor) -> Any:
        return self.preview.take(index)

    def one_pass(
        self,
        batching: Batching,
        workers: Workers | None,
        draws: OwnDraws,
        seed: int,
        must_end: bool,
    ) -> Generator[Batch]:
        """Yields the stream's batches. `draws` serves it in this process, and `seed` in workers."""
        is_whole = self.has_unknown_layout
        read = partial(_batches, self.dataset, self.preview.collate, batching, is_whole)
        if workers:
            batches = _distinct(workers.iterate(self.dataset, read, seed), workers.count)
        else:
            batches = _drawing(draws, read())
        items = 0
        with closing(batches):
            for batch in batches:
                items += self.chunk_size(batch.rows)
                if must_end:
                    self._check_not_endless(items)
                yield Batch(self.preview.checked(batch.data), batch.rows)

    def _check_not_endless(self, items: int) -> None:
        if self.length is not None and items > 10 * self.length + 1000:
            raise InputError(
                f"a stream of {self.length:,} rows has not ended after {items:,}. If it is "
                "endless, set train.steps and train.evaluate_batches.",
                key="dataset",
            )

    def in_order(
        self, size: int, ranks: Ranks, reader: Reader, by_workers: bool
    ) -> Iterator[tuple[Tensor, Any]]:
        return with_positions(self._evaluated_batches(size, reader, by_workers))

    def _evaluated_batches(self, size: int, reader: Reader, by_workers: bool) -> Iterator[Any]:
        drop_last = bool(self.loader and self.loader.drop_last)
        batching = Batching(self.batch_size(size), drop_last=drop_last)
        workers = None
        # Only a DataLoader with workers shows that the stream shares its rows out.
        if by_workers and self.workers(None):
            workers = reader.workers(self.workers(reader.requested_workers), self.loader)
        if self.saves_its_position:
            if self not in reader.first_states:
                reader.first_states[self] = copy_of_state(self.dataset)
            restore_state(self.dataset, reader.first_states[self])
        seed = derive(reader.seed, "scored rows")
        most = reader.most_batches
        batches = self.one_pass(batching, workers, OwnDraws(seed), seed, must_end=not most)
        is_empty = True
        with closing(batches):
            for batch in islice(batches, most):
                is_empty = False
                yield batch.data
        if is_empty:
            raise no_rows("validation or test")

    def as_dataset(self) -> Any:
        return self.preview.as_dataset()

    def workers(self, requested: int | None) -> int:
        return self.preview.workers(requested)

    def draws_as_it_reads(self) -> bool:
        return self.preview.draws_as_it_reads()

    @cached_property
    def targets(self) -> Tensor:
        if self.seen_targets is None:
            return self.preview.targets
        if self.preview.relabel is None:
            return self.seen_targets
        return self.preview.relabel(self.seen_targets)

    @property
    def part_with_known_targets(self) -> str | None:
        if self.seen_items == self.length:
            return None
        items = "batches" if self.has_unknown_layout else "rows"
        return f"the stream's first {self.seen_items:,} {items}"

    def relabelled(self, relabel: Relabel) -> Self:
        return replace(self, preview=self.preview.relabelled(relabel))

    def with_label_check(self, check: LabelCheck) -> Self:
        return replace(self, preview=self.preview.with_label_check(check))

    def subset(self, positions: Tensor) -> Split:
        return self.preview.subset(positions)

    def at_most(self, count: int, in_sequence: bool) -> Split:
        """Returns the whole stream, whose reading stops after train.evaluate_batches."""
        return self

    def fingerprinted_tensors(self) -> list[Tensor]:
        return self.preview.fingerprinted_tensors()

    @property
    def is_repeatable(self) -> bool:
        return self.begins_alike

    @property
    def saves_its_position(self) -> bool:
        return has_state(self.dataset)

    @property
    def has_unknown_layout(self) -> bool:
        return self.preview.has_unknown_layout

    def fixed_settings(self) -> dict[str, Fixed]:
        order = Fixed(False, "an IterableDataset has its own order")
        return super().fixed_settings() | {"shuffle": order}

    def check_ranks(self, is_trained: bool) -> None:
        raise conflict("dataset", "an IterableDataset", SEVERAL_RANKS)

    def check_sampler(self) -> None:
        raise conflict("train.sampler", "it", "an IterableDataset, which has its own order.")

    def check_hold_out(self, key: str) -> None:
        raise no_hold_out(key, "an IterableDataset")

    def comment(self, name: str) -> None:
        self.preview.comment(name)
        if self.begins_alike or self.saves_its_position:
            return
        if name == "validation":
            warn(
                "The validation stream begins with other rows each time, so its scores may not "
                "compare, and a resumed run may score other rows. Have __iter__ begin anew, or "
                "give it a state_dict and a load_state_dict."
            )
        elif self.was_read:
            warn(
                f"The checks have read the start of the {name} stream, and it does not begin "
                "there again, so those rows may be left out. Name a function that makes the stream."
            )

    def comment_on_workers(self, requested: int | None, has_own_generator: bool) -> None:
        if requested and not self.workers(requested):
            note("train.workers is not used: the DataLoader has its own __iter__.")


def has_state(dataset: Any) -> bool:
    return hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")


def copy_of_state(dataset: Any) -> Any:
    """Copies a stream's state_dict, since it may hand out what it goes on changing."""
    return copy.deepcopy(dataset.state_dict())


def restore_state(dataset: Any, state: Any) -> None:
    dataset.load_state_dict(copy.deepcopy(state))


def digest(batch: Batch) -> str:
    tensors = identifying_tensors(batch.data)
    return sha256({str(place): tensor for place, tensor in enumerate(tensors)})


def no_rows(name: str) -> InputError:
    return InputError(
        f"the {name} stream gives no batch. It must begin again each time it is iterated, and "
        "have enough rows for one.",
        key="dataset",
    )


def collated(items: list[Any], collate: Collate | None, is_whole: bool) -> Batch:
    """Makes a batch of a stream's items. With `is_whole`, there is one, which is a batch."""
    data = (collate or default_collate)(items)
    if is_whole:
        return Batch(data, count_rows(data))
    return Batch(data, len(items))


def in_lists(dataset: Any, size: int) -> Iterator[list[Any]]:
    """Yields a stream's items so many at a time, and asks for none after a short list."""
    stream = iter(dataset)
    while True:
        items = list(islice(stream, size))
        if items:
            yield items
        if len(items) < size:
            return


def _batches(
    dataset: Any, collate: Collate | None, batching: Batching, is_whole: bool
) -> Iterator[Batch]:
    fewest = batching.size
    if not batching.drop_last:
        fewest = min(batching.smallest, batching.size)
    for items in in_lists(dataset, batching.size):
        if len(items) >= fewest:
            yield collated(items, collate, is_whole)


def _drawing(draws: OwnDraws, batches: Iterator[Batch]) -> Generator[Batch]:
    """Reads each batch under the stream's own random state."""
    while True:
        with draws.drawing():
            batch = next(batches, None)
        if batch is None:
            return
        yield batch


def _distinct(batches: Any, workers: int) -> Generator[Batch]:
    """Passes the workers' batches on, and raises an error if they all read the same rows."""
    with closing(batches):
        if workers > 1:
            first = list(islice(batches, 4 * workers))
            digests = [digest(batch) for batch in first]
            if len(first) >= workers and digests[::workers] == digests[1::workers]:
                raise InputError(
                    f"each of the {workers} workers gives the stream's same rows. Have it share "
                    "them out by torch.utils.data.get_worker_info(), or use 1 worker.",
                    key="train.workers",
                )
            yield from first
        yield from batches
