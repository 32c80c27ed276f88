"""Finds copies: among a data set's training rows, and of those rows in its other splits."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import torch

from gpurun.contract.copies import Array, are_copies, digest_rows, numbered
from gpurun.contract.data import Data
from gpurun.contract.errors import InputError
from gpurun.data.batches import all_tensors, split_batch, without_extras
from gpurun.data.kinds.split import Split
from gpurun.data.kinds.tensors import as_array


@dataclass(frozen=True, kw_only=True, eq=False)
class Repeats:
    """Compares rows by the data's `identities`, or else by their inputs."""

    data: Data
    splits: Mapping[str, Split]
    row_digests: Mapping[str, Array] | None
    """By split, where the rows are tensors."""

    @cached_property
    def in_training_rows(self) -> Array | None:
        """A number for each training row that its copies share. None if there are no copies.

        It takes a pass over a Dataset. One that draws as it reads shows no copies.
        """
        train = self.splits["train"]
        if self._digests:
            digests = self._digests["train"]
        elif train.has_row_numbers and not train.draws_as_it_reads():
            digests = np.concatenate([digest_rows(inputs) for inputs in _inputs_of(train)])
        else:
            return None
        return digests if are_copies(digests, self._sample) else None

    @cached_property
    def trained_on(self) -> dict[str, Array]:
        """For each other split that repeats training rows, whether each of its rows does."""
        if not self._digests:
            return {}
        train = self._digests["train"]
        found = {}
        for name, digests in self._digests.items():
            if name == "train":
                continue
            is_trained = np.isin(digests, train)
            if is_trained.any() and are_copies(np.concatenate([train, digests]), self._sample):
                found[name] = is_trained
        return found

    @cached_property
    def _digests(self) -> Mapping[str, Array] | None:
        identities = self.data.identities
        if not identities:
            return self.row_digests
        counts = [len(split) for split in self.splits.values()]
        if [len(identities.get(name, ())) for name in self.splits] != counts:
            problem = "`identities` needs one value for each row of each split"
            raise InputError(problem, key="dataset")
        numbers = numbered(chain.from_iterable(identities[name] for name in self.splits))
        return dict(zip(self.splits, np.split(numbers, np.cumsum(counts)[:-1]), strict=True))

    def _sample(self, positions: Array) -> list[Array] | None:
        """Returns the inputs of the training rows among these. None if they have no columns."""
        train = self.splits["train"]
        if self.data.identities:
            return None
        sampled = train.subset(torch.from_numpy(positions[positions < len(train)]))
        batches = list(_inputs_of(sampled))
        if len({tuple(array.shape[1:] for array in inputs) for inputs in batches}) != 1:
            return None
        return [np.concatenate(arrays) for arrays in zip(*batches, strict=True)]


def _inputs_of(split: Split) -> Iterator[list[Array]]:
    """Yields each batch's inputs, as arrays with one entry for each row."""
    size = split.rows_compared_at_once
    for batch in split.chunks(size):
        inputs, _ = split_batch(batch)
        arrays = [as_array(tensor) for tensor in all_tensors(without_extras(inputs))]
        if size == 1:
            # A `collate` need not put the rows first.
            arrays = [array.reshape(1, -1) for array in arrays]
        yield arrays
