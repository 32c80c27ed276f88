"""The checked, frozen description of one run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpurun.contract.component import Options, load_callable
from gpurun.experiment.settings import DeviceSettings, Preprocess, Train
from gpurun.experiment.source import Table
from gpurun.registry import Entry


def dump(options: Options) -> Table:
    return options.model_dump(mode="json", exclude_none=True, by_alias=True)


@dataclass(frozen=True)
class BuiltIn:
    """One of the core's optimizers, schedulers, losses or metrics."""

    name: str
    options: Options

    def table(self) -> Table:
        return {"name": self.name, **dump(self.options)}


@dataclass(frozen=True)
class Plugged(BuiltIn):
    """A plugin's component."""

    entry: Entry

    def build(self, *arguments: Any) -> Any:
        return load_callable(self.entry.component.build)(self.options, *arguments)


@dataclass(frozen=True)
class Code:
    """A name with a colon: `net.py:Net` or `torch.optim:Adadelta`."""

    key: str
    place: Path | str
    """A file, or an importable module."""
    attribute: str
    arguments: Table

    @property
    def name(self) -> str:
        place = self.place
        return f"{place.name if isinstance(place, Path) else place}:{self.attribute}"

    def table(self, folders: Mapping[Path, str] | None = None) -> Table:
        place = self.place
        if folders and isinstance(place, Path):
            place = f"{folders[place.parent]}/{place.name}"
        return {"name": f"{place}:{self.attribute}", **self.arguments}


@dataclass(frozen=True)
class Metric:
    function: BuiltIn | Code
    direction: str | None
    """For the user's function: "max" or "min", where it was given."""


@dataclass(frozen=True, kw_only=True)
class Experiment:
    label: str
    name: str
    seed: int
    deterministic: bool
    start_from: str | None
    trackers: tuple[Plugged, ...]
    model: Plugged | Code
    dataset: Plugged | Code
    preprocess: Preprocess
    device: DeviceSettings
    backend: Plugged | None
    """None for `auto`."""
    trains: bool
    train: Train
    """The defaults when the model is only evaluated."""
    loss: BuiltIn | Code | None
    objective: Code | None
    metrics: tuple[Metric, ...]
    optimizer: BuiltIn | Code
    scheduler: BuiltIn | None

    def _parts(self) -> list[object]:
        functions = (metric.function for metric in self.metrics)
        named = (self.model, self.dataset, self.loss, self.objective, self.optimizer)
        return [*named, *functions, *self.trackers]

    @property
    def code_files(self) -> list[Path]:
        places = (part.place for part in self._parts() if isinstance(part, Code))
        return list(dict.fromkeys(place for place in places if isinstance(place, Path)))

    @property
    def plugins(self) -> list[Entry]:
        return [part.entry for part in self._parts() if isinstance(part, Plugged)]

    def document(self, code_folders: Mapping[Path, str] | None = None) -> Table:
        """The file with its defaults filled in. `code_folders` renames the code's folders."""

        def table(part: BuiltIn | Code) -> Table:
            return part.table(code_folders) if isinstance(part, Code) else part.table()

        def short(found: Table) -> Table | str:
            return found if len(found) > 1 else str(found["name"])

        document: Table = {
            "name": self.name,
            "seed": self.seed,
            "deterministic": self.deterministic,
            **({"start_from": self.start_from} if self.start_from else {}),
            "trackers": [short(table(tracker)) for tracker in self.trackers],
            "model": table(self.model),
            "dataset": table(self.dataset),
            "preprocess": dump(self.preprocess),
            "device": dump(self.device) | (dump(self.backend.options) if self.backend else {}),
        }
        if not self.trains:
            return document
        train = document["train"] = dump(self.train)
        for key, part in (("loss", self.loss), ("objective", self.objective)):
            if part:
                train[key] = table(part)
        train["metrics"] = [
            short(table(m.function) | ({"direction": m.direction} if m.direction else {}))
            for m in self.metrics
        ]
        document["optimizer"] = table(self.optimizer)
        if self.scheduler:
            document["scheduler"] = table(self.scheduler)
        return document
