"""What a Slurm job does on its node, and how its work gets there and back."""

import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import gpurun
from gpurun_builtin.backends.machine import usable_cores
from gpurun_builtin.executors.local import outcome_of

KEY_VARIABLE = "GPURUN_SLURM_SECRET"

Work = Callable[[Any, gpurun.Slot], Any]


class Seal:
    """Encrypts the pickles that pass through the disk, since an experiment may hold secrets.

    Only the sweep's process and its jobs' environments have the key.
    """

    def __init__(self, key: str | None = None) -> None:
        from cryptography.fernet import Fernet

        self.key = key or Fernet.generate_key().decode()
        self._cipher = Fernet(self.key)

    def dumps(self, value: Any) -> bytes:
        return self._cipher.encrypt(pickle.dumps(value))

    def loads(self, sealed: bytes) -> Any:
        return pickle.loads(self._cipher.decrypt(sealed))


def perform(import_path: list[str], sealed_call: bytes) -> bytes:
    """Runs `work(job, slot)` in the job's process, and returns its value sealed."""
    # submitit's handlers ignore SIGTERM, and requeue on SIGUSR2 before a trial has saved. While a
    # trial trains, it handles both itself.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, lambda number, frame: None)
    print(f"Slurm job {os.environ['SLURM_JOB_ID']} on {socket.gethostname()}, {time.ctime()}")
    sys.path[:] = import_path
    seal = Seal(os.environ.pop(KEY_VARIABLE))
    work, job = seal.loads(sealed_call)
    return seal.dumps(work(job, gpurun.Slot(threads=_allotted_cores())))


def _allotted_cores() -> int:
    # Not every cluster confines a job to its cores.
    allotted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ["SLURM_CPUS_ON_NODE"]
    return min(int(allotted), usable_cores())


def check_each(work: Work, jobs: Sequence[Any], slot: gpurun.Slot) -> list[gpurun.Outcome]:
    """Runs the checks one by one in a worker, so that one which kills it costs only itself."""
    outcomes = []
    worker = gpurun.Worker()
    for job in jobs:
        if not worker.is_alive:
            worker = gpurun.Worker()
        worker.submit(work, job, slot)
        # The sweep knows the job, which may be large.
        outcomes.append(outcome_of(worker, job=None))
    gpurun.Worker.stop([worker])
    return outcomes
