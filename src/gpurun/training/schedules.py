"""The learning rate as a function of the step."""

import math
from dataclasses import dataclass

from gpurun.contract.component import Options
from gpurun.experiment import settings


@dataclass
class Schedule:
    options: Options | None
    steps_per_epoch: int
    total_steps: int
    reductions: int = 0
    """How often a plateau has lowered the rate."""

    @property
    def cycles_momentum(self) -> bool:
        return isinstance(self.options, settings.OneCycle) and self.options.cycle_momentum

    def rate(self, step: int, base: float) -> float:
        match self.options:
            case settings.StepDecay(every_epochs=every, gamma=gamma):
                return base * gamma ** (step // self.steps_per_epoch // every)
            case settings.Cosine(min_lr=lowest):
                return _anneal(base, lowest, step / self.total_steps)
            case settings.OneCycle(div_factor=first, final_div_factor=last):
                return self._cycle(step, base / first, base, base / first / last)
            case settings.Plateau(factor=factor, min_lr=lowest):
                return max(base * factor**self.reductions, min(lowest, base))
        return base

    def momentum(self, step: int) -> float | None:
        return self._cycle(step, 0.95, 0.85, 0.95) if self.cycles_momentum else None

    def _cycle(self, step: int, first: float, turn: float, last: float) -> float:
        assert isinstance(self.options, settings.OneCycle)
        peak = self.options.warmup_fraction * self.total_steps - 1
        if step <= peak:
            return _anneal(first, turn, step / peak) if peak else turn
        return _anneal(turn, last, (step - peak) / (self.total_steps - 1 - peak))


def _anneal(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2
