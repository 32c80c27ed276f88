"""The learning rate as a function of the step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpurun.components import core_parts
from gpurun.contract.component import Options

Rate = Callable[[int, float], float]
"""Takes the step, counted from 0, and the optimizer's own rate."""
Groups = Sequence[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How long the run is, for a scheduler's `build`."""

    total_steps: int
    steps_per_epoch: int


@dataclass(kw_only=True)
class Schedule:
    """Sets an optimizer's groups for each step."""

    rate: Rate
    momentum: Callable[[int], float] | None = None
    plateau: "Plateau | None" = None
    is_same_for_all_seeds: bool = False

    @property
    def cycles_momentum(self) -> bool:
        return self.momentum is not None

    def apply(self, groups: Groups, bases: Sequence[float], step: int) -> None:
        for group, base in zip(groups, bases, strict=True):
            group["lr"] = self.rate(step, base)
            if self.momentum and "betas" in group:
                group["betas"] = (self.momentum(step), *group["betas"][1:])
            elif self.momentum and "momentum" in group:
                group["momentum"] = self.momentum(step)


@dataclass(frozen=True)
class WarmUp:
    """The rate rises evenly, and reaches the schedule's at the step after these."""

    steps: int
    delays: bool = False
    """The schedule begins after the warm-up. Otherwise it runs beneath it."""

    def factor(self, step: int) -> float:
        return min(1.0, (step + 1) / (self.steps + 1))

    def around(self, rate: Rate) -> Rate:
        if not self.steps:
            return rate
        delay = self.steps if self.delays else 0
        return lambda step, base: self.factor(step) * rate(max(0, step - delay), base)


@dataclass(frozen=True)
class OneCycle:
    options: core_parts.OneCycle
    total_steps: int

    def __call__(self, step: int, base: float) -> float:
        first = base / self.options.div_factor
        return self._cycle(step, first, base, first / self.options.final_div_factor)

    def momentum(self, step: int) -> float:
        return self._cycle(step, 0.95, 0.85, 0.95)

    def _cycle(self, step: int, first: float, turn: float, last: float) -> float:
        peak = self.options.warmup_fraction * self.total_steps - 1
        if step <= peak:
            return _anneal(first, turn, step / peak) if peak else turn
        return _anneal(turn, last, (step - peak) / (self.total_steps - 1 - peak))


@dataclass
class Plateau:
    options: core_parts.Plateau
    reductions: int = 0
    """Counted by the ReduceOnPlateau callback."""

    def __call__(self, step: int, base: float) -> float:
        return max(base * self.options.factor**self.reductions, min(self.options.min_lr, base))


def build(name: str, options: Options, plan: Plan) -> Rate:
    match options:
        case core_parts.StepDecay(every_steps=int(steps), gamma=gamma):
            return lambda step, base: base * gamma ** (step // steps)
        case core_parts.StepDecay(every_epochs=every, gamma=gamma):
            return lambda step, base: base * gamma ** (step // plan.steps_per_epoch // every)
        case core_parts.Cosine(min_lr=lowest):
            return lambda step, base: _anneal(base, lowest, step / plan.total_steps)
        case core_parts.Linear(min_lr=lowest):
            return lambda step, base: base + (lowest - base) * min(1, step / plan.total_steps)
        case core_parts.OneCycle():
            return OneCycle(options, plan.total_steps)
        case core_parts.Plateau():
            return Plateau(options)
    return lambda step, base: base


def _anneal(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(1, fraction))) / 2
