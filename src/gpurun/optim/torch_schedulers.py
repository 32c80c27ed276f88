"""A scheduler class of torch's kind, such as MultiStepLR, as a Schedule."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from gpurun.contract.errors import InputError
from gpurun.optim.schedules import Groups, Schedule, WarmUp


class _StandIn(torch.optim.Optimizer):
    """Copies of the groups, for a scheduler to write to. torch's __init__ imports the compiler."""

    def __init__(self, groups: Groups) -> None:
        self.param_groups = [dict(group) for group in groups]
        self.defaults = dict(groups[0])

    def step(self, closure: Any = None) -> Any:
        pass


class Replayed(Schedule):
    """No checkpoint holds the scheduler: a resume steps a new one as often. So any class fits."""

    def __init__(
        self,
        make: Callable[[torch.optim.Optimizer], Any],
        groups: Groups,
        calls_before: Callable[[int], int],
        warm_up: WarmUp,
        scores: list[float],
    ) -> None:
        """`calls_before` a step is how often it has been stepped; a plateau takes the `scores`."""
        super().__init__(rate=self._first_rate)
        self._make, self._first = make, [g | {"lr": float(g["lr"])} for g in groups]
        self._calls_before, self._warm_up, self.scores = calls_before, warm_up, scores
        self._begin()

    @property
    def watches_a_metric(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau)

    @property
    def cycles_momentum(self) -> bool:
        return bool(getattr(self.scheduler, "cycle_momentum", False))

    def apply(self, groups: Groups, bases: Sequence[float], step: int) -> None:
        keys = ("betas", "momentum") if self.cycles_momentum else ()
        for group, own, first in zip(groups, self._groups_at(step), self._first, strict=True):
            if not 0 <= (rate := float(own["lr"])) < math.inf:
                raise InputError(f"it gave the rate {rate} for step {step}", key="scheduler")
            group |= {key: own[key] for key in first if key in keys or own[key] is not first[key]}
            group["lr"] = rate * self._warm_up.factor(step)

    def _first_rate(self, step: int, base: float) -> float:
        return float(self._groups_at(step)[0]["lr"]) * self._warm_up.factor(step)

    def _begin(self) -> None:
        self._optimizer, self._calls = _StandIn(self._first), 0
        self.scheduler = self._make(self._optimizer)
        if not callable(getattr(self.scheduler, "step", None)):
            raise InputError(
                f"it gave {self.scheduler!r:.60}, not a scheduler. Name a class that "
                'takes the optimizer first, such as "torch.optim.lr_scheduler:MultiStepLR".',
                key="scheduler",
            )

    def _groups_at(self, step: int) -> Groups:
        calls = len(self.scores) if self.watches_a_metric else self._calls_before(step)
        if calls < self._calls:
            self._begin()
        while self._calls < calls:
            # Or torch would warn that the scheduler is stepped before the optimizer.
            self._optimizer.step()
            self.scheduler.step(*self.scores[self._calls :][:1] if self.watches_a_metric else ())
            self._calls += 1
        return self._optimizer.param_groups
