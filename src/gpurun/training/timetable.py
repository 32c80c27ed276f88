"""How long a run is, and when it is evaluated: by epochs, or by steps."""

import math

from gpurun.config.settings import Train
from gpurun.data.batch_source import BatchSource


class Timetable:
    """Answers, for a number of steps taken, whether an epoch or the run ends there."""

    def __init__(
        self, settings: Train, trains: bool, source: BatchSource, is_monitored: bool
    ) -> None:
        """Works out the run's length, and when it is evaluated.

        A run that `is_monitored`, by early stopping or a plateau, is evaluated every epoch.
        """
        self.epochs = 0
        """0 for a run by steps."""
        self.total_steps = 0
        """The run's length. Where epochs may differ, it is reckoned from the first one's."""
        if trains:
            self.total_steps = settings.total_steps(source.steps_per_epoch)
        if trains and not settings.steps:
            self.epochs = settings.epochs
        self.every_steps = settings.evaluate_every_steps
        self._every_epochs = 1 if is_monitored else settings.evaluate_every_epochs
        self._epochs_after = source.epochs_after
        self._fixed_epoch_length = source.steps_per_epoch if source.is_regular else None

        steps_per_epoch = source.steps_per_epoch or self.total_steps
        steps_between = self.every_steps or self._every_epochs * steps_per_epoch
        self.scorings = math.ceil(self.total_steps / max(1, steps_between))
        """How many evaluations the whole run has."""

    def is_over(self, steps: int) -> bool:
        if self.epochs and not self._fixed_epoch_length:
            return self._epochs_after(steps) >= self.epochs
        return steps >= self.total_steps

    def ends_epoch(self, steps: int) -> bool:
        """Whether an epoch ends after so many steps. Also true at 0, where one begins."""
        if self._fixed_epoch_length:
            return steps % self._fixed_epoch_length == 0
        return not steps or self._epochs_after(steps) > self._epochs_after(steps - 1)

    def is_scoring_due(self, steps: int) -> bool:
        """Whether a regular evaluation is due. The one after the last step comes besides."""
        if self.every_steps:
            return steps % self.every_steps == 0
        return self.ends_epoch(steps) and self._epochs_after(steps) % self._every_epochs == 0
