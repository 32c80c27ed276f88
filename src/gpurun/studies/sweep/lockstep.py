"""Trains a setting's seeds in turns, so that a stack can compute their steps as one."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from gpurun.config.experiment import Experiment
from gpurun.engines import stacked
from gpurun.process.signals import Stop
from gpurun.runner.recorder import Recorder
from gpurun.store import progress, saving
from gpurun.training.loop import fit, next_quiet_steps
from gpurun.training.training import Training


def saving_together(experiment: Experiment, runs: int) -> AbstractContextManager[None]:
    """Syncs the files of several runs at once, at the end of the block.

    Not with trackers, which may read a run's files as soon as they hear of them.
    """
    return saving.batched(runs > 1 and not experiment.trackers)


def train(recorders: Sequence[Recorder], stop: Stop) -> None:
    """Trains until each run has finished, failed, or been saved as interrupted."""
    cohorts: dict[object, list[Recorder]] = defaultdict(list)
    for recorder in recorders:
        cohorts[_cohort_key(recorder)].append(recorder)
    for cohort in [_Cohort(members, stop) for members in cohorts.values()]:
        cohort.train()


def _cohort_key(recorder: Recorder) -> object:
    """Returns a key that is equal for runs that can take their steps together."""
    training = recorder.training
    # A callback may have stopped a run before its first step, or a resumed one owe an evaluation.
    steps_next = not training.is_done and training.progress.unscored is None
    if isinstance(training.engine, stacked.Stacked) and steps_next:
        return training.progress.step, stacked.shapes(training.engine)
    return recorder


def _schedule_key(training: Training) -> object:
    """Returns a key that is equal for runs that log and evaluate at the same steps."""
    return (
        training.experiment.train,
        training.experiment.scheduling.warmup_steps,
        training.batch_source.is_regular,
        training.batch_source.steps_per_epoch,
        training.timetable.scorings,
        training.callbacks.follow_steps,
    )


class _Cohort:
    """Runs that take each step together: the seeds of a stack, or one run alone."""

    def __init__(self, recorders: Sequence[Recorder], stop: Stop) -> None:
        first = recorders[0].training
        self._experiment = first.experiment
        self._stop = stop
        self._loops = {recorder: fit(recorder.training) for recorder in recorders}
        """Of the runs that have not ended."""
        self._places = {recorder: place for place, recorder in enumerate(recorders)}
        self._save_at = 0.0
        self._progress_timer = progress.Timer()

        engines = [recorder.training.engine for recorder in recorders]
        members = [engine for engine in engines if isinstance(engine, stacked.Stacked)]
        self._stack = None
        if members:
            self._stack = stacked.join(members)
        # A trial that was resumed by itself may have been given another length.
        self._keeps_one_schedule = all(
            _schedule_key(recorder.training) == _schedule_key(first) for recorder in recorders
        )

    def train(self) -> None:
        self._set_next_save()
        self._with_each(self._start_clock)
        while self._loops:
            if self._stack and self._keeps_one_schedule:
                self._take_quiet_steps(self._stack)
            self._with_each(self._step)
            if self._progress_timer.is_due():
                self._write_progress()
            if self._must_pause() or any(each.training.is_done for each in self._loops):
                self._close_and_save()

    def _with_each(self, action: Callable[[Recorder], object]) -> None:
        """Does something for each run that has not ended. A run for which it raises has failed."""
        for recorder in list(self._loops):
            with recorder.training.inbox:
                try:
                    action(recorder)
                except (Exception, SystemExit) as error:
                    recorder.fail(error)
                    self._loops.pop(recorder, None)

    def _take_quiet_steps(self, stack: stacked.Stack) -> None:
        """Lets the stack run ahead, since a turn for each seed would cost more than the step."""
        first = next(iter(self._loops)).training
        quiet = next_quiet_steps(first)
        with first.inbox:
            losses = stack.run_ahead(quiet.steps, self._must_give_turns)

        def add_losses(recorder: Recorder) -> None:
            own_losses = losses[self._places[recorder]]
            recorder.training.losses.add_many(own_losses, quiet.rows, quiet.restarts_means)

        if losses[0]:
            self._with_each(add_losses)

    def _step(self, recorder: Recorder) -> None:
        event = next(self._loops[recorder], None)
        if event:
            recorder.log(event)

    def _write_progress(self) -> None:
        seconds: list[float] = []
        self._with_each(lambda recorder: seconds.append(recorder.write_progress()))
        self._progress_timer.restart(sum(seconds))

    def _must_give_turns(self) -> bool:
        return self._must_pause() or self._progress_timer.is_due()

    def _must_pause(self) -> bool:
        return bool(self._stop.signal_number) or self._is_save_due()

    def _is_save_due(self) -> bool:
        return time.monotonic() >= self._save_at

    def _set_next_save(self) -> None:
        self._save_at = time.monotonic() + self._experiment.train.checkpoint_every_seconds

    def _start_clock(self, recorder: Recorder) -> None:
        recorder.start_clock(sharing=len(self._loops))

    def _close_and_save(self) -> None:
        """Closes the runs that are done or must stop, and saves the others if that is due.

        A finished run cannot wait, since the stack's next step would move its weights again.
        """
        is_save_due = self._is_save_due()

        def close_or_save(recorder: Recorder) -> None:
            if recorder.training.is_done or self._stop.signal_number:
                recorder.close()
                del self._loops[recorder]
            elif is_save_due:
                recorder.save()

        self._with_each(Recorder.stop_clock)
        with saving_together(self._experiment, len(self._loops)):
            self._with_each(close_or_save)
        self._with_each(self._start_clock)
        if is_save_due:
            self._set_next_save()
