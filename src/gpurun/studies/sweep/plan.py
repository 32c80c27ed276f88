"""What a sweep will try: the [sweep] table and the flags, checked."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from gpurun.config import settings
from gpurun.config.source import Override, Source, Table, flatten, is_within
from gpurun.config.validation import Checker
from gpurun.contract import spelling
from gpurun.contract.errors import InputError
from gpurun.store import migrations
from gpurun.store.folder import RunFolder
from gpurun.usercode.live import LiveObjects

MAX_TRIALS = 10_000


@dataclass(frozen=True, kw_only=True)
class Plan:
    source: Source
    space: dict[str, Any]
    """For each key, a list of choices or a range {low, high, log}."""
    folders: dict[str, str]
    """For each key, what its relative paths are relative to."""
    seeds: int
    """Trials of each setting. With folds, each of the user's seeds counts once for every fold."""
    metric: str | None
    budget: int | None
    """Settings to try in a search. None for a grid."""
    prune: bool
    executor: Table
    folds: int = 0
    first_seed: int = 0
    code_folders: dict[str, str] = field(default_factory=dict)
    """The user's code folders, and their copies' names in the sweep's folder."""
    model_prepares_data: bool = False
    """Its defaults set options of the data set, which may so follow from any of the model's."""
    object_digests: dict[str, str] = field(default_factory=dict)
    """Of the Python caller's objects, by name, so that a resume gets the same ones."""
    csv_coding: int | None = None
    """The table coding that an earlier release began the sweep with. Found when it is read."""

    def data_key(self, settings: Table) -> str:
        """Equal for settings that share their data. The model's file may make the data as well."""
        tables = ("dataset", "start_from", *(["model"] if self.model_prepares_data else []))
        bearing = {
            key: value
            for key, value in settings.items()
            if key.partition(".")[0] in tables
            or key in ("model", "model.name", "device", "device.threads")
        }
        return json.dumps(bearing, sort_keys=True)

    def grid(self) -> list[Table]:
        return [
            dict(zip(self.space, each, strict=True))
            for each in itertools.product(*self.space.values())
        ]

    def to_check(self) -> list[Table]:
        """A grid's every setting; for a search, each choice and each end of a range once."""
        if self.budget is None:
            return self.grid()
        ends = {
            k: v if isinstance(v, list) else [v["low"], v["high"]] for k, v in self.space.items()
        }
        first = {key: values[0] for key, values in ends.items()}
        return [first, *(first | {key: v} for key, values in ends.items() for v in values[1:])]

    def checked_like(self, settings: Table) -> list[Table]:
        """The checked settings that between them make each of this one's choices."""
        if self.budget is None:
            return [settings]
        first, *others = self.to_check()
        return [
            each
            for each in (first, *others)
            if all(settings[key] == value for key, value in each.items() if value != first[key])
        ]

    def source_for(self, chosen: Mapping[str, Any], sweep_folder: Path | None = None) -> Source:
        source = self.source
        for key, value in chosen.items():
            source = source.overridden({key: value}, self.folders.get(key))
        if self.csv_coding:
            source = migrations.with_csv_coding(source, self.csv_coding)
        if sweep_folder is None:
            return source
        copies = {old: str(sweep_folder / name) for old, name in self.code_folders.items()}
        return replace(source, code_copies=copies)

    def stored(self) -> Table:
        stored = asdict(replace(self, source=replace(self.source, objects=LiveObjects())))
        del stored["source"]["objects"]
        del stored["csv_coding"]
        return stored

    def choices(self) -> Table:
        """The experiment, with all that its varied keys may be, by dotted key."""
        fixed = flatten({k: v for k, v in self.source.merged().items() if k != "sweep"})
        kept = [key for key in fixed if not any(is_within(key, each) for each in self.space)]
        return {key: fixed[key] for key in kept} | self.space

    @classmethod
    def from_stored(
        cls, stored: Table, objects: LiveObjects | None = None, trials: Iterable[RunFolder] = ()
    ) -> "Plan":
        stored = migrations.upgrade_plan(stored, trials)
        overrides = tuple(Override(**each) for each in stored["source"]["overrides"])
        source = replace(
            Source(**stored["source"]), overrides=overrides, objects=objects or LiveObjects()
        )
        return replace(cls(**stored), source=source)


def make_plan(source: Source, vary: Mapping[str, list[Any]], executor: Table) -> Plan:
    checker = Checker(source)
    table = checker.table("sweep", source.merged().get("sweep", {}))
    own = {key: table.pop(key) for key in settings.Sweep.model_fields if key in table}
    options = checker.options("sweep", settings.Sweep, own)
    space = dict(_dimensions(table))
    folders = {key: str(source.folder_of(f"sweep.{key}")) for key in space}
    for key, values in vary.items():
        space[key] = values[0] if len(values) == 1 and _is_range(values[0]) else values
        folders[key] = str(Path.cwd())
    for key, values in space.items():
        with checker.at(f"sweep.{key}"):
            _check_dimension(key, values, searches=bool(options and options.trials))
    checker.finish()
    assert options
    if options.trials and not space:
        option = spelling.option("vary")
        raise InputError(f"a search needs something to vary: give {option} or keys in [sweep]")
    distinct = math.prod(map(_choices, space.values()))
    budget = options.trials and int(min(options.trials, distinct))
    train = source.merged().get("train")
    if "train.folds" in space or (
        isinstance(train, dict) and "folds" in train and not options.folds
    ):
        folds = spelling.option("folds", "K")
        raise InputError(
            f"to cross-validate, give {folds} or folds = K in [sweep], not train.folds"
        )
    if options.folds and train is not None:
        source = source.overridden({"train.folds": options.folds})
    seeds = options.seeds * (options.folds or 1)
    count = seeds * (budget or distinct)
    if count > MAX_TRIALS:
        raise InputError(
            f"that is {count:,} trials, and a sweep has at most {MAX_TRIALS:,}. "
            f"Vary less, or search with {spelling.option('trials', 'N')}."
        )
    return Plan(
        source=source,
        space=space,
        folders=folders,
        seeds=seeds,
        folds=options.folds or 0,
        metric=options.metric,
        budget=budget,
        prune=options.prune,
        executor=executor,
    )


def _choices(values: Any) -> float:
    if isinstance(values, list):
        return len(values)
    whole = isinstance(values["low"], int) and isinstance(values["high"], int)
    return values["high"] - values["low"] + 1 if whole else math.inf


def _is_range(value: Any) -> bool:
    return isinstance(value, dict) and ("low" in value or "high" in value)


def _dimensions(table: Table, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML makes nested tables of `optimizer.lr = [...]`."""
    for key, value in table.items():
        if isinstance(value, dict) and not _is_range(value):
            yield from _dimensions(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _check_dimension(key: str, values: Any, searches: bool) -> None:
    if key == "seed":
        seeds = spelling.option("seeds", "N")
        raise InputError(f"seeds are not a setting. Give {seeds}, or seeds = N in [sweep].")
    if not _is_range(values):
        if not isinstance(values, list) or not values:
            raise InputError(
                "should be a list of values or {low = ..., high = ...}. "
                f"The table's own keys are {', '.join(settings.Sweep.model_fields)}."
            )
        if len(set(map(repr, values))) < len(values):
            raise InputError("lists a value twice")
        return
    low, high, log = values.get("low"), values.get("high"), values.get("log", False)
    numbers = all(type(end) in (int, float) for end in (low, high))
    if (
        not numbers
        or low >= high
        or type(log) is not bool
        or values.keys() - {"low", "high", "log"}
    ):
        raise InputError(
            "a range has the numbers low and high, in that order, and perhaps log = true"
        )
    if log and low <= 0:
        raise InputError("a log range must start above 0")
    if not searches:
        trials = spelling.option("trials", "N")
        raise InputError(f"a range needs a search: give {trials}, or trials = N in [sweep]")
