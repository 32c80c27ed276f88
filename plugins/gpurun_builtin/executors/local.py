"""The executor `local`: worker processes on this machine."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import gpurun
from gpurun_builtin.backends.machine import usable_cores
from gpurun_builtin.executors import LocalOptions


class LocalExecutor(gpurun.Executor):
    """Runs each job in a worker process, with one worker for each slot.

    The workers are long-lived, so that each imports torch and loads the data once.
    """

    def __init__(self, options: LocalOptions) -> None:
        self.slots = options.jobs
        self._workers: dict[int, gpurun.Worker] = {}

    def run(
        self, work: Callable[[Any, gpurun.Slot], Any], jobs: Iterable[Any]
    ) -> Iterator[gpurun.Outcome]:
        threads = max(1, usable_cores() // self.slots)
        waiting = iter(jobs)
        idle_slots = list(range(self.slots))
        # The slot and the job of each worker that has one.
        busy: dict[gpurun.Worker, tuple[int, Any]] = {}
        while True:
            # A job is asked for only once there is an idle slot for it.
            for job in islice(waiting, len(idle_slots)):
                index = idle_slots.pop(0)
                worker = self._live_worker(index)
                worker.submit(work, job, gpurun.Slot(index=index, threads=threads))
                busy[worker] = (index, job)
            if not busy:
                return
            for worker in gpurun.Worker.wait(busy):
                index, job = busy.pop(worker)
                idle_slots.append(index)
                yield outcome_of(worker, job)

    def _live_worker(self, index: int) -> gpurun.Worker:
        """Returns a slot's worker, and starts one if there is none or it has died."""
        if index not in self._workers or not self._workers[index].is_alive:
            self._workers[index] = gpurun.Worker()
        return self._workers[index]

    def close(self) -> None:
        gpurun.Worker.stop(self._workers.values())
        self._workers.clear()


def outcome_of(worker: gpurun.Worker, job: Any) -> gpurun.Outcome:
    """Waits for the call that a worker has been given."""
    try:
        return gpurun.Outcome(job=job, value=worker.result())
    except gpurun.Error as error:
        return gpurun.Outcome(job=job, error=str(error))
