"""A stored run, as a resume, `predict` and start_from read it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from gpurun.components.registry import DISTRIBUTION
from gpurun.config.experiment import Experiment
from gpurun.config.parts import Part
from gpurun.contract.errors import InputError
from gpurun.data.kept_files import KeptFiles
from gpurun.data.loading import Inherited
from gpurun.process.explain import explaining
from gpurun.setup.setup import ModelSetup, Setup
from gpurun.store import catalog, migrations
from gpurun.store.files import damaged
from gpurun.store.folder import RunFolder
from gpurun.store.records import Json, RunRecord

Parsed = TypeVar("Parsed")


@dataclass(frozen=True, kw_only=True)
class Trace:
    """What data.json holds beside the Setup, for a later run to compare itself with."""

    trained_rows: dict[str, Any] | None = None
    """Digests of the rows that the weights have been trained on. See start_from/leaks.py."""
    steady_fingerprint: str | None = None
    label_digests: dict[str, str] | None = None
    """By split, for a Dataset whose labels were all read before the first step."""
    keeps_features: bool = False
    """The run began with a frozen body's features kept."""

    def as_json(self) -> Json:
        return {name: value for name, value in vars(self).items() if value}


@dataclass(frozen=True)
class StoredRun:
    """A run whose weights are about to be used."""

    folder: RunFolder
    record: RunRecord
    setup: ModelSetup
    """A whole Setup, unless the run is from release 0.2.0 or earlier."""
    trace: Trace

    def has(self, part: Part) -> bool:
        """Whether it has the same model or data set, whatever the options and the file's folder."""
        stored_name = str(self.record.experiment.get(part.entry.kind, {}).get("name"))
        names = {stored_name.rpartition("/")[2], part.name.rpartition("/")[2]}
        if names == {"csv", "table"}:
            # One built-in has both names. A plugin may have either.
            return part.entry.distribution == DISTRIBUTION and "features" in self.setup.state
        return len(names) == 1

    def inherited_by(self, dataset: Part) -> Inherited:
        """Returns what a data set needs in order to code its inputs as these weights expect."""
        if not self.has(dataset):
            return Inherited(info=self.setup.info)
        return Inherited(info=self.setup.info, state=self.setup.state, folder=self.folder)

    def model_files(self, model: Part) -> KeptFiles:
        folder = self.folder if self.has(model) else None
        return KeptFiles("model", folder, restoring=True)


@dataclass(frozen=True)
class ResumedRun(StoredRun):
    """A stored run that is being resumed, and so also hands its held-out rows to the data set."""

    has_checkpoint: bool

    def inherited_by(self, dataset: Part) -> Inherited:
        setup = self.setup
        held_out = setup.held_out.by_dataset if isinstance(setup, Setup) else ()
        inherited = super().inherited_by(dataset)
        return replace(inherited, is_resumed=self.has(dataset), held_out=held_out)

    def model_files(self, model: Part) -> KeptFiles:
        files = super().model_files(model)
        files.restoring = self.has_checkpoint or "start_from" in self.record.experiment
        return files


def open_run(folder: RunFolder) -> StoredRun:
    return StoredRun(folder, folder.record(), *_read_data(folder))


def open_resumed(folder: RunFolder, record: RunRecord, has_checkpoint: bool) -> ResumedRun:
    return ResumedRun(folder, record, *_read_data(folder), has_checkpoint)


def find_earlier(experiment: Experiment, runs_dir: Path) -> StoredRun | None:
    """Opens the run that start_from names. None if it names none, or a file outside any run."""
    reference = experiment.start_from
    if not reference:
        return None
    with explaining(InputError, key="start_from"):
        if not Path(reference).is_file():
            return open_run(catalog.find_run(runs_dir, reference))
        folder = RunFolder(Path(reference).parent)
        return open_run(folder) if folder.exists() else None


def find_trainer(experiment: Experiment, earlier: StoredRun | None) -> StoredRun | None:
    """Opens the run that trained the first weights: start_from's, or the caller's module's."""
    if experiment.start_from or not experiment.trained_in:
        return earlier
    folder = RunFolder(Path(experiment.trained_in))
    return open_run(folder) if folder.exists() else None


def _read_data(folder: RunFolder) -> tuple[ModelSetup, Trace]:
    stored = folder.data()
    kind = ModelSetup if migrations.has_old_rules(stored) else Setup
    return _parse(kind, stored, folder), _parse(Trace, stored, folder)


def _parse(kind: type[Parsed], stored: Json, folder: RunFolder) -> Parsed:
    try:
        return pydantic.TypeAdapter(kind).validate_python(stored)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise damaged(folder.path / "data.json", f"{key}: {first['msg']}") from error
