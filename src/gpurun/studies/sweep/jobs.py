"""What travels between a sweep and its workers. Importing this imports no torch."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpurun.contract.errors import RunError
from gpurun.contract.executor import Slot
from gpurun.experiment.source import Table
from gpurun.explain import explaining
from gpurun.store.folder import RunFolder
from gpurun.studies.sweep.plan import Plan
from gpurun.studies.worker_host import worker_host
from gpurun.workers import Worker

HELD_OUT = 0.1


@dataclass(frozen=True)
class Trial:
    id: str
    seed: int


@dataclass(frozen=True, kw_only=True)
class Job:
    """One setting: to check if it has no trials, and otherwise to train with these seeds."""

    plan: Plan
    index: int
    settings: Table
    runs_dir: Path
    folder: Path | None = None
    """The sweep's. None until the checks have passed."""
    trials: tuple[Trial, ...] = ()
    stacks: bool = False
    changes: Table = field(default_factory=dict)
    """Overrides that unfinished trials get too."""
    origin: Table = field(default_factory=dict)
    is_hopeless: Callable[[int, Mapping[str, Any]], bool] | None = None
    parcel: dict[str, bytes] | None = None
    """Without a shared disk: the files of the sweep's folder that the job needs."""


@dataclass(frozen=True)
class Done:
    value: Any
    parcel: dict[str, bytes] = field(default_factory=dict)
    retired: bool = False
    """A trial spoilt the worker's device, so the job's later trials were not begun."""


def pack(root: Path, folders: Iterable[str]) -> dict[str, bytes]:
    paths = (path for folder in folders for path in (root / folder).rglob("*"))
    kept = [path for path in paths if path.is_file() and path.name != "lock"]
    # run.json last, so that a folder never claims more than has arrived.
    kept.sort(key=lambda path: path.name == "run.json")
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in kept}


# Here, where the user's frames are known, so that no executor has to word an error.
@explaining(RunError)
def work(job: Job, slot: Slot) -> Done:
    host = worker_host(job.runs_dir, slot)
    from gpurun.studies.sweep import trials

    perform = trials.train if job.trials else trials.check
    if job.parcel is None:
        return Done(perform(job, host), retired=Worker.is_retiring)
    with tempfile.TemporaryDirectory(prefix="gpurun-") as scratch:
        folder = Path(scratch).resolve()
        RunFolder(folder).write_files(job.parcel)
        value = perform(replace(job, folder=folder), host)
        for run in (RunFolder(folder / trial.id) for trial in job.trials):
            if job.folder and run.exists():
                run.write_record(run.record() | {"path": str(job.folder / run.path.name)})
        return Done(value, pack(folder, (trial.id for trial in job.trials)), Worker.is_retiring)
