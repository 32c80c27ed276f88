"""How long a run is, and when it is scored: by epochs, or by steps."""

from gpurun.config.experiment import Experiment
from gpurun.config.settings import Train
from gpurun.data.batch_source import BatchSource


class Timetable:
    def __init__(self, experiment: Experiment, source: BatchSource, is_monitored: bool) -> None:
        """A run that `is_monitored`, by early stopping or a plateau, is scored every epoch."""
        train, trains = experiment.train, experiment.trains
        self._epochs_after, per_epoch = source.epochs_after, source.steps_per_epoch
        self.epochs = train.epochs if trains and not train.steps else 0
        """0 for a run by steps."""
        self.total_steps = total_steps(train, per_epoch) if trains else 0
        """By the first epoch's length, where a stream's or a sampler's may differ."""
        self._ends_by_epoch = bool(self.epochs) and not source.is_regular
        self._epoch_length = per_epoch if source.is_regular else None
        self.every_steps = train.evaluate_every_steps
        self._every_epochs = 1 if is_monitored else train.evaluate_every_epochs
        between = self.every_steps or self._every_epochs * (per_epoch or self.total_steps)
        self.scorings = -(-self.total_steps // max(1, between))

    def is_over(self, steps: int) -> bool:
        if self._ends_by_epoch:
            return self._epochs_after(steps) >= self.epochs
        return steps >= self.total_steps

    def ends_epoch(self, steps: int) -> bool:
        """Also before the first step, since an epoch then begins."""
        if self._epoch_length:
            return steps % self._epoch_length == 0
        return not steps or self._epochs_after(steps) > self._epochs_after(steps - 1)

    def is_scoring_due(self, steps: int) -> bool:
        """The scoring after the last step comes besides."""
        if self.every_steps:
            return steps % self.every_steps == 0
        return self.ends_epoch(steps) and self._epochs_after(steps) % self._every_epochs == 0


def total_steps(train: Train, steps_per_epoch: int | None) -> int:
    return train.steps or train.epochs * (steps_per_epoch or 0)
