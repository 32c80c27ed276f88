"""One run's folder."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpurun.contract.errors import InputError
from gpurun.store import files, locks, saving

Record = dict[str, Any]

_NUMBER = int | float
_RUN_SHAPE = {
    "name": str,
    "status": str,
    "created": str,
    "experiment": dict,
    "device": {"backend": str, "id": str, "name": str},
    "engine": str,
    "epochs": int,
    "steps": int,
    "metrics": {...: _NUMBER | None},
    "seconds": {"total": _NUMBER, "setup": _NUMBER, "train": _NUMBER, "evaluate": _NUMBER},
    "memory": {"allocated_bytes": int, "peak_bytes": int},
    "weights_sha256": str | None,
    "threads": int,
    "parameters": int,
    "notes": [str],
    "versions": {...: str},
    "data": {"fingerprint": str, "rows": {...: int}},
    "predictions?": [{"input": object, "target": object, "prediction": object}],
    "profile?": {...: _NUMBER},
    "command?": [str],
    "git?": {"commit": str, "dirty": bool},
    "error?": str,
    "stopped_by?": str,
    "best_epoch?": int,
}


def read_record(path: Path, shape: Mapping[Any, Any]) -> Record:
    """A run's or a sweep's record as it is now: the folder may have moved, the process died."""
    record = files.read_json(path)
    files.check_shape(record, shape, path)
    if record["status"] == "running" and not locks.is_held(path.parent):
        # It may have finished between the two looks.
        record = files.read_json(path)
        if record["status"] == "running":
            record["status"] = "interrupted"
    return record | {"id": path.parent.name, "path": str(path.parent)}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def experiment_file(self) -> Path:
        return self.path / "experiment.toml"

    @property
    def weights_file(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def history_file(self) -> Path:
        return self.path / "metrics.jsonl"

    def exists(self) -> bool:
        return (self.path / "run.json").exists()

    def record(self) -> Record:
        record = read_record(self.path / "run.json", _RUN_SHAPE)
        # It marks a sweep, among the records of a listing.
        record.pop("kind", None)
        if record["status"] in ("running", "interrupted") and (history := self.history()):
            last = history[-1]
            if last["step"] > record["steps"]:
                record["steps"] = last["step"]
        return record

    def write_record(self, record: Record) -> None:
        saving.write_json(self.path / "run.json", record)

    def write_files(self, contents: Mapping[str, bytes]) -> None:
        for name, content in contents.items():
            path = self.path / name
            with saving.writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            saving.write_bytes(path, content)

    def write_experiment(self, document: Mapping[str, Any]) -> None:
        import tomli_w

        text = f"# gpurun format {files.FORMAT}\n{tomli_w.dumps(document)}"
        saving.write_bytes(self.experiment_file, text.encode())

    def write_part(self, name: str, content: Mapping[str, Any]) -> None:
        """data.json or evaluation.json, kept apart so that listing runs stays quick."""
        saving.write_json(self.path / f"{name}.json", {"format": files.FORMAT, **content})

    def part(self, name: str) -> Record | None:
        path = self.path / f"{name}.json"
        return files.read_json(path) if path.exists() else None

    def data(self) -> Record:
        return files.read_json(self.path / "data.json")

    def history(self) -> list[Record]:
        """Lines of {step, epoch, metrics}. A line cut by a crash is left out."""
        try:
            raw = self.history_file.read_bytes() if self.history_file.is_file() else b""
        except OSError as error:
            raise InputError(f"{self.history_file} cannot be read: {error.strerror}") from error
        shape = {"step": int, "epoch": int, "metrics": {...: _NUMBER | None}}
        lines = []
        for text in raw.splitlines():
            try:
                line = files.parse_json(text)
                files.check_shape(line, shape, self.history_file)
            except (ValueError, InputError):
                continue
            files.check_format(line.get("format"), self.history_file)
            lines.append(line)
        return lines

    def append_history(self, lines: Iterable[Record]) -> None:
        with saving.writing(self.history_file), self.history_file.open("ab") as file:
            file.write(_encode(lines))

    def cut_history(self, last_step: int) -> None:
        """Forget what came after a checkpoint, since it will be logged again."""
        kept = (line for line in self.history() if line["step"] <= last_step)
        saving.write_bytes(self.history_file, _encode(kept))


def _encode(lines: Iterable[Record]) -> bytes:
    numbered = ({"format": files.FORMAT, **line} for line in lines)
    return "".join(json.dumps(line, allow_nan=False) + "\n" for line in numbered).encode()
