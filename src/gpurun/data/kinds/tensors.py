"""Rows that are held in tensors, so that a batch is one indexing."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset

from gpurun.contract.copies import digest_rows
from gpurun.contract.messages import note
from gpurun.data.kinds.split import LabelCheck, Relabel, Split
from gpurun.devices.active import ActiveDevice

_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16}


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

    def relabelled(self, relabel: Relabel) -> Self:
        *inputs, targets = self.tensors
        return replace(self, tensors=(*inputs, relabel(targets)), sent={})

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
        return digest_rows([as_array(tensor) for tensor in inputs])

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


def as_array(tensor: Tensor) -> NDArray[Any]:
    """Returns an array of the same bytes. A short float, which NumPy may lack, is an integer."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    integer = _INTEGERS_BY_SIZE.get(tensor.element_size())
    if integer and tensor.is_floating_point():
        tensor = tensor.view(integer)
    return tensor.numpy(force=True)
