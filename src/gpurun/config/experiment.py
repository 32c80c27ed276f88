"""The checked, frozen description of one run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gpurun.components.registry import Entry
from gpurun.config.parts import Part, dump
from gpurun.config.settings import BY_STEPS, DeviceSettings, Preprocess, Scheduling, Train
from gpurun.config.source import Table
from gpurun.usercode.loader import CodeSnapshot, Loader, snapshot


@dataclass(frozen=True, kw_only=True)
class Experiment:
    label: str
    name: str
    seed: int
    deterministic: bool
    start_from: str | None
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
    loader: Loader = field(compare=False)
    """Imports the code that the parts name."""

    def _parts(self) -> list[Part]:
        single = (self.model, self.dataset, self.loss, self.objective, self.optimizer)
        every = (*single, *self.metrics, *self.trackers, self.scheduler, *self.callbacks)
        later = (self.step_function, self.sampler, *self.optimizers.values())
        return [part for part in (*every, *later) if isinstance(part, Part)]

    @property
    def data_seed(self) -> int:
        """The folds of one cross-validation share it, and so their rows and their test split."""
        return self.seed // (self.train.folds or 1)

    @property
    def is_scored(self) -> bool:
        """A step function is scored only by a loss or an objective that the file names."""
        return bool(self.loss or self.objective or not self.step_function)

    @property
    def may_have_odd_state(self) -> bool:
        """Whether the user's code decides what a checkpoint holds, which only a step shows."""
        optimizers = (self.optimizer, *self.optimizers.values())
        return bool(self.step_function or self.objective) or not all(
            each.core_name for each in optimizers
        )

    @property
    def dataset_defaults(self) -> list[str]:
        """The data set's options that the model's defaults have filled in."""
        return [key.partition(".")[2] for key in self.defaults if key.startswith("dataset.")]

    @property
    def code_files(self) -> list[Path]:
        places = (part.code.place for part in self._parts() if part.code)
        return list(dict.fromkeys(place for place in places if isinstance(place, Path)))

    def snapshot(self) -> CodeSnapshot:
        return snapshot(self.code_files, self.loader.objects)

    @property
    def plugins(self) -> list[Entry]:
        return [part.entry for part in self._parts() if not part.code]

    def document(self, code_folders: Mapping[Path, str] | None = None) -> Table:
        """The file with its defaults filled in. `code_folders` renames the code's folders."""

        def tables(**parts: Part | str | None) -> Table:
            given = ((key, part) for key, part in parts.items() if part)
            return {k: p if isinstance(p, str) else p.table(code_folders) for k, p in given}

        def listed(parts: Iterable[Part]) -> list[Table | str]:
            each = (part.table(code_folders) for part in parts)
            return [table if len(table) > 1 else table["name"] for table in each]

        document: Table = {
            "name": self.name,
            "seed": self.seed,
            "deterministic": self.deterministic,
            **({"start_from": self.start_from} if self.start_from else {}),
            "trackers": listed(self.trackers),
            **({"callbacks": listed(self.callbacks)} if self.callbacks else {}),
            **tables(model=self.model, dataset=self.dataset),
            "preprocess": dump(self.preprocess),
            "device": dump(self.device) | (self.backend.arguments if self.backend else {}),
        }
        if self.trains or not self.train.epochs:
            train = dump(self.train) | tables(loss=self.loss, objective=self.objective)
            train |= tables(step_function=self.step_function, sampler=self.sampler)
            for key in BY_STEPS.keys() & train.keys():
                del train[BY_STEPS[key]]
            document["train"] = train | {"metrics": listed(self.metrics)}
        if self.trains:
            document |= tables(optimizer=self.optimizer, scheduler=self.scheduler)
            if self.scheduler:
                document["scheduler"] |= dump(self.scheduling)
            if self.optimizers:
                document["optimizers"] = tables(**self.optimizers)
        return document
