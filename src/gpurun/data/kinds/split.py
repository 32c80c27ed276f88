"""What every kind of data can do. The defaults here suit rows that have numbers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpurun.contract.errors import InputError
from gpurun.data.batches import split_batch
from gpurun.data.loader_workers import LoaderSettings, Reader
from gpurun.devices.active import ActiveDevice
from gpurun.process.ranks import Ranks

CPU = torch.device("cpu")
SEVERAL_RANKS = "several ranks. Start it without torchrun."
_ROWS_READ_AT_ONCE = 256

LabelCheck = Callable[[Tensor], None]
"""Raises an error for a label that the model cannot have."""
Relabel = Callable[[Tensor], Tensor]
"""Turns some rows' targets into those that take their place."""


class NoHoldOut(InputError):
    """This run cannot take validation rows out of its training rows."""

    advice = "Have the data set give a validation split."


class Fixed(NamedTuple):
    """A setting of [train] that the data has made."""

    value: Any
    reason: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Split(ABC):
    """The training, validation or test rows."""

    has_row_numbers: ClassVar[bool] = True
    """A row can be found again by its number."""
    is_in_memory: ClassVar[bool] = False
    """Taking rows is quick, runs none of the user's code, and always gives the same."""

    rows: Tensor
    """The numbers of the source's rows, on the CPU. So holding rows out copies none."""
    loader: LoaderSettings | None = None
    """What the user's DataLoader has set, if the data came in one."""

    # Size

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def length(self) -> int | None:
        """The number of rows in one pass. None if there may be no end."""
        return len(self)

    def chunk_size(self, rows: int) -> int:
        """Returns how many entries of `self.rows` to take for a batch of about so many rows."""
        return rows

    def batch_size(self, usual: int) -> int:
        """Returns how many entries of `self.rows` are evaluated at once."""
        if self.loader and self.loader.batch_size:
            return self.chunk_size(self.loader.batch_size)
        return self.chunk_size(usual)

    # Reading

    @property
    def device(self) -> torch.device:
        """Where `take` wants its index."""
        return CPU

    @abstractmethod
    def take(self, index: Tensor) -> Any:
        """Returns the batch of these entries of `rows`: a copy, which a model may write to."""

    def take_at(self, positions: Tensor | slice) -> Any:
        """Returns the batch of the rows at these positions in the split."""
        return self.take(self.rows[positions].to(self.device))

    def first(self, count: int) -> Any:
        """Returns the first rows as a batch."""
        return self.take_at(slice(count))

    def chunks(self, size: int) -> Iterator[Any]:
        """Yields all rows in batches, for a pass before the training."""
        for index in self.rows.to(self.device).split(self.chunk_size(size)):
            yield self.take(index)

    def in_order(
        self, size: int, ranks: Ranks, reader: Reader, by_workers: bool
    ) -> Iterator[tuple[Tensor, Any]]:
        """Yields a rank's share of the rows for an evaluation, as (positions, batch)."""
        size = self.batch_size(size)
        positions = torch.arange(len(self))[ranks.rank :: ranks.size]
        if not len(positions):
            return
        indices = self.rows[positions].to(self.device).split(size)
        batches = self._take_each(indices, reader, by_workers)
        yield from zip(positions.split(size), batches, strict=True)

    def _take_each(
        self, indices: Sequence[Tensor], reader: Reader, by_workers: bool
    ) -> Iterator[Any]:
        return map(self.take, indices)

    @abstractmethod
    def as_dataset(self) -> Any:
        """Returns the rows as a Dataset, for the user's Sampler."""

    def workers(self, requested: int | None) -> int:
        """Returns how many processes read the rows, where train.workers is `requested`."""
        return 0

    def draws_as_it_reads(self) -> bool:
        """Whether reading rows draws from the global random generators."""
        return False

    # Labels

    @cached_property
    def targets(self) -> Tensor:
        """Every target's values, on the CPU. They are flat where rows may differ in shape."""
        targets = (split_batch(chunk)[1] for chunk in self.chunks(_ROWS_READ_AT_ONCE))
        return torch.cat([target.flatten().cpu() for target in targets])

    @property
    def has_targets_at_hand(self) -> bool:
        """Whether `targets` needs no slow pass over the rows."""
        return True

    @property
    def part_with_known_targets(self) -> str | None:
        """Names the part that `targets` covers, where that is not all of the split."""
        return None

    @abstractmethod
    def relabelled(self, relabel: Relabel) -> Self:
        """Returns the split with other targets."""

    @abstractmethod
    def with_label_check(self, check: LabelCheck) -> Self:
        """Checks the labels now, or returns a split that checks them as they are read."""

    # Parts

    def subset(self, positions: Tensor) -> "Split":
        return replace(self, rows=self.rows[positions])

    def at_most(self, count: int, in_sequence: bool) -> "Split":
        """Returns no more than so many rows: the first, or else spread over a sorted split."""
        if count >= len(self):
            return self
        if in_sequence:
            return self.subset(torch.arange(count))
        return self.subset(torch.arange(count) * len(self) // count)

    # Devices

    def tensors_to_send(self, device: ActiveDevice) -> tuple[Tensor, ...]:
        """Returns the tensors that `to` would copy."""
        return ()

    def to(self, device: ActiveDevice) -> Self:
        """Returns the split with its rows on the device, if it holds them."""
        return self

    # Identity

    @abstractmethod
    def fingerprinted_tensors(self) -> list[Tensor]:
        """Returns the tensors that the data's fingerprint is made of."""

    @property
    def has_read_unfingerprinted_targets(self) -> bool:
        """Whether all targets are known by now, of which the fingerprint has only a sample."""
        return False

    def row_digests(self) -> NDArray[np.uint64] | None:
        """Returns a digest of each row's inputs. None where all rows would have to be read."""
        return None

    @property
    def rows_compared_at_once(self) -> int:
        """How many rows can be read together, each as it would be alone."""
        return _ROWS_READ_AT_ONCE

    @property
    def is_repeatable(self) -> bool:
        """False if a second pass was seen to begin with other rows, under the same seed."""
        return True

    @property
    def saves_its_position(self) -> bool:
        """Whether the user's object has a state_dict for where its pass stands."""
        return False

    # What it fixes, refuses and warns of

    @property
    def sampler(self) -> Any:
        """The DataLoader's sampler, if that does more than shuffle."""
        return self.loader.sampler if self.loader else None

    @property
    def has_unknown_layout(self) -> bool:
        """Whether batches come ready-made, so that their rows need not be their first axis."""
        return False

    def fixed_settings(self) -> dict[str, Fixed]:
        """Returns the keys of [train] that the data has set, where it is the training split."""
        if not self.loader:
            return {}
        values = {"batch_size": self.loader.batch_size, "drop_last": self.loader.drop_last}
        if self.loader.sampler is None:
            values["shuffle"] = self.loader.shuffle
        return {
            key: Fixed(value, f"the data's DataLoader has {key}={value}")
            for key, value in values.items()
        }

    def check_ranks(self, is_trained: bool) -> None:
        """Raises an error if several ranks cannot share these rows."""
        return

    def check_sampler(self) -> None:
        """Raises an error if train.sampler cannot order these rows."""
        if self.sampler is not None:
            raise conflict("train.sampler", "it", "a DataLoader that has a sampler of its own.")

    def check_hold_out(self, key: str) -> None:
        """Raises NoHoldOut if this key cannot take validation rows out."""
        if self.sampler is not None:
            raise no_hold_out(key, "a sampler of your own")

    def check_cache(self) -> None:
        """Raises an error if `train.cache = true` cannot keep these rows."""
        if not self.has_row_numbers:
            raise InputError(
                "it takes no stream, and no DataLoader that makes its own batches",
                key="train.cache",
            )

    def comment(self, name: str) -> None:
        """Sends the notes and warnings about this kind of data, for the split of this name."""
        return

    def comment_on_workers(self, requested: int | None, has_own_generator: bool) -> None:
        """Says so if workers would not be used, or would change the result."""
        return


def conflict(key: str, what: str, other: str) -> InputError:
    return InputError(f"{what} cannot be combined with {other}", key=key)


def no_hold_out(key: str, what: str) -> NoHoldOut:
    return NoHoldOut(f"{key} cannot be combined with {what}. {NoHoldOut.advice}")
