"""Which rows each step gets. That depends on the seed and the step's number alone."""

import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpurun.contract.errors import InputError
from gpurun.data.batches import Batching
from gpurun.data.kinds.split import Split
from gpurun.runtime import randomness

MOST_SAMPLED_ROWS = 10**7
_MOST_STEPS_AHEAD = 256


class Epoch(NamedTuple):
    rows: Tensor
    starts: Sequence[int]
    """Where each batch begins in `rows`, and where the last one ends."""

    @property
    def batches(self) -> int:
        return len(self.starts) - 1


class Order:
    """The split's rows as they lie, shuffled, or drawn so that each class is as likely."""

    is_regular = True
    """Every epoch has the same batch sizes."""

    def __init__(
        self, split: Split, batching: Batching, seed: int, shuffles: bool, balances: bool = False
    ) -> None:
        self._split = split
        self._seed = seed
        self._starts = batching.starts(len(split))
        self._balances = balances
        # Within a single batch, the order would change nothing but rounding.
        self._shuffles = shuffles and self._starts != [0, len(split)]
        batches = len(self._starts) - 1
        self.is_constant = batches == 1 and not (self._shuffles or balances)
        self.steps_per_epoch = batching.steps(batches)

    def epochs_after(self, steps: int) -> int:
        return steps // self.steps_per_epoch

    def first_step(self, epoch: int) -> int:
        return epoch * self.steps_per_epoch

    def epoch(self, number: int) -> Epoch:
        rows = self._split.rows
        if not (self._balances or self._shuffles):
            return Epoch(rows, self._starts)
        generator = randomness.generator(self._seed, "order", number)
        # Balanced rows are drawn after this, and stored runs count on that.
        positions = torch.randperm(len(rows), generator=generator)
        if self._balances:
            positions = self._balanced(generator)
        return Epoch(rows[positions], self._starts)

    def _balanced(self, generator: torch.Generator) -> Tensor:
        """Draws a class, and then one of its rows. torch.multinomial takes only 2**24 rows."""
        labels, by_class = self._split.targets.flatten().sort(stable=True)
        _, counts = labels.unique_consecutive(return_counts=True)
        class_starts = counts.cumsum(0) - counts
        classes = torch.randint(len(counts), labels.shape, generator=generator)
        within = torch.randint(2**62, labels.shape, generator=generator) % counts[classes]
        return by_class[class_starts[classes] + within]


class SampledOrder:
    """The order that the user's Sampler gives.

    It is asked for each epoch in turn, also on a resume. So a sampler that keeps a generator or a
    counter of its own still resumes exactly.
    """

    is_regular = False
    is_constant = False

    def __init__(
        self, sampler: Iterable[Any], rows: Tensor, batching: Batching, seed: int, steps: int | None
    ) -> None:
        """Orders the rows as the sampler draws them.

        With `steps`, no more is drawn for an epoch than a run so long needs.
        """
        self._sampler = sampler
        self._rows = rows
        self._batching = batching
        self._seed = seed
        self._most_batches = None
        if steps:
            self._most_batches = (steps + 1) * batching.accumulate
        self._ends: list[int] = []
        """The step at which each epoch that has been drawn ends."""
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
        set_epoch = getattr(self._sampler, "set_epoch", None)
        if set_epoch:
            set_epoch(number)
        with randomness.seeded(randomness.derive(self._seed, "order", number)):
            epoch = draw_epoch(self._sampler, len(self._rows), self._batching, self._most_batches)
        self._ends.append(self.first_step(number) + self._batching.steps(epoch.batches))
        self._drawn[number] = Epoch(self._rows[epoch.rows], epoch.starts)
        # Workers may read many short epochs ahead, and `bench` goes back to the first.
        kept = max(3, _MOST_STEPS_AHEAD // self._ends[0])
        if number > kept:
            self._drawn.pop(number - kept, None)


def draw_epoch(
    sampler: Iterable[Any], rows: int, batching: Batching, most_batches: int | None = None
) -> Epoch:
    """Takes one pass of a sampler that yields rows' numbers, or a list of them for each batch."""
    name = f"the sampler {type(sampler).__name__}"
    drawn = iter(sampler)
    try:
        first = next(drawn)
    except StopIteration:
        problem = f"{name} gives no rows. It must begin again each time it is iterated."
        raise InputError(problem) from None
    gives_lists = isinstance(first, Sized) and getattr(first, "ndim", 1) > 0
    most_items = most_batches
    if most_batches and not gives_lists:
        most_items = most_batches * batching.size
    bounded = _bounded(chain([first], drawn), name, expected=max(rows, most_items or 0))
    items = list(islice(bounded, most_items))

    flat = chain.from_iterable(items) if gives_lists else items
    try:
        numbers = torch.tensor(list(map(operator.index, flat)))
    except TypeError:
        raise InputError(f"{name} must give rows' numbers, not {first!r:.60}") from None
    wrong = numbers[(numbers < 0) | (numbers >= rows)]
    if len(wrong):
        raise InputError(f"{name} asks for row {int(wrong[0])}, and there are {rows:,} rows")
    if not gives_lists:
        return Epoch(numbers, batching.starts(len(numbers)))
    sizes = [len(item) for item in items if len(item)]
    return Epoch(numbers, [0, *accumulate(sizes)])


def _bounded(items: Iterator[Any], name: str, expected: int) -> Iterator[Any]:
    """Passes a sampler's items on, and raises an error if they seem to have no end."""
    count = 0
    for item in items:
        count += len(item) if isinstance(item, list) else 1
        if count > MOST_SAMPLED_ROWS + 2 * expected:
            raise InputError(f"{name} has not ended after {count - 1:,} rows. Set train.steps.")
        yield item
