"""Rows by index: from tensors, a batch in one call; from a Dataset, row by row."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import default_collate

from gpurun.contract.data import Data
from gpurun.devices.active import ActiveDevice
from gpurun.training.batches import split_batch

CPU = torch.device("cpu")


@dataclass(frozen=True, kw_only=True, eq=False)
class Split:
    rows: Tensor
    """Which of the source's rows, on the CPU. Holding rows out copies none."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def device(self) -> torch.device:
        """Where `take` wants its index."""
        return CPU

    def subset(self, positions: Tensor) -> Self:
        return replace(self, rows=self.rows[positions])

    def take(self, index: Tensor) -> Any:
        """The batch of these entries of `rows`. It is a copy, which a model may write to."""
        raise NotImplementedError

    def chunks(self, size: int) -> Iterator[Any]:
        for index in self.rows.to(self.device).split(size):
            yield self.take(index)

    @cached_property
    def targets(self) -> Tensor:
        """Every target's values, on the CPU; flat where the rows may differ in shape."""
        return torch.cat([split_batch(chunk)[1].flatten().cpu() for chunk in self.chunks(256)])


@dataclass(frozen=True, kw_only=True, eq=False)
class TensorSplit(Split):
    tensors: tuple[Tensor, ...]
    moved: dict[torch.device, tuple[Tensor, ...]] = field(default_factory=dict)
    """Shared by subsets, so that a device holds one copy."""

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    def take(self, index: Tensor) -> Any:
        return tuple([tensor.index_select(0, index) for tensor in self.tensors])

    def to(self, device: ActiveDevice) -> Self:
        if device.torch_device not in self.moved:
            self.moved[device.torch_device] = tuple(map(device.send, self.tensors))
        return replace(self, tensors=self.moved[device.torch_device])

    @cached_property
    def targets(self) -> Tensor:
        return self.tensors[-1].cpu()[self.rows]


@dataclass(frozen=True, kw_only=True, eq=False)
class DatasetSplit(Split):
    """Never turned into tensors: that would freeze a Dataset's own random transforms."""

    dataset: Any
    collate: Callable[[list[Any]], Any] | None = None
    check: Callable[[Any], None] | None = None
    """Looks at each batch while it is still on the CPU."""

    def take(self, index: Tensor) -> Any:
        indices = index.tolist()
        many = getattr(self.dataset, "__getitems__", None)
        rows = many(indices) if many else [self.dataset[i] for i in indices]
        batch = (self.collate or default_collate)(rows)
        if self.check:
            self.check(batch)
        return batch

    @cached_property
    def targets(self) -> Tensor:
        listed = getattr(self.dataset, "targets", None)
        if listed is not None and not self.collate and len(listed) == len(self.dataset):
            # __getitem__ may transform them, so they count only if a sample agrees.
            sample = self.rows[:: max(1, len(self) // 16)]
            try:
                targets, seen = torch.as_tensor(listed), split_batch(self.take(sample))[1]
                if targets.shape[1:] == seen.shape[1:] and bool((targets[sample] == seen).all()):
                    return targets[self.rows].to(seen.dtype)
            except (TypeError, ValueError):
                pass
        return super().targets


@dataclass(frozen=True)
class LoadedData:
    """What a data set built, with its rows checked and fingerprinted."""

    data: Data
    splits: Mapping[str, Split]
    fingerprint: str
