"""Data whose items are batches already, so that each entry of `rows` stands for a batch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.data import default_collate

from gpurun.contract.messages import note
from gpurun.data.batches import count_rows
from gpurun.data.kinds.dataset import DatasetSplit
from gpurun.data.kinds.split import SEVERAL_RANKS, conflict
from gpurun.data.loader_workers import Reader
from gpurun.process.ranks import Ranks

_UNBATCHED_LOADER = "a DataLoader whose batch_size is None"


@dataclass(frozen=True, kw_only=True, eq=False)
class BatchSplit(DatasetSplit):
    """The items of a DataLoader whose batch_size is None."""

    has_row_numbers: ClassVar[bool] = False

    def chunk_size(self, rows: int) -> int:
        return 1

    def read(self, indices: list[int]) -> Any:
        """Reads the first batch that is asked for, since two cannot be joined."""
        items = [self.dataset[index] for index in indices[:1]]
        return (self.collate or default_collate)(items)

    def in_order(
        self, size: int, ranks: Ranks, reader: Reader, by_workers: bool
    ) -> Iterator[tuple[Tensor, Any]]:
        found = super().in_order(size, ranks, reader, by_workers)
        return with_positions(batch for _, batch in found)

    def _fingerprinted_batches(self, sample: Tensor) -> list[Any]:
        return [self.take(index) for index in sample[::8].split(1)]

    @property
    def has_unknown_layout(self) -> bool:
        return True

    def check_ranks(self, is_trained: bool) -> None:
        if is_trained and self.has_unknown_layout:
            raise conflict("dataset", _UNBATCHED_LOADER, SEVERAL_RANKS)

    def check_sampler(self) -> None:
        super().check_sampler()
        raise conflict("train.sampler", "it", f"{_UNBATCHED_LOADER}.")

    def comment(self, name: str) -> None:
        if name == "train":
            note("The DataLoader's batches come whole, so each counts as one row.")


@dataclass(frozen=True, kw_only=True, eq=False)
class GroupedSplit(BatchSplit):
    """The batches of one pass of a batch sampler.

    Only rows that the sampler puts together are sure to collate. Training asks it anew each epoch.
    """

    members: DatasetSplit
    """The single rows."""

    @property
    def sampled(self) -> DatasetSplit:
        return self.members

    @property
    def has_unknown_layout(self) -> bool:
        return False


def with_positions(batches: Iterable[Any]) -> Iterator[tuple[Tensor, Any]]:
    """Numbers the rows of batches whose sizes are not known beforehand."""
    start = 0
    for batch in batches:
        end = start + count_rows(batch)
        yield torch.arange(start, end), batch
        start = end
