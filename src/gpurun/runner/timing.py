"""Times a run: the seconds of each phase, and the pace of its steps."""

import math
import time
from collections.abc import Callable
from pathlib import Path

from gpurun.store import progress
from gpurun.store.records import Json, RunProgress, RunRecord, Seconds, is_by_steps
from gpurun.training.training import Training


class Stopwatch:
    """Adds this process's seconds to those that a run has recorded."""

    def __init__(self, training: Training, record: RunRecord, began: float) -> None:
        """Counts the time since `began`, by `time.perf_counter`, as the run's set-up."""
        self._training = training
        self._is_by_steps = is_by_steps(record.experiment)
        self._clock = training.runtime.device.clock
        setup_seconds = self._clock() - began
        self._seconds = record.seconds.as_json()
        self._seconds["setup"] += setup_seconds
        self._seconds["total"] += setup_seconds
        self._timed_since: float | None = None
        self._runs_sharing_the_time = 1
        self._paced_from: tuple[int, float] | None = None
        """A step and its time. It comes after the first, which may have compiled."""

    def start(self, sharing: int) -> None:
        """Counts time as training's. `sharing` runs step together."""
        self._timed_since = self._clock()
        self._runs_sharing_the_time = sharing

    def stop(self, clock: Callable[[], float] | None = None) -> None:
        """Adds the time since `start`. The device's clock is the default."""
        if self._timed_since is None:
            return
        self._seconds = self._seconds_until((clock or self._clock)())
        self._timed_since = None

    def add_to_total(self, began: float) -> None:
        """Counts the time since `began` toward the total alone, as for a save."""
        self._seconds["total"] += time.perf_counter() - began

    def take_seconds(self) -> Seconds:
        """Returns the seconds for the record, and takes over those of the evaluations."""
        self._seconds["evaluate"] += self._training.evaluate_seconds
        self._training.evaluate_seconds = 0.0
        return _rounded(self._seconds)

    def write_progress(self, folder: Path) -> float:
        """Writes how far the run is. Returns the seconds that the writing took."""
        training = self._training
        # First, since it waits for the device.
        loss = training.losses.latest()
        if loss is not None and not math.isfinite(loss):
            loss = None
        now = time.perf_counter()
        seconds = self._seconds_until(now)
        seconds["evaluate"] += training.evaluate_seconds
        progress.write(
            folder,
            epochs=training.callbacks.run.finished_epochs,
            steps=training.progress.step,
            metrics=training.progress.metrics,
            seconds=_rounded(seconds),
            progress=self._pace(loss, now),
        )
        return time.perf_counter() - now

    def _seconds_until(self, now: float) -> Json:
        """Returns the seconds, with those since `start` in `train` and `total`."""
        seconds = dict(self._seconds)
        if self._timed_since is not None:
            own_share = (now - self._timed_since) / self._runs_sharing_the_time
            evaluate_seconds = self._training.evaluate_seconds
            train_seconds = max(0.0, own_share - evaluate_seconds)
            seconds["train"] += train_seconds
            seconds["total"] += train_seconds + evaluate_seconds
        return seconds

    def _pace(self, loss: float | None, now: float) -> RunProgress:
        training = self._training
        step = training.progress.step
        self._paced_from = self._paced_from or (step, now)
        first_step, began = self._paced_from
        rate = None
        seconds_left = None
        if step > first_step and now > began:
            rate = (step - first_step) / (now - began)
            seconds_left = max(0, training.total_steps - step) / rate
        total_epochs = training.timetable.epochs
        if self._is_by_steps:
            total_epochs = 0
        return RunProgress(
            total_steps=training.total_steps,
            epoch=training.callbacks.run.epoch,
            total_epochs=total_epochs,
            loss=loss,
            steps_per_second=rate,
            seconds_left=seconds_left,
        )


def _rounded(seconds: Json) -> Seconds:
    return Seconds(**{name: round(each, 4) for name, each in seconds.items()})
