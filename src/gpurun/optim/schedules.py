"""Gives the learning rate as a function of the step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpurun.components import core_parts
from gpurun.contract.component import Options

Rate = Callable[[int, float], float]
"""Takes the step, counted from 0, and the optimizer's own learning rate."""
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
    """Gives a step's momentum, or Adam's first beta, where that is cycled."""
    plateau: "Plateau | None" = None
    is_same_for_all_seeds: bool = False

    @property
    def cycles_momentum(self) -> bool:
        return self.momentum is not None

    def apply(self, groups: Groups, bases: Sequence[float], step: int) -> None:
        """Sets the groups for this step. `bases` are their learning rates without a schedule."""
        for group, base in zip(groups, bases, strict=True):
            group["lr"] = self.rate(step, base)
            if self.momentum and "betas" in group:
                group["betas"] = (self.momentum(step), *group["betas"][1:])
            elif self.momentum and "momentum" in group:
                group["momentum"] = self.momentum(step)


@dataclass(frozen=True)
class WarmUp:
    """Raises the learning rate evenly, to reach the schedule's at the step after these."""

    steps: int
    delays: bool = False
    """The schedule begins after the warm-up. Otherwise it runs beneath it."""

    def factor(self, step: int) -> float:
        return min(1.0, (step + 1) / (self.steps + 1))

    def around(self, rate: Rate) -> Rate:
        """Returns this rate with the warm-up added."""
        if not self.steps:
            return rate
        delay = self.steps if self.delays else 0
        return lambda step, base: self.factor(step) * rate(max(0, step - delay), base)


@dataclass(frozen=True)
class OneCycle:
    """Raises the learning rate to the optimizer's own and then lowers it, as OneCycleLR does."""

    options: core_parts.OneCycle
    total_steps: int

    def __call__(self, step: int, base: float) -> float:
        first = base / self.options.div_factor
        last = first / self.options.final_div_factor
        return self._cycle(step, first=first, turn=base, last=last)

    def momentum(self, step: int) -> float:
        return self._cycle(step, first=0.95, turn=0.85, last=0.95)

    def _cycle(self, step: int, *, first: float, turn: float, last: float) -> float:
        """Anneals from `first` to `turn`, and from there to `last`."""
        turning_step = self.options.warmup_fraction * self.total_steps - 1
        if step > turning_step:
            fraction = (step - turning_step) / (self.total_steps - 1 - turning_step)
            return _anneal(turn, last, fraction)
        if turning_step == 0:
            return turn
        return _anneal(first, turn, step / turning_step)


@dataclass
class Plateau:
    """Lowers the learning rate by a factor each time that a metric has stalled."""

    options: core_parts.Plateau
    reductions: int = 0
    """Counted by the ReduceOnPlateau callback."""

    def __call__(self, step: int, base: float) -> float:
        reduced = base * self.options.factor**self.reductions
        lowest = min(self.options.min_lr, base)
        return max(reduced, lowest)


def build(name: str, options: Options, plan: Plan) -> Rate:
    """Builds a built-in scheduler. One without options keeps the learning rate constant."""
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
    """Goes from `start` to `end` along half a cosine, as `fraction` goes from 0 to 1."""
    return end + (start - end) * (1 + math.cos(math.pi * min(1, fraction))) / 2
