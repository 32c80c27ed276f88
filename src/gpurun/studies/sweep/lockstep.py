"""Trains a setting's seeds a step at a time in turn, so that a stack can compute them as one."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from gpurun.config.experiment import Experiment
from gpurun.engines import stacked
from gpurun.process.signals import Stop
from gpurun.runner.recorder import Recorder
from gpurun.store import saving
from gpurun.training.loop import fit


def saving_together(experiment: Experiment, runs: int) -> AbstractContextManager[None]:
    """Not with trackers, which may read a run's files as soon as they hear of them."""
    return saving.batched(runs > 1 and not experiment.trackers)


def cohorts(recorders: Sequence[Recorder]) -> list[list[Recorder]]:
    """Those that can take their steps together, joined into stacks."""
    found: dict[object, list[Recorder]] = defaultdict(list)
    for recorder in recorders:
        engine, progress = recorder.training.engine, recorder.training.progress
        # A callback may have stopped a run before its first step, or a resumed one owe a scoring.
        steps_next = not recorder.training.is_done and progress.unscored is None
        if isinstance(engine, stacked.Stacked) and steps_next:
            found[progress.step, stacked.shapes(engine)].append(recorder)
        else:
            found[recorder].append(recorder)
    for cohort in found.values():
        engines = (recorder.training.engine for recorder in cohort)
        if members := [engine for engine in engines if isinstance(engine, stacked.Stacked)]:
            stacked.join(members)
    return list(found.values())


def train(cohort: Sequence[Recorder], stop: Stop) -> None:
    """Until each run has finished, failed, or been saved as interrupted."""
    experiment = cohort[0].training.experiment
    loops = {recorder: fit(recorder.training) for recorder in cohort}

    def with_each(action: Callable[[Recorder], object]) -> None:
        for recorder in list(loops):
            try:
                with recorder.training.inbox:
                    action(recorder)
            except (Exception, SystemExit) as error:
                with recorder.training.inbox:
                    recorder.fail(error)
                loops.pop(recorder, None)

    def step(recorder: Recorder) -> None:
        if event := next(loops[recorder], None):
            recorder.log(event)

    def close_or_save(recorder: Recorder) -> None:
        # A finished run at once, since in a stack the next round would move its weights again.
        if recorder.training.is_done or stop.signal_number:
            recorder.close()
            del loops[recorder]
        elif is_due:
            recorder.save()

    period = experiment.train.checkpoint_every_seconds
    save_at = time.monotonic() + period
    with_each(lambda recorder: recorder.start_clock(len(loops)))
    while loops:
        with_each(step)
        is_due = time.monotonic() >= save_at
        if is_due or stop.signal_number or any(each.training.is_done for each in loops):
            with_each(Recorder.stop_clock)
            with saving_together(experiment, len(loops)):
                with_each(close_or_save)
            with_each(lambda recorder: recorder.start_clock(len(loops)))
            save_at = time.monotonic() + period if is_due else save_at
