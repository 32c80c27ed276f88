"""Reads and writes the files in one run's folder."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from gpurun.config.files import open_source
from gpurun.config.source import STORED_MARK, Source
from gpurun.contract import secrets
from gpurun.store import files, history, locks, migrations, progress, saving, tags
from gpurun.store.records import FolderRecord, HistoryLine, Json, Metrics, RunRecord
from gpurun.usercode.live import LiveObjects
from gpurun.usercode.moving import earlier_places

RECORD = "run.json"
WEIGHTS = "model.safetensors"
BUFFERS = "buffers.safetensors"
LATEST_CHECKPOINT = "checkpoint.safetensors"
PREVIOUS_CHECKPOINT = "checkpoint.previous.safetensors"
FROZEN_WEIGHTS = "frozen.safetensors"
CHECKPOINT_FILES = (PREVIOUS_CHECKPOINT, LATEST_CHECKPOINT, FROZEN_WEIGHTS)
"""What a finished run needs only in order to train on."""
SET_ASIDE = "set-aside"
"""In a sweep's folder: what trials had before they began anew."""

SomeRecord = TypeVar("SomeRecord", bound=FolderRecord)


def read_record(path: Path, kind: type[SomeRecord]) -> SomeRecord:
    """Reads a run's or a sweep's record, and brings its id, path, status and tags up to date.

    Since it was written, the folder may have moved, and the process may have died.
    """
    stored = files.read_json(path)
    if stored.get("status") == "running" and not locks.is_held(path.parent):
        # It may have finished between the two looks.
        stored = files.read_json(path)
        if stored.get("status") == "running":
            stored["status"] = "interrupted"
    moved_from = earlier_places(stored, path.parent)
    if moved_from:
        stored["moved_from"] = moved_from
    stored["id"] = path.parent.name
    stored["path"] = str(path.parent)
    record = kind.checked(stored, path)
    tags.bring_up_to_date(record)
    return record


@dataclass(frozen=True)
class RunFolder:
    """The folder of a run, or of a sweep's trial."""

    path: Path

    @property
    def experiment_file(self) -> Path:
        return self.path / "experiment.toml"

    @property
    def weights_file(self) -> Path:
        return self.path / WEIGHTS

    @property
    def history_file(self) -> Path:
        return self.path / "metrics.jsonl"

    def exists(self) -> bool:
        return (self.path / RECORD).exists()

    def has_checkpoint(self) -> bool:
        return any((self.path / name).exists() for name in (LATEST_CHECKPOINT, PREVIOUS_CHECKPOINT))

    def saved_record(self) -> RunRecord:
        """Reads run.json, which has the run as it was at its latest save."""
        return read_record(self.path / RECORD, RunRecord)

    def record(self) -> RunRecord:
        """Reads the record, with the last step of a history that has got further."""
        return self._with_logged_steps(self.saved_record())

    def latest(self) -> RunRecord:
        """Reads the record with what the run has done since its last save, in order to show it."""
        record = self.saved_record()
        saved_steps = record.steps
        progress.bring_up_to_date(self._with_logged_steps(record))
        if record.status == "interrupted" and saved_steps < record.steps:
            record.saved_steps = saved_steps
        return record

    def _with_logged_steps(self, record: RunRecord) -> RunRecord:
        if record.status in ("running", "interrupted"):
            record.steps = max(record.steps, history.last_step(self.history_file))
        return record

    def source(self, objects: LiveObjects) -> Source:
        """Reads experiment.toml. `objects` are those that the caller has passed again."""
        source = open_source(self.experiment_file)
        return replace(
            source,
            is_stored=True,
            is_resumed=True,
            has_old_rules=migrations.has_old_rules(self.part("data") or {}),
            kept_in=source.folder,
            objects=objects,
        )

    def write_record(self, record: RunRecord) -> None:
        saving.write_json(self.path / RECORD, record.without_secrets())

    def write_files(self, contents: Mapping[str, bytes]) -> None:
        """Writes files by their paths within the folder, and makes the subfolders they need."""
        for name, content in contents.items():
            path = self.path / name
            with saving.writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            saving.write_bytes(path, content)

    def write_experiment(self, document: Mapping[str, Any]) -> None:
        import tomli_w

        text = f"{STORED_MARK} {files.FORMAT}\n{tomli_w.dumps(secrets.masked(document))}"
        saving.write_bytes(self.experiment_file, text.encode())

    def write_part(self, name: str, content: Mapping[str, Any]) -> None:
        """Writes data.json or evaluation.json, kept apart so that listing runs stays quick."""
        saving.write_json(self.path / f"{name}.json", {"format": files.FORMAT, **content})

    def part(self, name: str) -> Json | None:
        """Reads what `write_part` wrote, or returns None if there is no such file."""
        path = self.path / f"{name}.json"
        if not path.exists():
            return None
        return files.read_json(path)

    def data(self) -> Json:
        return files.read_json(self.path / "data.json")

    def history(self) -> list[HistoryLine]:
        """Reads the whole history at once. For a long one, `history.lines` takes no memory."""
        return list(history.lines(self.history_file))

    def append_history(self, step: int, epoch: int, metrics: Metrics) -> None:
        history.append(self.history_file, step, epoch, metrics)

    def cut_history(self, last_step: int) -> None:
        """Drops what was logged after a checkpoint, since it will be logged again."""
        history.cut(self.history_file, last_step)
