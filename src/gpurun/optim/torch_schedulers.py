"""Turns a scheduler class of torch's kind, such as MultiStepLR, into a Schedule."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from gpurun.contract.errors import InputError
from gpurun.optim.schedules import Groups, Schedule, WarmUp


class _StandIn(torch.optim.Optimizer):
    """Holds copies of the groups, for a scheduler to write to.

    It skips torch's __init__, which imports the compiler.
    """

    def __init__(self, groups: Groups) -> None:
        self.param_groups = [dict(group) for group in groups]
        self.defaults = dict(groups[0])

    def step(self, closure: Any = None) -> Any:
        pass


class Replayed(Schedule):
    """Steps a scheduler on a stand-in optimizer, and copies the result to the real one.

    No checkpoint holds the scheduler: a resume steps a new one as often. So any class fits.
    """

    def __init__(
        self,
        make_scheduler: Callable[[torch.optim.Optimizer], Any],
        groups: Groups,
        calls_before: Callable[[int], int],
        warm_up: WarmUp,
        scores: list[float],
    ) -> None:
        super().__init__(rate=self._rate_of_first_group)
        self._make_scheduler = make_scheduler
        self._initial_groups = [group | {"lr": float(group["lr"])} for group in groups]
        self._calls_before = calls_before
        """Tells how often the scheduler has been stepped before a training step."""
        self._warm_up = warm_up
        self.scores = scores
        """A ReduceLROnPlateau is stepped once with each of these."""
        self._restart()

    @property
    def watches_a_metric(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau)

    @property
    def cycles_momentum(self) -> bool:
        return bool(getattr(self.scheduler, "cycle_momentum", False))

    def apply(self, groups: Groups, bases: Sequence[float], step: int) -> None:
        cycles_momentum = self.cycles_momentum
        scheduled_groups = self._groups_at(step)
        for group, scheduled, initial in zip(
            groups, scheduled_groups, self._initial_groups, strict=True
        ):
            rate = float(scheduled["lr"])
            if not 0 <= rate < math.inf:
                raise InputError(f"it gave the rate {rate} for step {step}", key="scheduler")
            for key, initial_value in initial.items():
                is_cycled = cycles_momentum and key in ("betas", "momentum")
                if is_cycled or scheduled[key] is not initial_value:
                    group[key] = scheduled[key]
            group["lr"] = rate * self._warm_up.factor(step)

    def _rate_of_first_group(self, step: int, base: float) -> float:
        return float(self._groups_at(step)[0]["lr"]) * self._warm_up.factor(step)

    def _restart(self) -> None:
        """Makes a new scheduler, which has not been stepped."""
        self._optimizer = _StandIn(self._initial_groups)
        self._calls = 0
        self.scheduler = self._make_scheduler(self._optimizer)
        if not callable(getattr(self.scheduler, "step", None)):
            raise InputError(
                f"it gave {self.scheduler!r:.60}, not a scheduler. Name a class that "
                'takes the optimizer first, such as "torch.optim.lr_scheduler:MultiStepLR".',
                key="scheduler",
            )

    def _groups_at(self, step: int) -> Groups:
        """Brings the scheduler to this training step, and returns the groups that it has set."""
        if self.watches_a_metric:
            calls = len(self.scores)
        else:
            calls = self._calls_before(step)
        if calls < self._calls:
            self._restart()
        while self._calls < calls:
            # Or torch would warn that the scheduler is stepped before the optimizer.
            self._optimizer.step()
            if self.watches_a_metric:
                self.scheduler.step(self.scores[self._calls])
            else:
                self.scheduler.step()
            self._calls += 1
        return self._optimizer.param_groups
