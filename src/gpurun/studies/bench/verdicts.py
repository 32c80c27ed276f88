"""Turns a bench's samples into speed-ups and sentences. It reads no clock."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from gpurun.studies import statistics
from gpurun.studies.bench.cells import Cell

Verdict = dict[str, Any]

_NOTICEABLE_SECONDS = 0.05


def judge(cells: Sequence[Cell]) -> list[Verdict]:
    """Says who wins at each size, with what qualifies that, and where the winner changes."""
    verdicts = []
    decided_sizes = []
    for group in _by_size(cells):
        if len(group) < 2:
            continue
        best, second, *_ = sorted(group, key=_mean_log_seconds)
        verdict = _winner(best, second)
        verdicts.append(verdict)
        if verdict["winner"]:
            decided_sizes.append((best, group))
            verdicts += _start_up_cost(best, second)
        verdicts += _disagreeing_losses(group)
    for (before, smaller), (after, larger) in itertools.pairwise(decided_sizes):
        if before.contender != after.contender:
            verdicts += _crossover(before=before, after=after, smaller=smaller, larger=larger)
    return verdicts


def add_speedups(cells: Sequence[Cell]) -> None:
    """Gives each cell its speed-up over the first contender that was measured at its size."""
    for group in _by_size(cells):
        if not group:
            continue
        first, *others = group
        first.speedup = 1.0
        first.interval = None
        for cell in others:
            cell.speedup, cell.interval = _ratio(slow=first, fast=cell)


def _by_size(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Returns the measured cells of each size. Sizes that are numbers come in rising order."""
    sizes = list({repr(cell.vary): cell.vary for cell in cells}.values())
    if all(_are_numbers(size.values()) for size in sizes):
        sizes.sort(key=lambda size: list(size.values()))
    measured = [cell for cell in cells if cell.is_measured]
    return [[cell for cell in measured if cell.vary == size] for size in sizes]


def _are_numbers(values: Iterable[object]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _mean_log_seconds(cell: Cell) -> float:
    return math.fsum(map(math.log, cell.samples)) / len(cell.samples)


def _ratio(*, slow: Cell, fast: Cell) -> tuple[float, statistics.Interval | None]:
    return statistics.ratio(slow.samples, fast.samples, paired=slow.saved_in == fast.saved_in)


def _verdict(kind: str, cell: Cell, text: str, **fields: Any) -> Verdict:
    """Builds a verdict on a cell's size, which the text then starts with."""
    where = ", ".join(f"{key} = {value}" for key, value in cell.vary.items())
    if where:
        text = f"At {where}: {text}"
    return {"kind": kind, "vary": cell.vary, **fields, "text": text}


def _winner(best: Cell, second: Cell) -> Verdict:
    times, interval = _ratio(slow=second, fast=best)
    pair = f"{best.contender} and {second.contender}"
    if interval is None:
        return _verdict("tie", best, f"{pair} have too few samples to call.", winner=None)
    span = f"{interval[0]:.2f} to {interval[1]:.2f}"
    if interval[0] <= 1:
        return _verdict("tie", best, f"{pair} are too close to call (ratio {span}).", winner=None)
    text = f"{best.contender} wins, {times:.2f} times as fast as {second.contender} ({span})."
    return _verdict("winner", best, text, winner=best.contender)


def _start_up_cost(best: Cell, second: Cell) -> list[Verdict]:
    """Says how many steps repay the winner's start-up, if that is the slower one."""
    extra_seconds = best.startup - second.startup
    saved_each_step = second.median_seconds / second.steps - best.median_seconds / best.steps
    if extra_seconds < _NOTICEABLE_SECONDS or saved_each_step <= 0:
        return []
    steps = math.ceil(extra_seconds / saved_each_step)
    text = (
        f"{best.contender} starts {extra_seconds:.2g} s later, "
        f"and repays that after {steps:,} steps"
    )
    if steps > best.steps:
        text += f"; this run has {best.steps:,}, so {second.contender} finishes it first"
    return [_verdict("start-up", best, f"{text}.", steps=steps)]


def _disagreeing_losses(group: Sequence[Cell]) -> list[Verdict]:
    """Reports a contender whose loss differs from the first one's after the same steps.

    That is measured against how far the loss moved, so that one that does not learn shows.
    """
    first, *others = group
    if first.loss is None or first.first_loss is None:
        return []
    allowed = 0.1 * abs(first.first_loss - first.loss) + 1e-4 * abs(first.first_loss) + 1e-9
    article = "the" if first.vary else "The"
    for other in others:
        if other.loss is not None and abs(other.loss - first.loss) > allowed:
            text = (
                f"{article} losses disagree after the same steps "
                f"({first.contender} {first.loss:.5g}, {other.contender} {other.loss:.5g}), "
                "so they may not be doing the same work."
            )
            return [_verdict("losses", first, text)]
    return []


def _crossover(
    *, before: Cell, after: Cell, smaller: Sequence[Cell], larger: Sequence[Cell]
) -> list[Verdict]:
    """Says where the winner changes: `before` wins among `smaller`, and `after` among `larger`."""
    loser_before = next((cell for cell in smaller if cell.contender == after.contender), None)
    loser_after = next((cell for cell in larger if cell.contender == before.contender), None)
    if not loser_before or not loser_after:
        return []
    (key,) = before.vary
    low = before.vary[key]
    high = after.vary[key]
    estimate = None
    if _are_numbers((low, high)) and low > 0 and high > 0:
        # Where the two straight lines cross, on the plot's logarithmic axes.
        lead_before = math.log(_ratio(slow=loser_before, fast=before)[0])
        lead_after = math.log(_ratio(slow=loser_after, fast=after)[0])
        estimate = low * (high / low) ** (lead_before / (lead_before + lead_after))
    text = (
        f"The winner changes from {before.contender} to {after.contender} "
        f"between {key} = {low} and {high}."
    )
    return [{"kind": "crossover", "between": [low, high], "estimate": estimate, "text": text}]
