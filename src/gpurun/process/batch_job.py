"""The batch job that this process is in, and the runs that it began before it was restarted.

A run's id is derived from the job, the run's settings, and a number that tells the job's runs with
equal settings apart. Each run's folder says which attempt of the job has taken it. A command takes
the first such run that its own attempt has not, so a first attempt only ever starts new runs.

Slurm's job numbers come round again, so a new job may meet an old one's folders under its own ids.
Its first attempt removes their marks, or after a restart it would take them for its own.
"""

import hashlib
import itertools
import json
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import psutil

from gpurun.contract.errors import InputError
from gpurun.process.ranks import Ranks
from gpurun.store import catalog, ids, locks, saving

_SLURM_JOB = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")
_MARK = Path(ids.CLAIM, "attempt.json")
"""In a run's folder: the attempt that had it last."""


class _Relation(Enum):
    RESTARTED = "this attempt is its restart"
    OLD_JOB = "it is of an older job, whose number Slurm has given out again"


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One of the times that a job has been started."""

    requeues: int = 0
    """How often Slurm had started the job before."""
    start: str = ""
    """Tells this start of the job from any other, where that is known."""
    torchrun: str = ""
    """Names torchrun's process."""
    worker: str = ""
    """Names the process that torchrun has started for this rank."""

    def relation_to(self, earlier: "Attempt") -> _Relation | None:
        """Tells what an earlier attempt with the same job number is to this one, if anything."""
        if self.requeues > earlier.requeues:
            return _Relation.RESTARTED
        if self.requeues < earlier.requeues:
            return _Relation.OLD_JOB
        if self.start and earlier.start and self.start != earlier.start:
            return _Relation.OLD_JOB
        # torchrun's own count of restarts leaves out those that another machine has caused.
        if self.torchrun == earlier.torchrun and self.worker != earlier.worker:
            return _Relation.RESTARTED
        return None


@dataclass(frozen=True)
class BatchJob:
    """A task of a Slurm job, or else one start of torchrun."""

    identity: tuple[str, ...]
    """The same in each attempt."""
    attempt: Attempt
    is_restart: bool

    def new_id(self, root: Path, name: str, settings: Any) -> str:
        """Reserves a folder for a new run or sweep with these settings, and returns its id."""
        key = self._key(settings)
        with catalog.making_a_folder_in(root):
            for folder in _folders(root, name, key):
                with suppress(FileExistsError):
                    folder.mkdir()
                    break
            (folder / ids.CLAIM).mkdir()
        self._mark(folder, key)
        return folder.name

    def earlier_id(self, root: Path, name: str, settings: Any) -> str | None:
        """Takes the next run or sweep with these settings that an earlier attempt has begun.

        `settings` is any JSON without secrets. Each id is given out once in an attempt, and its
        folder may have no record yet. Call this before `new_id`, also in a first attempt.
        """
        key = self._key(settings)
        for folder in itertools.takewhile(os.path.lexists, _folders(root, name, key)):
            if self._take(folder, key):
                return folder.name
        return None

    def _key(self, settings: Any) -> str:
        text = json.dumps([self.identity, settings], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def _take(self, folder: Path, key: str) -> bool:
        """Makes a folder this attempt's, if an earlier attempt had it last."""
        if not self._relation_to(folder, key):
            return False
        try:
            lock = locks.acquire(folder / ids.CLAIM, wait_seconds=10)
        except InputError:
            # A process of this attempt has taken it, or one of the last attempt is still alive.
            if self._relation_to(folder, key):
                raise InputError(
                    f"{folder.name}, which this job began, is still running in another process."
                ) from None
            return False
        try:
            relation = self._relation_to(folder, key)
            if relation is _Relation.OLD_JOB:
                saving.remove(folder / _MARK)
            if relation is _Relation.RESTARTED:
                self._mark(folder, key)
            return relation is _Relation.RESTARTED
        finally:
            lock.release()

    def _relation_to(self, folder: Path, key: str) -> _Relation | None:
        """Compares this attempt with the one that had a folder last. Another job's has no `key`."""
        try:
            earlier = Attempt(**json.loads((folder / _MARK).read_bytes())[key])
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return self.attempt.relation_to(earlier)

    def _mark(self, folder: Path, key: str) -> None:
        saving.write_json(folder / _MARK, {key: asdict(self.attempt)})


def _folders(root: Path, name: str, key: str) -> Iterator[Path]:
    """Yields the folders of a job's runs with equal settings. Their ids look like any other."""
    for number in itertools.count():
        digest = hashlib.sha256(f"{key} {number}".encode()).hexdigest()
        yield root / f"{digest[:6]}-{catalog.slug(name)}"


def current() -> BatchJob | None:
    """Returns the job that may start this command again, if there is one.

    Of several ranks, only the leader's answer counts.
    """
    torchrun, worker = _launcher_and_child("TORCHELASTIC_RUN_ID")
    is_restart = bool(torchrun and _count("TORCHELASTIC_RESTART_COUNT"))
    if "SLURM_JOB_ID" in os.environ and not _is_interactive():
        identity = [os.environ.get(name, "") for name in _SLURM_JOB]
        if Ranks.from_environment().size == 1:
            identity.append(str(_count("SLURM_PROCID")))
        attempt = Attempt(
            requeues=_count("SLURM_RESTART_COUNT"),
            start=_slurm_start(),
            torchrun=torchrun,
            worker=worker,
        )
        return BatchJob(tuple(identity), attempt, is_restart or attempt.requeues > 0)
    if torchrun:
        # Not by its run id, which is "none" unless it is given, and then may be given again.
        return BatchJob((torchrun,), Attempt(torchrun=torchrun, worker=worker), is_restart)
    return None


def _count(variable: str) -> int:
    text = os.environ.get(variable, "")
    if not text.isdecimal():
        return 0
    return int(text)


def _is_interactive() -> bool:
    """Whether a person gives the commands, in a terminal or in Jupyter."""
    return os.isatty(0) or "JPY_PARENT_PID" in os.environ


def _slurm_start() -> str:
    """Returns the job's start time. Before Slurm 23.02, the script's own launcher stands in."""
    if "SLURM_JOB_START_TIME" in os.environ:
        return os.environ["SLURM_JOB_START_TIME"]
    if "SLURM_STEP_ID" in os.environ:
        # Each srun has a launcher of its own.
        return ""
    return _launcher_and_child("SLURM_JOB_ID")[0]


def _launcher_and_child(variable: str) -> tuple[str, str]:
    """Names the ancestor that has set a variable, and its child that this process descends from."""
    if variable in os.environ:
        with suppress(psutil.Error, OSError):
            child = psutil.Process()
            for parent in child.parents():
                if not _has_inherited(parent, variable):
                    return _name_of(parent), _name_of(child)
                child = parent
    return "", ""


def _has_inherited(process: psutil.Process, variable: str) -> bool:
    try:
        return variable in process.environ()
    except psutil.AccessDenied:
        return False


def _name_of(process: psutil.Process) -> str:
    """Tells a process from every other, on any machine and at any time."""
    if sys.platform == "linux":
        # Here create_time moves whenever the clock is set. The 22nd field is the start, in ticks.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii").strip()
        fields = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
        return f"{boot} {process.pid} {int(fields[19])}"
    return f"{platform.node()} {process.pid} {process.create_time()}"
