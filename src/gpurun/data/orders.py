"""Which rows each step gets. That depends on the seed and the step's number alone."""

import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpurun.contract.errors import InputError
from gpurun.data.splits import Split
from gpurun.runtime import randomness

MOST_SAMPLED_ROWS = 10**7
_MOST_STEPS_AHEAD = 256


class Epoch(NamedTuple):
    rows: Tensor
    starts: Sequence[int]
    """Where each batch begins in `rows`, and where the last one ends."""


class Batching(NamedTuple):
    size: int
    accumulate: int = 1
    drop_last: bool = False
    smallest: int = 1
    """A last batch below this joins the one before: BatchNorm needs two rows."""

    def starts(self, rows: int) -> list[int]:
        whole, rest = divmod(rows, self.size)
        if not self.drop_last:
            return [*range(0, max(1, whole + (rest >= self.smallest)) * self.size, self.size), rows]
        if not whole:
            raise InputError(
                f"it leaves no batch of {self.size:,} from {rows:,} rows. Lower the batch size.",
                key="train.drop_last",
            )
        return list(range(0, whole * self.size + 1, self.size))

    def steps(self, batches: int) -> int:
        return -(-batches // self.accumulate)


class Order:
    """The split's rows as they lie, shuffled, or drawn so that each class is as likely."""

    is_regular = True
    """Every epoch has the same batch sizes."""

    def __init__(
        self, split: Split, batching: Batching, seed: int, shuffles: bool, balances: bool = False
    ) -> None:
        self._split, self._batching, self._seed = split, batching, seed
        self._starts = batching.starts(len(split))
        self._balances = balances
        # Within a single batch, the order would change nothing but rounding.
        self._shuffles = shuffles and self._starts != [0, len(split)]
        self.is_constant = len(self._starts) == 2 and not (self._shuffles or balances)
        self.steps_per_epoch = batching.steps(len(self._starts) - 1)

    def epochs_after(self, steps: int) -> int:
        return steps // self.steps_per_epoch

    def first_step(self, epoch: int) -> int:
        return epoch * self.steps_per_epoch

    def epoch(self, number: int) -> Epoch:
        rows = self._split.rows
        if self._balances or self._shuffles:
            draws = randomness.generator(self._seed, "order", number)
            shuffled = torch.randperm(len(rows), generator=draws)
            rows = rows[self._balanced(draws) if self._balances else shuffled]
        return Epoch(rows, self._starts)

    def _balanced(self, draws: torch.Generator) -> Tensor:
        """A class, then one of its rows. torch.multinomial takes only 2**24 rows."""
        labels, by_class = self._split.targets.flatten().sort(stable=True)
        counts = labels.unique_consecutive(return_counts=True)[1]
        classes = torch.randint(len(counts), labels.shape, generator=draws)
        within = torch.randint(2**62, labels.shape, generator=draws) % counts[classes]
        return by_class[(counts.cumsum(0) - counts)[classes] + within]


class SampledOrder:
    """By the user's Sampler, which is asked for each epoch in turn, also on a resume.

    So one that keeps a generator or a counter of its own still resumes exactly.
    """

    is_regular = is_constant = False

    def __init__(
        self, sampler: Iterable[Any], rows: Tensor, batching: Batching, seed: int, steps: int | None
    ) -> None:
        """With `steps`, no more is drawn for an epoch than a run so long needs."""
        self._sampler, self._rows, self._batching, self._seed = sampler, rows, batching, seed
        self._most_batches = steps and (steps + 1) * batching.accumulate
        self._ends: list[int] = []
        self._drawn: dict[int, Epoch] = {}
        self._draw_next()
        self.steps_per_epoch = self._ends[0]

    def epochs_after(self, steps: int) -> int:
        while self._ends[-1] < steps:
            self._draw_next()
        return bisect_right(self._ends, steps)

    def first_step(self, epoch: int) -> int:
        return self._ends[epoch - 1] if epoch else 0

    def epoch(self, number: int) -> Epoch:
        if number not in self._drawn:
            del self._ends[number:]
            self._drawn = {n: epoch for n, epoch in self._drawn.items() if n < number}
        while len(self._ends) <= number:
            self._draw_next()
        return self._drawn[number]

    def _draw_next(self) -> None:
        number = len(self._ends)
        if set_epoch := getattr(self._sampler, "set_epoch", None):
            set_epoch(number)
        with randomness.seeded(randomness.derive(self._seed, "order", number)):
            epoch = draw_epoch(self._sampler, len(self._rows), self._batching, self._most_batches)
        self._ends.append(self.first_step(number) + self._batching.steps(len(epoch.starts) - 1))
        self._drawn[number] = Epoch(self._rows[epoch.rows], epoch.starts)
        # Workers may read many short epochs ahead, and `bench` goes back to the first.
        kept = max(3, _MOST_STEPS_AHEAD // self._ends[0])
        if number > kept:
            self._drawn.pop(number - kept, None)


def draw_epoch(
    sampler: Iterable[Any], rows: int, batching: Batching, most_batches: int | None = None
) -> Epoch:
    """One pass of a sampler that yields rows' numbers, or a list of them for each batch."""
    name, drawn = f"the sampler {type(sampler).__name__}", iter(sampler)
    if not (first := list(islice(drawn, 1))):
        raise InputError(f"{name} gives no rows. It must begin again each time it is iterated.")
    gives_lists = isinstance(first[0], Sized) and getattr(first[0], "ndim", 1) > 0
    most = most_batches and most_batches * (1 if gives_lists else batching.size)
    items = list(islice(_bounded(chain(first, drawn), name, max(rows, most or 0)), most))
    try:
        numbers = torch.tensor([*map(operator.index, chain(*items) if gives_lists else items)])
    except TypeError:
        raise InputError(f"{name} must give rows' numbers, not {first[0]!r:.60}") from None
    if len(wrong := numbers[(numbers < 0) | (numbers >= rows)]):
        raise InputError(f"{name} asks for row {int(wrong[0])}, and there are {rows:,} rows")
    sizes = filter(None, map(len, items)) if gives_lists else None
    return Epoch(numbers, [0, *accumulate(sizes)] if sizes else batching.starts(len(numbers)))


def _bounded(items: Iterator[Any], name: str, expected: int) -> Iterator[Any]:
    count = 0
    for item in items:
        count += len(item) if isinstance(item, list) else 1
        if count > MOST_SAMPLED_ROWS + 2 * expected:
            raise InputError(f"{name} has not ended after {count - 1:,} rows. Set train.steps.")
        yield item
