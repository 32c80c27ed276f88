"""What travels between a sweep and its workers. Importing this imports no torch."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpurun.config.source import Table
from gpurun.contract.errors import Error
from gpurun.store.records import Trial, Witness
from gpurun.studies.sweep.plan import Plan

HELD_OUT = 0.1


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
    retries: bool = False
    """A trial whose folder is too damaged to go on from begins anew."""
    witnesses: dict[int, Witness] = field(default_factory=dict)
    """By seed, what shows whether a trial's data is still the sweep's."""
    is_hopeless: Callable[[int, Mapping[str, Any]], bool] | None = None
    files: dict[str, bytes] | None = None
    """Without a shared disk: the files of the sweep's folder that the job needs."""


@dataclass(frozen=True)
class Checked:
    """How a setting would be trained and ranked."""

    holds_out: bool
    metric: str
    direction: str
    stacks: bool
    warnings: list[str]
    witness: Witness
    is_users_data: bool
    ranks_on_trained_rows: bool
    why_unvalidated: str


@dataclass(frozen=True)
class Done:
    checked: Checked | None = None
    error: Error | None = None
    """What stopped the job, and is no trial's result. Outcome.error would lose its type."""
    trial_errors: dict[str, str] = field(default_factory=dict)
    """By id, those that may not have reached the trials' folders."""
    files: dict[str, bytes] = field(default_factory=dict)
    retired: bool = False
    """A trial spoilt the worker's device, so the job's later trials were not begun."""


def pack(root: Path, folders: Iterable[str]) -> dict[str, bytes]:
    paths = (path for folder in folders for path in (root / folder).rglob("*"))
    kept = [path for path in paths if path.is_file() and path.name != "lock"]
    # run.json last, so that a folder never claims more than has arrived.
    kept.sort(key=lambda path: path.name == "run.json")
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in kept}
