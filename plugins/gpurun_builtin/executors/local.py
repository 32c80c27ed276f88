from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gpurun
from gpurun_builtin.backends.machine import usable_cores
from gpurun_builtin.executors import LocalOptions


class LocalExecutor(gpurun.Executor):
    """Long-lived workers, so that each imports torch and loads the data once."""

    def __init__(self, options: LocalOptions) -> None:
        self.slots = options.jobs
        self._workers: dict[int, gpurun.Worker] = {}

    def run(
        self, work: Callable[[Any, gpurun.Slot], Any], jobs: Iterable[Any]
    ) -> Iterator[gpurun.Outcome]:
        threads = max(1, usable_cores() // self.slots)
        waiting, idle = iter(jobs), list(range(self.slots))
        busy: dict[gpurun.Worker, tuple[int, Any]] = {}
        while True:
            # zip asks for a job only once it has an idle slot for it.
            for index, job in zip(list(idle), waiting, strict=False):
                idle.remove(index)
                worker = self._worker(index)
                worker.submit(work, job, gpurun.Slot(index=index, threads=threads))
                busy[worker] = index, job
            if not busy:
                return
            for worker in gpurun.Worker.wait(busy):
                index, job = busy.pop(worker)
                idle.append(index)
                try:
                    outcome = gpurun.Outcome(job=job, value=worker.result())
                except gpurun.Error as error:
                    outcome = gpurun.Outcome(job=job, error=str(error))
                yield outcome

    def _worker(self, index: int) -> gpurun.Worker:
        if index not in self._workers or not self._workers[index].is_alive:
            self._workers[index] = gpurun.Worker()
        return self._workers[index]

    def close(self) -> None:
        gpurun.Worker.stop(self._workers.values())
        self._workers.clear()
