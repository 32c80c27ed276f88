"""Keeps sweep.json: the plan, and a row for each trial. The trials' own folders are the truth."""

import itertools
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpurun.config.layers import Table
from gpurun.contract.errors import Error
from gpurun.store import catalog, locks, saving
from gpurun.store.folder import SET_ASIDE, RunFolder
from gpurun.store.records import ENDED, DataSignature, SweepRecord, Trial, is_by_steps
from gpurun.studies.sweep import ranking
from gpurun.studies.sweep.data_identity import KnownData
from gpurun.studies.sweep.plan import Plan
from gpurun.usercode.live import LiveObjects

LOCK_WAIT_SECONDS = 30
"""A worker of a killed sweep may still be saving the trial."""

_SAVE_EVERY_SECONDS = 2.0
_RANDOM_DATA = (
    "The data differs each time it is loaded, so a change to it would go unnoticed, and a stopped "
    "trial begins anew. Draw it from context.seed to mend that."
)
_SHARED_SPLIT = (
    "The seeds share one split, by time, so their spread leaves out how another period would score."
)
_NOT_RANKED = (
    "The settings differ in their data, their split or their metric, so they are not ranked."
)
_NOT_ENDED = "No lead is claimed until every trial has ended."
_MIXED_DATA = (
    "No lead is claimed: trials with the same seed trained on different rows, so the data changed "
    "between them. Start a new sweep."
)
_TRAINED_ROWS = (
    "No lead is claimed: start_from was trained on rows that the seeds hold out, which favours "
    "the settings that change its weights least. Sweep on rows that it has not seen."
)


class SweepState:
    """A sweep's record, with the means to bring it up to date and to save it."""

    def __init__(self, folder: Path, record: SweepRecord, objects: LiveObjects | None) -> None:
        self.folder = folder
        self.record = record
        self.trials = record.trials
        self.plan = Plan.from_stored(record.plan, objects, map(self.folder_of, record.trials))
        self.known_data = KnownData(self.plan, record.witnesses)
        self._began = time.perf_counter() - record.seconds.total
        self._saved_at = 0.0
        self._by_setting: list[list[Trial]] = []
        start = 0
        while start < len(self.trials):
            end = start + self.plan.grid_of(self.trials[start].settings).seeds
            self._by_setting.append(self.trials[start:end])
            start = end

    @property
    def settings_count(self) -> int:
        return len(self._by_setting)

    def trials_of(self, index: int) -> list[Trial]:
        """Returns the trials of the setting with this number."""
        return self._by_setting[index]

    def folder_of(self, trial: Trial) -> RunFolder:
        return RunFolder(self.folder / trial.id)

    def add(self, settings: Table, metric: str | None = None) -> None:
        """Adds a setting, with a waiting trial for each seed. It may have a metric of its own."""
        grid = self.plan.grid_of(settings)
        self._by_setting.append([])
        for seed in range(grid.first_seed, grid.first_seed + grid.seeds):
            name = catalog.trial_folder(self.folder, len(self.trials)).name
            trial = Trial(id=name, settings=settings, seed=seed, status="waiting", metrics={})
            if metric != self.record.metric:
                trial.metric = metric
            if grid.folds:
                trial.fold = seed % grid.folds + 1
            self.trials.append(trial)
            self._by_setting[-1].append(trial)

    def expect_data(self, signatures: Sequence[DataSignature]) -> None:
        """Records the data that the checks have seen, which every trial must then get."""
        self.record.witnesses = list(signatures)
        self.known_data = KnownData(self.plan, signatures)
        if not all(signature.identity for signature in signatures):
            self.record.notes.append(_RANDOM_DATA)

    def retry_failed(self) -> None:
        for trial in self.trials:
            if trial.status == "failed":
                forget_failure(self.folder_of(trial))
                trial.status = "waiting"
                trial.error = None

    def set_aside_unrepeatable(self, trials: Iterable[Trial]) -> None:
        """Lets those of these stopped trials begin anew whose rows cannot be drawn again."""
        for trial in trials:
            if trial.status in ENDED:
                continue
            expected = self.known_data.expected_for(trial)
            if set_aside_if_unrepeatable(self.folder_of(trial), expected):
                self.refresh([trial], errors={})

    def refresh_all(self) -> None:
        for trials in self._by_setting:
            self.refresh(trials, errors={})

    def refresh(self, trials: Sequence[Trial], errors: Mapping[str, str]) -> None:
        """Reads these trials' folders. `errors`, by id, apply to those that have not ended."""
        for trial in trials:
            self._refresh_one(trial, errors.get(trial.id))
        # A search judges a setting by its first seed, and spares the others.
        if self.plan.budget and trials and trials[0].status == "pruned":
            for trial in trials:
                if trial.status not in ENDED:
                    trial.status = "pruned"

    def _refresh_one(self, trial: Trial, error: str | None) -> None:
        if self.folder_of(trial).exists():
            try:
                self._read_record(trial, error)
            except Error as damage:
                error = str(damage)
        elif trial.status not in ENDED:
            trial.status = "waiting"
            trial.metrics = {}
            trial.engine = None
            trial.fingerprint = None
            trial.first_weights_sha256 = None
        if error and trial.status not in ENDED:
            trial.status = "failed"
            trial.error = error

    def _read_record(self, trial: Trial, error: str | None) -> None:
        folder = self.folder_of(trial)
        run = folder.record()
        if error and run.status == "interrupted":
            run.status = "failed"
            run.error = error
            with suppress(Error):
                folder.write_record(run)
        trial.update_from(run)
        self.known_data.learn_from(trial)

    def curve(self, index: int) -> dict[int, float]:
        """Returns the ranking metric by epoch or by step, for the setting's first seed."""
        folder = self.folder_of(self.trials_of(index)[0])
        history = folder.history()
        if not history:
            return {}
        unit = "step" if is_by_steps(folder.record().experiment) else "epoch"
        curve = {}
        for line in history:
            value = line.metrics.get(self.record.metric)
            if value is not None:
                curve[getattr(line, unit)] = value
        return curve

    def save_if_due(self) -> None:
        if time.perf_counter() - self._saved_at >= _SAVE_EVERY_SECONDS:
            self.save()

    def save(self, status: str = "running") -> None:
        """Sums up the settings, and writes sweep.json."""
        record = self.record
        record.status = status
        if record.is_ranked:
            self._rank()
        else:
            record.groups = ranking.listed(self._by_setting, record.metric)
            record.verdict = _NOT_RANKED
        record.seconds.total = round(time.perf_counter() - self._began, 3)
        saving.write_json(self.folder / catalog.SWEEP_FILE, record.without_secrets())
        self._saved_at = time.perf_counter()

    def _rank(self) -> None:
        record = self.record
        record.groups, record.best, record.ahead, record.verdict = ranking.rank(
            self._by_setting, record.metric, record.direction
        )
        objection = self._objection_to_a_lead()
        grid = self.plan.grids[0]
        if objection:
            record.ahead = None
            record.verdict = objection
        elif record.shares_split and record.best and grid.seeds > (grid.folds or 1):
            record.verdict += f" {_SHARED_SPLIT}"

    def _objection_to_a_lead(self) -> str | None:
        record = self.record
        if record.status in ("running", "interrupted") and record.best:
            return _NOT_ENDED
        if self.known_data.has_changed_between(self.trials):
            return _MIXED_DATA
        if record.ranks_on_trained_rows and record.best:
            return _TRAINED_ROWS
        return None


def forget_failure(folder: RunFolder) -> None:
    """Lets a failed trial go on from its checkpoint. A damaged one shows its fault again then."""
    with suppress(Error):
        record = folder.record()
        if record.status == "failed":
            record.status = "interrupted"
            record.error = None
            folder.write_record(record)


def set_aside_if_unrepeatable(folder: RunFolder, expected: DataSignature | None) -> bool:
    """Sets an unfinished trial aside if its rows cannot be drawn again. Returns whether so.

    A worker calls this too, since a cluster may run a job again without asking the sweep.
    """
    if expected is None or expected.identity:
        return False
    with suppress(Error):
        if folder.record().status == "finished":
            return False
    set_aside(folder)
    return True


def set_aside(folder: RunFolder) -> None:
    """Lets a trial begin anew. What it had is kept, where the sweep does not look."""
    if not folder.path.exists():
        return
    locks.acquire(folder.path, LOCK_WAIT_SECONDS).release()
    parent = folder.path.parent / SET_ASIDE
    places = (parent / f"{folder.path.name}-{number}" for number in itertools.count(1))
    with saving.writing(folder.path):
        parent.mkdir(exist_ok=True)
        folder.path.rename(next(place for place in places if not place.exists()))
