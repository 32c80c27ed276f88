"""sweep.json: the plan, and a row for each trial. The trials' own folders are the truth."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpurun.config.source import Table
from gpurun.contract.errors import Error
from gpurun.store import catalog, saving
from gpurun.store.folder import RunFolder
from gpurun.store.records import SweepRecord, Trial, Witness, is_by_steps
from gpurun.studies.sweep import ranking, retries
from gpurun.studies.sweep.data_identity import (
    MIXED_DATA,
    RANDOM_DATA,
    TRAINED_ROWS,
    Witnesses,
)
from gpurun.studies.sweep.plan import Plan
from gpurun.usercode.live import LiveObjects

ENDED = ("finished", "pruned", "failed")
_SAVE_EVERY_SECONDS = 2.0


class SweepState:
    def __init__(self, folder: Path, record: SweepRecord, objects: LiveObjects | None) -> None:
        self.folder, self.record, self.trials = folder, record, record.trials
        trial_folders = (RunFolder(folder / trial.id) for trial in record.trials)
        self.plan = Plan.from_stored(record.plan, objects, trial_folders)
        self.witnesses = Witnesses(self.plan, record.witnesses)
        self._began = time.perf_counter() - record.seconds.total
        self._saved_at = 0.0

    @property
    def settings_count(self) -> int:
        return len(self.trials) // self.plan.seeds

    def trials_of(self, index: int) -> list[Trial]:
        return self.trials[index * self.plan.seeds : (index + 1) * self.plan.seeds]

    def add(self, settings: Table) -> None:
        for seed in range(self.plan.first_seed, self.plan.first_seed + self.plan.seeds):
            name = catalog.trial_folder(self.folder, len(self.trials)).name
            fold = seed % self.plan.folds + 1 if self.plan.folds else None
            self.trials.append(
                Trial(
                    id=name, settings=settings, seed=seed, fold=fold, status="waiting", metrics={}
                )
            )

    def hold_to(self, witnesses: Sequence[Witness]) -> None:
        self.record.witnesses, self.witnesses = list(witnesses), Witnesses(self.plan, witnesses)
        if not all(witness.identity for witness in witnesses):
            self.record.notes.append(RANDOM_DATA)

    def retry_failed(self) -> None:
        for trial in self.trials:
            if trial.status == "failed":
                retries.forget_failure(RunFolder(self.folder / trial.id))
                trial.status, trial.error = "waiting", None

    def set_aside_unrepeatable(self) -> None:
        """A trial whose rows cannot be drawn again has nothing to go on with."""
        for trial in self.trials:
            witness = self.witnesses.nearest(trial)
            if trial.status not in ENDED and witness and not witness.identity:
                retries.set_aside(RunFolder(self.folder / trial.id))
                self.refresh([trial], {})

    def refresh_all(self) -> None:
        for index in range(self.settings_count):
            self.refresh(self.trials_of(index), {})

    def refresh(self, trials: Sequence[Trial], errors: Mapping[str, str]) -> None:
        """Reads these trials' folders. `errors`, by id, apply to those that have not ended."""
        for trial in trials:
            folder, error = RunFolder(self.folder / trial.id), errors.get(trial.id)
            if folder.exists():
                try:
                    self._read(trial, folder, error)
                except Error as damage:
                    error = str(damage)
            elif trial.status not in ENDED:
                trial.status, trial.metrics, trial.engine = "waiting", {}, None
                trial.fingerprint = trial.first_weights_sha256 = None
            if error and trial.status not in ENDED:
                trial.status, trial.error = "failed", error
        # A search judges a setting by its first seed, and spares the others.
        if self.plan.budget and trials and trials[0].status == "pruned":
            for trial in trials[1:]:
                trial.status = trial.status if trial.status in ENDED else "pruned"

    def _read(self, trial: Trial, folder: RunFolder, error: str | None) -> None:
        run = folder.record()
        if error and run.status == "interrupted":
            run.status, run.error = "failed", error
            with suppress(Error):
                folder.write_record(run)
        trial.status = "pruned" if run.stopped_by == "pruning" else run.status
        trial.metrics, trial.engine, trial.error = run.metrics, run.engine, run.error
        trial.fingerprint = run.data.fingerprint
        trial.first_weights_sha256 = run.first_weights_sha256
        self.witnesses.learn(trial)

    def curve(self, index: int) -> dict[int, float]:
        """The ranking metric by epoch or by step, for the setting's first seed."""
        folder = RunFolder(self.folder / self.trials_of(index)[0].id)
        if not (history := folder.history()):
            return {}
        by_step = is_by_steps(folder.record().experiment)
        points = (
            (h.step if by_step else h.epoch, h.metrics.get(self.record.metric)) for h in history
        )
        return {point: value for point, value in points if value is not None}

    def save(self, status: str = "running", now: bool = True) -> None:
        if not now and time.perf_counter() - self._saved_at < _SAVE_EVERY_SECONDS:
            return
        record = self.record
        ranked = ranking.rank(
            self.trials, self.plan.seeds, record.metric, record.direction, self.plan.folds
        )
        record.groups, record.best, record.ahead, record.verdict = ranked
        if status in ("running", "interrupted") and record.best:
            record.ahead, record.verdict = None, "No lead is claimed until every trial has ended."
        elif self.witnesses.are_contradicted(self.trials):
            record.ahead, record.verdict = None, MIXED_DATA
        elif record.ranks_on_trained_rows and record.best:
            record.ahead, record.verdict = None, TRAINED_ROWS
        record.status, record.seconds.total = status, round(time.perf_counter() - self._began, 3)
        saving.write_json(self.folder / catalog.SWEEP_FILE, record.as_json())
        self._saved_at = time.perf_counter()
