"""From samples to words. Reads no clock."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from gpurun.studies import statistics
from gpurun.studies.bench.cells import Cell

Verdict = dict[str, Any]

_NOTICEABLE_SECONDS = 0.05


def by_size(cells: Sequence[Cell]) -> list[list[Cell]]:
    """The measured cells of each size; numbers in rising order."""
    sizes = list({repr(cell.vary): cell.vary for cell in cells}.values())
    if all(type(value) in (int, float) for size in sizes for value in size.values()):
        sizes.sort(key=lambda size: list(size.values()))
    return [[cell for cell in cells if cell.vary == size and cell.is_measured] for size in sizes]


def _ratio(slow: Cell, fast: Cell) -> tuple[float, statistics.Interval | None]:
    return statistics.ratio(slow.samples, fast.samples, paired=slow.saved_in == fast.saved_in)


def add_speedups(cells: Sequence[Cell]) -> None:
    """Each against the first contender that was measured at its size."""
    for group in by_size(cells):
        for cell in group:
            cell.speedup, cell.interval = (
                (1.0, None) if cell is group[0] else _ratio(group[0], cell)
            )


def judge(cells: Sequence[Cell]) -> list[Verdict]:
    verdicts, decided = [], []
    for group in by_size(cells):
        if len(group) < 2:
            continue
        best, second, *_ = sorted(
            group, key=lambda cell: math.fsum(map(math.log, cell.samples)) / len(cell.samples)
        )
        verdicts.append(verdict := _winner(best, second))
        if verdict["winner"]:
            decided.append((best, group))
            verdicts += _repayment(best, second)
        verdicts += _agreement(group)
    for (before, earlier), (after, later) in itertools.pairwise(decided):
        if before.contender != after.contender:
            verdicts += _crossover(before, after, earlier, later)
    return verdicts


def _verdict(kind: str, cell: Cell, text: str, **more: Any) -> Verdict:
    where = ", ".join(f"{key} = {value}" for key, value in cell.vary.items())
    return {
        "kind": kind,
        "vary": cell.vary,
        **more,
        "text": f"At {where}: {text}" if where else text,
    }


def _winner(best: Cell, second: Cell) -> Verdict:
    times, interval = _ratio(second, best)
    pair = f"{best.contender} and {second.contender}"
    if interval is None:
        return _verdict("tie", best, f"{pair} have too few samples to call.", winner=None)
    span = f"{interval[0]:.2f} to {interval[1]:.2f}"
    if interval[0] <= 1:
        return _verdict("tie", best, f"{pair} are too close to call (ratio {span}).", winner=None)
    text = f"{best.contender} wins, {times:.2f} times as fast as {second.contender} ({span})."
    return _verdict("winner", best, text, winner=best.contender)


def _repayment(best: Cell, second: Cell) -> list[Verdict]:
    extra = best.startup - second.startup
    saving = second.median_seconds / second.steps - best.median_seconds / best.steps
    if extra < _NOTICEABLE_SECONDS or saving <= 0:
        return []
    steps = math.ceil(extra / saving)
    text = f"{best.contender} starts {extra:.2g} s later, and repays that after {steps:,} steps"
    if steps > best.steps:
        text += f"; this run has {best.steps:,}, so {second.contender} finishes it first"
    return [_verdict("start-up", best, f"{text}.", steps=steps)]


def _agreement(group: Sequence[Cell]) -> list[Verdict]:
    """Measured against how far the loss moved, so that a contender that does not learn shows."""
    first, *others = group
    for other in others:
        if first.loss is None or first.first_loss is None or other.loss is None:
            continue
        allowed = 0.1 * abs(first.first_loss - first.loss) + 1e-4 * abs(first.first_loss) + 1e-9
        if abs(other.loss - first.loss) > allowed:
            text = (
                f"the losses disagree after the same steps ({first.contender} {first.loss:.5g}, "
                f"{other.contender} {other.loss:.5g}), so they may not be doing the same work."
            )
            return [_verdict("losses", first, text if first.vary else text[0].upper() + text[1:])]
    return []


def _crossover(
    before: Cell, after: Cell, earlier: Sequence[Cell], later: Sequence[Cell]
) -> list[Verdict]:
    loser_before = next((cell for cell in earlier if cell.contender == after.contender), None)
    loser_after = next((cell for cell in later if cell.contender == before.contender), None)
    if not loser_before or not loser_after:
        return []
    ((key, low),), (high,) = before.vary.items(), after.vary.values()
    estimate = None
    if all(type(value) in (int, float) and value > 0 for value in (low, high)):
        # Where the two straight lines cross, on the plot's logarithmic axes.
        lead, lag = (
            math.log(_ratio(*pair)[0]) for pair in ((loser_before, before), (loser_after, after))
        )
        estimate = low * (high / low) ** (lead / (lead + lag))
    text = (
        f"The winner changes from {before.contender} to {after.contender} "
        f"between {key} = {low} and {high}."
    )
    return [{"kind": "crossover", "between": [low, high], "estimate": estimate, "text": text}]
