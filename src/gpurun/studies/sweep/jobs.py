"""What travels between a sweep and its workers. Importing this imports no torch."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpurun.config.layers import Table
from gpurun.contract import spelling
from gpurun.contract.errors import Error, RunError
from gpurun.contract.executor import Outcome
from gpurun.store import locks, tags
from gpurun.store.folder import RECORD
from gpurun.store.records import DataSignature, Json, Trial
from gpurun.studies.sweep.grid import Grid
from gpurun.studies.sweep.plan import Plan
from gpurun.usercode.copies import SourceFile

HELD_OUT = 0.1
"""The share of the training rows that a sweep ranks on, if the data has no validation split."""
UNCHECKED = "Nothing shows that the objects that were passed again are the sweep's"


@dataclass(frozen=True, kw_only=True)
class Job:
    """One setting: to check if it has no trials, and otherwise to train with these seeds."""

    plan: Plan
    index: int
    """The setting's number."""
    settings: Table
    runs_dir: Path
    folder: Path | None = None
    """The sweep's. None until the checks have passed."""
    trials: tuple[Trial, ...] = ()
    is_stacked: bool = False
    overrides: Table = field(default_factory=dict)
    """Those of a resume, which the trials that have begun get too."""
    origin: Table = field(default_factory=dict)
    """The command and the commit, for each trial's record."""
    restarts_damaged: bool = False
    """A trial whose folder is too damaged to go on from begins anew."""
    expected_data: dict[int, DataSignature] = field(default_factory=dict)
    """By seed, what shows whether a trial's data is still the sweep's."""
    expected_answers: Json | None = None
    """For a check at a resume: those that the untrained model gave when the sweep began."""
    should_prune: Callable[[int, Mapping[str, Any]], bool] | None = None
    files: dict[str, bytes] | None = None
    """Without a shared disk: the files of the sweep's folder that the job needs."""
    sweep_created: str = ""
    """Tells the sweep's folder from another that a node has at the same path."""
    saved_steps: int = 0
    """The most that the trials had saved between them, when an earlier attempt was cut short."""
    vain_attempts: int = 0
    """Those in a row that were cut short before they had saved more."""
    is_for_python: bool = field(default_factory=spelling.is_python)
    """How the caller spells options, which an executor need not pass on to its workers."""

    def __str__(self) -> str:
        """Returns the trials' ids, one a line. An executor may know the job by that."""
        return "\n".join(trial.id for trial in self.trials)

    @property
    def grid(self) -> Grid:
        return self.plan.grid_of(self.settings)

    @property
    def stacked_seeds(self) -> int:
        """The size of a whole stack, even if this job has less, so that a resume keeps threads."""
        return self.grid.seeds if self.is_stacked else 1


@dataclass(frozen=True, kw_only=True)
class CheckedSetting:
    """How a setting would be trained and ranked."""

    holds_out: bool
    """The sweep must hold out validation rows of its own."""
    metric: str
    direction: str
    is_stacked: bool
    warnings: list[str]
    data: DataSignature
    is_users_data: bool
    dataset: Table
    """The data set's name, and those of its options that the user has given."""
    held_out: tuple[float, int] | None
    """The share of the training rows that it validates on, and the first seed that draws them."""
    scored_targets: str | None
    """A digest of the targets that its score is computed from."""
    ranks_on_trained_rows: bool
    shares_split: bool
    """The rows are split by time, which no seed changes."""
    why_unvalidated: str
    """The start of a sentence, for a sweep that ranks on the training loss."""
    project_files: list[SourceFile]
    answers: Json | None
    """The untrained model's, if a Python caller's objects make it or train it."""


@dataclass(frozen=True, kw_only=True)
class JobResult:
    """What a worker sends back. The trials' results are in their folders."""

    checked: CheckedSetting | None = None
    error: Error | None = None
    """What stopped the job, and is no trial's result. Outcome.error would lose its type."""
    trial_errors: dict[str, str] = field(default_factory=dict)
    """By id, those that may not have reached the trials' folders."""
    warnings: list[str] = field(default_factory=list)
    """Those of the trials' that the sweep must pass on."""
    files: dict[str, bytes] = field(default_factory=dict)
    """Without a shared disk: the trials' folders."""
    has_worker_retired: bool = False
    """A trial spoilt the worker's device, so the job's later trials were not begun."""


def result_of(outcome: Outcome) -> JobResult:
    """Returns a job's result, or one with an error if its worker died."""
    if outcome.error is not None:
        return JobResult(error=RunError(outcome.error))
    result: JobResult = outcome.value or JobResult()
    return result


def read_folders(root: Path, names: Iterable[str]) -> dict[str, bytes]:
    """Reads the files in these folders, by their paths within `root`."""
    paths: list[Path] = []
    for name in names:
        paths += [each for each in (root / name).rglob("*") if each.is_file()]
    # The tags may change while the copy is away, and must not be written over when it returns.
    paths = [path for path in paths if path.name not in (locks.FILE, tags.FILE, tags.LOCK)]
    # run.json last, so that a folder never claims more than has arrived.
    paths.sort(key=lambda path: path.name == RECORD)
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
