"""Compares an experiment with the run that already has its id: the settings, and the code."""

import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpurun.config.experiment import Experiment
from gpurun.config.layers import Table, flatten, is_within, leaving_out, lookup, settings_in
from gpurun.config.settings import CONDITIONS, LABELS, LENGTHS
from gpurun.config.source import Source
from gpurun.contract import secrets
from gpurun.contract.errors import InputError
from gpurun.contract.messages import warn
from gpurun.process import batch_job
from gpurun.store import hints
from gpurun.store.folder import RunFolder
from gpurun.store.records import RunOrSweep, RunRecord, SweepRecord
from gpurun.usercode import copies, live
from gpurun.usercode.moving import relocated

_NO_SETTINGS = (*LABELS, "sweep")
_MOST_SHOWN = 20
_ADDRESS = re.compile(rb" at 0x[0-9A-Fa-f]+")


@dataclass
class Changes:
    """How an experiment differs from a run."""

    overrides: Table = field(default_factory=dict)
    """What a run can take midway."""
    secrets: Table = field(default_factory=dict)
    """The settings that hold a secret, which the run has not stored."""
    refused: list[str] = field(default_factory=list)
    """A sentence for each other key that differs."""


@dataclass(frozen=True)
class Request:
    """The experiment that a command asks for."""

    source: Source
    experiment: Experiment
    document: Table
    """With its defaults, and with its code named as a run would name its copy."""
    given: Table
    """The settings that the user has written, by dotted key.

    Only these are compared. A default may depend on the data or on a plugin's version, and a run
    keeps those that it began with.
    """
    code: dict[str, bytes]

    @classmethod
    def of(cls, source: Source, experiment: Experiment) -> "Request":
        code = experiment.snapshot()
        document = experiment.document(code.places)
        written: Table = {}
        for key, value in leaving_out(flatten(source.merged()), *_NO_SETTINGS).items():
            if value != {}:
                written |= settings_in(key, value)
        given: Table = {"device.name": experiment.device.name}
        for key, value in written.items():
            checked = lookup(document, key)
            if checked is not None:
                given[key] = checked
            elif not is_within(key, *LENGTHS, *CONDITIONS):
                # Such as `scheduler = false`, which leaves nothing in the document.
                given[key] = value
        return cls(source, experiment, document, given, code.files)

    def identity(self) -> Table:
        """Returns what tells this experiment from the others of a batch job."""
        identity: Table = secrets.blanked(leaving_out(self.given, *CONDITIONS))
        identity["name"] = self.experiment.name
        identity["trains"] = self.experiment.trains
        identity["device.name"] = self.experiment.device.name
        if self.source.objects.by_name:
            # No setting shows what a script has made its objects from.
            identity["arguments"] = secrets.blanked(sys.argv)
        for name, content in self.source.objects.files.items():
            identity[name] = _comparable(name, content).decode(errors="replace")
        return identity

    def changes_to(self, record: RunRecord) -> Changes:
        """Sorts the keys that differ from the run's into those that can change, and the others."""
        folder = Path(record.path)
        stored = relocated(record.experiment, folder)
        first = relocated(record.given or _undecided(record), folder)
        changes = Changes()
        # Even an empty [train] makes a difference.
        has_trained = "optimizer" in stored
        if has_trained != self.experiment.trains:
            changes.refused.append("[train] is in only one of them")
        for key in leaving_out(first | self.given, *_NO_SETTINGS):
            now = self.given.get(key, lookup(self.document, key))
            if key not in self.given and key in self.experiment.defaults and record.given:
                changes.refused.append(f"{key} is {_shown(key, first[key])}, not the model's own")
            else:
                self._compare(key, now, first.get(key), lookup(stored, key), record, changes)
        return changes

    def _compare(
        self, key: str, now: Any, first: Any, stored: Any, record: RunRecord, changes: Changes
    ) -> None:
        """Adds one key to the changes. `first` is what the run was given, `stored` what it has."""
        # A resume may have changed these since the start.
        has_moved = _has_data_moved(key, stored, now)
        may_have_changed = has_moved or is_within(key, *LENGTHS, *CONDITIONS)
        if _is_same(key, now, stored) or (_is_same(key, now, first) and not may_have_changed):
            if secrets.is_stored_in(json.dumps(stored)):
                changes.secrets[key] = now
        elif is_within(key, *CONDITIONS):
            if now is not None:
                changes.overrides[key] = now
        elif has_moved or _can_take_length(key, now, stored, record):
            changes.overrides[key] = now
        else:
            then = first if stored is None else stored
            changes.refused.append(_difference(key, then, now))


def require_same(given: Table, record: SweepRecord) -> None:
    """Refuses a sweep that was given other settings. Unlike a run, it can change none midway."""
    if record.given is None:
        raise InputError(f"{record.id} was not started with an id. {advice(record)}")
    first = relocated(record.given, Path(record.path))
    differences = []
    for key in first | given:
        if not _is_same(key, first.get(key), given.get(key)):
            differences.append(_difference(key, first.get(key), given.get(key)))
    refuse(record, differences)


def _difference(key: str, then: Any, now: Any) -> str:
    return f"{key} is {_shown(key, then)}, not {_shown(key, now)}"


def refuse(record: RunOrSweep, differences: Sequence[str]) -> None:
    """Refuses a run or a sweep whose settings differ in these ways, if there are any."""
    if differences:
        lines = "".join(f"  {line}\n" for line in differences[:_MOST_SHOWN])
        raise InputError(f"{record.id} has other settings. Its\n{lines}{advice(record)}")


def advice(record: RunOrSweep) -> str:
    return f"Choose another id. To go on with that one as it is:\n  {hints.resume_command(record)}"


def check_code(code: Mapping[str, bytes], record: RunOrSweep, has_objects: bool) -> None:
    """Refuses code that differs from the stored copy.

    A restarted job only warns, since the user may have worked on while it was waiting. That does
    not hold with a Python caller's objects, which the stored copy cannot stand in for.
    """
    job = batch_job.current()
    if job and job.is_restart and not has_objects:
        warn_of_edits(code, record)
        return
    edited = _edited_files(code, Path(record.path))
    if edited:
        raise InputError(f"{record.id} has other code in {', '.join(edited)}. {advice(record)}")


def warn_of_edits(code: Mapping[str, bytes], record: RunOrSweep) -> None:
    for name in _edited_files(code, Path(record.path)):
        warn(f"{name} has changed since {record.id} began, which keeps its own copy.")


def _edited_files(code: Mapping[str, bytes], folder: Path) -> list[str]:
    """Names the user's files that differ from the folder's copies."""
    kept = copies.read_kept(folder)
    if (folder / live.OTHERS).is_file():
        kept[live.OTHERS] = (folder / live.OTHERS).read_bytes()
    edited = []
    for name, content in sorted(kept.items()):
        place, _, relative = name.partition("/")
        now = code.get(name)
        if place == "live":
            relative = "what came from Python"
        elif now is None:
            # Only running the code would import it.
            now = _read(copies.original_of(folder / name, folder / place))
        if now is not None and _comparable(name, now) != _comparable(name, content):
            edited.append(relative)
    return list(dict.fromkeys(edited))


def _undecided(record: RunRecord) -> Table:
    """Returns a run's settings without those that it has taken from its data."""
    setup = RunFolder(Path(record.path)).part("data") or {}
    decided = list(setup.get("settings", ()))
    if setup.get("loss"):
        decided.append("train.loss")
    return leaving_out(flatten(record.experiment), *decided)


def _is_same(key: str, one: Any, other: Any) -> bool:
    return bool(one == other or secrets.blanked({key: one}) == secrets.blanked({key: other}))


def _has_data_moved(key: str, old: Any, new: Any) -> bool:
    """Whether the values are places of the data, of which the old one is gone.

    While that is there, the new one is other data: a Dataset's fingerprint has only a sample.
    """
    # os.path, since a Path raises on some text that is no path.
    are_paths = all(isinstance(each, str) and os.path.isabs(each) for each in (old, new))  # noqa: PTH117
    return are_paths and is_within(key, "dataset") and not os.path.exists(old)  # noqa: PTH110


def _can_take_length(key: str, now: Any, stored: Any, record: RunRecord) -> bool:
    if key not in LENGTHS or not (now and stored):
        return False
    return record.status != "finished" or now > stored


def _shown(key: str, value: Any) -> str:
    if value is None:
        return "unset"
    text = json.dumps(secrets.masked(value, key), ensure_ascii=False)
    return f"{text:.200}"


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def _comparable(name: str, content: bytes) -> bytes:
    """Returns a file's content, without the addresses in the description of a caller's objects."""
    if name == live.OTHERS:
        return _ADDRESS.sub(b"", content)
    return content
