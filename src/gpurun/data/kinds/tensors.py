"""Rows that are held in tensors, so that a batch is one indexing."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset

from gpurun.contract.messages import note
from gpurun.data.kinds.split import LabelCheck, Split, relabel
from gpurun.devices.active import ActiveDevice

_WORDS_DIGESTED_AT_ONCE = 2**16


@dataclass(frozen=True, kw_only=True, eq=False)
class TensorSplit(Split):
    """One tensor for each input, and a last one for the targets."""

    is_in_memory: ClassVar[bool] = True

    tensors: tuple[Tensor, ...]
    sent: dict[torch.device, tuple[Tensor, ...]] = field(default_factory=dict)
    """The copies on devices. Subsets share this, so that a device holds one copy."""

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    def take(self, index: Tensor) -> Any:
        return tuple([tensor.index_select(0, index) for tensor in self.tensors])

    def as_dataset(self) -> Any:
        return TensorDataset(*(tensor.cpu() for tensor in self.tensors))

    @cached_property
    def targets(self) -> Tensor:
        return self.tensors[-1].cpu()[self.rows]

    def relabelled(self, labels: Tensor) -> Self:
        *inputs, targets = self.tensors
        return replace(self, tensors=(*inputs, relabel(targets, labels)), sent={})

    def with_label_check(self, check: LabelCheck) -> Self:
        check(self.targets)
        return self

    def tensors_to_send(self, device: ActiveDevice) -> tuple[Tensor, ...]:
        if device.torch_device in self.sent:
            return ()
        return self.tensors

    def to(self, device: ActiveDevice) -> Self:
        if device.torch_device not in self.sent:
            self.sent[device.torch_device] = tuple(map(device.send, self.tensors))
        return replace(self, tensors=self.sent[device.torch_device])

    def fingerprinted_tensors(self) -> list[Tensor]:
        return list(self.tensors)

    def row_digests(self) -> NDArray[np.uint64] | None:
        inputs = self.tensors[:-1] or self.tensors
        keys = np.random.PCG64(0)
        digests = np.zeros(len(inputs[0]), np.uint64)
        for tensor in inputs:
            _add_digests(digests, tensor, keys)
        return digests

    def comment_on_workers(self, requested: int | None, has_own_generator: bool) -> None:
        if requested:
            note("train.workers is not used: the rows are tensors already.")


@dataclass(frozen=True, kw_only=True, eq=False)
class CachedSplit(TensorSplit):
    """A Dataset's rows, which train.cache has read into tensors."""

    origin: Split

    def as_dataset(self) -> Any:
        return self.origin.as_dataset()

    def draws_as_it_reads(self) -> bool:
        return self.origin.draws_as_it_reads()

    @property
    def has_read_unfingerprinted_targets(self) -> bool:
        return True

    def row_digests(self) -> NDArray[np.uint64] | None:
        """Returns None, as its origin does, so that caching changes nothing that a run stores."""
        return None

    def comment_on_workers(self, requested: int | None, has_own_generator: bool) -> None:
        """Says nothing, since the workers may have filled the cache."""


def _add_digests(digests: NDArray[np.uint64], tensor: Tensor, keys: np.random.PCG64) -> None:
    """Adds a random sum of each row's 64-bit words. hashlib, row by row, is ten times as slow."""
    row_bytes = tensor[0].nbytes
    words = math.ceil(row_bytes / 8)
    if not words:
        return
    factors = keys.random_raw(words) | np.uint64(1)
    step = max(1, _WORDS_DIGESTED_AT_ONCE // words)
    padded = torch.zeros(min(step, len(tensor)), words * 8, dtype=torch.uint8)
    for start in range(0, len(tensor), step):
        rows = tensor[start : start + step].clone(memory_format=torch.contiguous_format)
        count = len(rows)
        padded[:count, :row_bytes] = rows.view(-1).view(torch.uint8).view(count, -1)
        values = padded[:count].numpy().view(np.uint64)
        # Or a float such as 1.0, whose low bits are zero, would reach only the sum's top bits.
        folded = values ^ (values >> np.uint64(32))
        digests[start : start + step] += folded @ factors
