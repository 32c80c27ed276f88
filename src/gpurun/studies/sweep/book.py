"""sweep.json: the plan, and a row for each trial. The trials' own folders are the truth."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpurun.contract.errors import Error
from gpurun.experiment.source import Table
from gpurun.store import catalog, saving
from gpurun.store.folder import Record, RunFolder
from gpurun.studies.sweep import ranking
from gpurun.studies.sweep.plan import Plan

ENDED = ("finished", "pruned", "failed")
_SAVE_EVERY_SECONDS = 2.0


class Book:
    def __init__(self, folder: Path, record: Record) -> None:
        self.folder, self.record = folder, record
        self.plan = Plan.from_stored(record["plan"])
        self.rows: list[Record] = record["trials"]
        self._began = time.perf_counter() - record["seconds"]["total"]
        self._saved_at = 0.0

    @property
    def settings_count(self) -> int:
        return len(self.rows) // self.plan.seeds

    def rows_of(self, index: int) -> list[Record]:
        return self.rows[index * self.plan.seeds : (index + 1) * self.plan.seeds]

    def add(self, settings: Table) -> None:
        for offset in range(self.plan.seeds):
            self.rows.append(
                {
                    "id": catalog.trial_folder(self.folder, len(self.rows)).name,
                    "settings": settings,
                    "seed": self.plan.first_seed + offset,
                    "status": "waiting",
                    "metrics": {},
                }
            )

    def refresh(self, rows: Sequence[Record], errors: Table | None = None) -> None:
        """Reads these trials' folders. `errors`, by id, apply to those that have not ended."""
        for row in rows:
            folder, error = RunFolder(self.folder / row["id"]), (errors or {}).get(row["id"])
            if folder.exists():
                try:
                    self._read(row, folder, error)
                except Error as damage:
                    error = str(damage)
            if error and row["status"] not in ENDED:
                row |= {"status": "failed", "error": error}
        # A search judges a setting by its first seed, and spares the others.
        if self.plan.budget and rows and rows[0]["status"] == "pruned":
            for row in rows[1:]:
                row["status"] = "pruned"

    def _read(self, row: Record, folder: RunFolder, error: str | None) -> None:
        run = folder.record()
        if error and run["status"] == "interrupted":
            run |= {"status": "failed", "error": error}
            with suppress(Error):
                folder.write_record(run)
        row["status"] = "pruned" if run.get("stopped_by") == "pruning" else run["status"]
        row |= {key: run[key] for key in ("metrics", "engine", "error") if key in run}

    def curve(self, index: int) -> dict[int, float]:
        """The ranking metric by epoch, for the setting's first seed."""
        history = RunFolder(self.folder / self.rows_of(index)[0]["id"]).history()
        points = {
            line["epoch"]: line["metrics"].get(self.record["metric"])
            for line in history
            if self.record["metric"] in line["metrics"]
        }
        return {epoch: value for epoch, value in points.items() if value is not None}

    def save(self, status: str = "running", now: bool = True) -> None:
        if not now and time.perf_counter() - self._saved_at < _SAVE_EVERY_SECONDS:
            return
        record = self.record
        record |= ranking.rank(self.rows, self.plan.seeds, record["metric"], record["direction"])
        record |= {
            "status": status,
            "seconds": {"total": round(time.perf_counter() - self._began, 3)},
        }
        saving.write_json(self.folder / catalog.SWEEP_FILE, record)
        self._saved_at = time.perf_counter()
