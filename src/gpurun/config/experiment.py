"""The checked, frozen description of one run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gpurun.components.registry import Entry
from gpurun.config.layers import BY_STEPS, Table
from gpurun.config.parts import Part, dump
from gpurun.config.settings import DeviceSettings, Preprocess, Scheduling, Train
from gpurun.contract.component import Component, Options
from gpurun.usercode.copies import CodeSnapshot, SourceFile, lay_out
from gpurun.usercode.loader import Loader

_NO_ROWS = Component(name="none", summary="", build="gpurun.data.kinds.no_rows:build")
NO_DATASET = Part("none", Entry("dataset", _NO_ROWS, distribution="", version=""), Options())
"""The data set of an experiment that names none."""


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """An experiment that `resolve` has checked, with its defaults filled in."""

    label: str
    """What error messages call it."""
    name: str
    seed: int
    deterministic: bool
    start_from: str | None
    script_args: tuple[str, ...]
    tags: tuple[str, ...]
    note: str | None
    variant: str | None
    trackers: tuple[Part, ...]
    callbacks: tuple[Part, ...]
    model: Part
    dataset: Part
    preprocess: Preprocess
    device: DeviceSettings
    backend: Part | None
    """None for `auto`."""
    trains: bool
    train: Train
    """The defaults when the file has no [train]."""
    written: frozenset[str] = field(compare=False)
    """The keys of [train] that the file or a flag gives."""
    sampler: Part | Literal["balanced"] | None
    step_function: Part | None
    loss: Part | None
    objective: Part | None
    metrics: tuple[Part, ...]
    optimizer: Part
    optimizers: Mapping[str, Part]
    """By submodule. `optimizer` takes the other parameters."""
    scheduler: Part | None
    scheduling: Scheduling
    defaults: Table = field(compare=False)
    """What the model's defaults have filled in, by dotted key."""
    notes: tuple[str, ...]
    """What the run should say about how the file and its names were read."""
    has_old_rules: bool
    trained_in: str | None
    """For both, see Source."""
    loader: Loader = field(compare=False)
    """Imports the code that the parts name."""

    def _parts(self) -> list[Part]:
        """Returns all parts but the backend. Their order numbers the run's code folders."""
        parts = (
            self.model,
            self.dataset,
            self.loss,
            self.objective,
            self.optimizer,
            *self.metrics,
            *self.trackers,
            self.scheduler,
            *self.callbacks,
            self.step_function,
            self.sampler,
            *self.optimizers.values(),
        )
        return [part for part in parts if isinstance(part, Part)]

    @property
    def has_data(self) -> bool:
        return self.dataset != NO_DATASET

    @property
    def data_seed(self) -> int:
        """The seed for the data's rows and test split, which a cross-validation's folds share."""
        return self.seed // (self.train.folds or 1)

    @property
    def is_scored(self) -> bool:
        """Whether the run is evaluated. A step function needs a loss or an objective for that."""
        return bool(self.loss or self.objective or not self.step_function)

    @property
    def is_steered_by_validation(self) -> bool:
        """Whether early stopping or the scheduler follows a metric of the validation rows."""
        followed = []
        if self.train.early_stop:
            followed.append(self.train.early_stop.metric)
        scheduler = self.scheduler
        if scheduler and (scheduler.core_name == "plateau" or "Plateau" in scheduler.name):
            followed.append(self.scheduling.metric or scheduler.arguments.get("metric", ""))
        return self.trains and not all(metric.startswith("train_") for metric in followed)

    @property
    def may_have_odd_state(self) -> bool:
        """Whether the user's code decides what a checkpoint holds, which only a step shows."""
        if self.step_function or self.objective:
            return True
        optimizers = (self.optimizer, *self.optimizers.values())
        return not all(optimizer.core_name for optimizer in optimizers)

    @property
    def dataset_defaults(self) -> list[str]:
        """The data set's options that the model's defaults have filled in."""
        return [key.partition(".")[2] for key in self.defaults if key.startswith("dataset.")]

    def project_files(self) -> list[SourceFile]:
        """Returns the user's modules that the parts name or have imported so far."""
        named = [part.code for part in self._parts() if part.code]
        return self.loader.project_files(place for code in named for place in code.places)

    def snapshot(self) -> CodeSnapshot:
        """Returns the user's code, for the run to keep."""
        sources = map(self.loader.as_in_this_process, self.project_files())
        return lay_out(sources, self.loader.objects.files)

    @property
    def plugins(self) -> list[Entry]:
        """The installed components among the parts."""
        return [part.entry for part in self._parts() if not part.code and part != NO_DATASET]

    def document(self, code_places: Mapping[Path, str] | None = None) -> Table:
        """Returns the file with its defaults filled in. `code_places` names code's copies."""
        document: Table = {
            "name": self.name,
            "seed": self.seed,
            "deterministic": self.deterministic,
        }
        if self.start_from:
            document["start_from"] = self.start_from
        if self.script_args:
            document["script_args"] = list(self.script_args)
        if self.tags:
            document["tags"] = list(self.tags)
        if self.note:
            document["note"] = self.note
        document["trackers"] = _as_list(self.trackers, code_places)
        if self.callbacks:
            document["callbacks"] = _as_list(self.callbacks, code_places)
        document["model"] = self.model.table(code_places)
        if self.has_data:
            document["dataset"] = self.dataset.table(code_places)
        document["preprocess"] = dump(self.preprocess)
        document["device"] = dump(self.device)
        if self.backend:
            document["device"] |= self.backend.arguments
        if self.trains or not self.train.epochs:
            document["train"] = self._train_table(code_places)
        if self.trains:
            document |= self._optimization_tables(code_places)
        return document

    def _train_table(self, code_places: Mapping[Path, str] | None) -> Table:
        train = dump(self.train)
        for step_key, epoch_key in BY_STEPS.items():
            if step_key in train:
                del train[epoch_key]
        named = {
            "loss": self.loss,
            "objective": self.objective,
            "step_function": self.step_function,
            "sampler": self.sampler,
        }
        for key, part in named.items():
            if isinstance(part, Part):
                train[key] = part.table(code_places)
            elif part:
                train[key] = part
        train["metrics"] = _as_list(self.metrics, code_places)
        return train

    def _optimization_tables(self, code_places: Mapping[Path, str] | None) -> Table:
        tables = {"optimizer": self.optimizer.table(code_places)}
        if self.scheduler:
            tables["scheduler"] = self.scheduler.table(code_places) | dump(self.scheduling)
        if self.optimizers:
            tables["optimizers"] = {
                submodule: part.table(code_places) for submodule, part in self.optimizers.items()
            }
        return tables


def _as_list(parts: Iterable[Part], code_places: Mapping[Path, str] | None) -> list[Table | str]:
    """Returns the parts as in an experiment file, where one without options is only a name."""
    items: list[Table | str] = []
    for part in parts:
        table = part.table(code_places)
        if len(table) > 1:
            items.append(table)
        else:
            items.append(table["name"])
    return items
