"""What a sweep will try: the [sweep] table and the flags, checked."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from gpurun.components.registry import Registry
from gpurun.config.flags import typed_range
from gpurun.config.settings import Sweep
from gpurun.config.source import Override, Source, Table, clash, settings_in
from gpurun.config.validation import Checker
from gpurun.contract import secrets, spelling
from gpurun.contract.errors import InputError
from gpurun.contract.messages import note
from gpurun.store import catalog, migrations
from gpurun.store.folder import RunFolder
from gpurun.usercode import live
from gpurun.usercode.live import LiveObjects

MAX_TRIALS = 10_000
# The model's file may make the data as well, and the device and its threads decide the last bits.
_OTHER_KEYS_OF_THE_DATA = ("model", "model.name", "device", "device.threads")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A sweep's experiment, and what it varies. Stored sweeps hold these fields by name."""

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
    direction: str | None = None
    folds: int = 0
    first_seed: int = 0
    code_folders: dict[str, str] = field(default_factory=dict)
    """The folders and files of the user's code, and their copies' paths in the sweep's folder."""
    model_prepares_data: bool = False
    """Its defaults set options of the data set, which may so follow from any of the model's."""
    csv_coding: int | None = None
    """The table coding that an earlier release began the sweep with. Found when it is read."""
    kept_namesakes: frozenset[tuple[str, str]] = frozenset()
    """The kind and the full name of each plugin's component that the sweep's trials know by a name
    that a built-in has since taken. Found when it is resumed."""

    def data_key(self, settings: Table) -> str:
        """Returns a text that is equal for settings that share their data."""
        tables = ["dataset", "start_from"]
        if self.model_prepares_data:
            tables.append("model")
        of_the_data = {
            key: value
            for key, value in settings.items()
            if key.partition(".")[0] in tables or key in _OTHER_KEYS_OF_THE_DATA
        }
        return json.dumps(of_the_data, sort_keys=True)

    def grid(self) -> list[Table]:
        """Returns every combination of the choices."""
        combinations = itertools.product(*self.space.values())
        return [dict(zip(self.space, values, strict=True)) for values in combinations]

    def to_check(self) -> list[Table]:
        """Returns a grid's every setting; for a search, each choice and each range's ends once."""
        if self.budget is None:
            return self.grid()
        first = {key: _values_to_check(values)[0] for key, values in self.space.items()}
        settings = [first]
        for key, values in self.space.items():
            settings += [first | {key: value} for value in _values_to_check(values)[1:]]
        return settings

    def checked_like(self, settings: Table) -> list[Table]:
        """Returns the checked settings that between them make each of this one's choices."""
        if self.budget is None:
            return [settings]
        all_checked = self.to_check()
        first = all_checked[0]
        alike = []
        for checked in all_checked:
            changed_keys = [key for key in checked if checked[key] != first[key]]
            if all(settings[key] == checked[key] for key in changed_keys):
                alike.append(checked)
        return alike

    def source_for(self, settings: Mapping[str, Any], sweep_folder: Path | None = None) -> Source:
        """Returns a setting's experiment. With `sweep_folder`, it reads the code's copies there."""
        source = self.source
        for key, value in settings.items():
            source = source.overridden({key: value}, self.folders.get(key))
        if self.csv_coding:
            source = migrations.with_csv_coding(source, self.csv_coding)
        if sweep_folder is None:
            return source
        copies = {old: str(sweep_folder / name) for old, name in self.code_folders.items()}
        return replace(source, code_copies=copies, kept_in=str(sweep_folder))

    def objects_of_the_model(self, settings: Table) -> frozenset[str]:
        """Names the Python caller's objects that decide a setting's outputs or its loss."""
        named = live.names_in(self.source_for(settings).merged())
        return frozenset(name for key, name in named if live.keyword_of(key) in live.ANSWERING)

    def overridden(self, values: Table) -> "Plan":
        """Returns a copy in which every trial's experiment has these overrides."""
        return replace(self, source=self.source.overridden(values))

    def choices(self) -> Table:
        """Returns the experiment, with all that its varied keys may be, by dotted key."""
        return catalog.sweep_choices(self.source, self.space)

    def stored(self) -> Table:
        """Returns the plan as sweep.json holds it."""
        without_objects = replace(self, source=replace(self.source, objects=LiveObjects()))
        stored = asdict(without_objects)
        del stored["source"]["objects"]
        del stored["csv_coding"]
        del stored["kept_namesakes"]
        if not self.direction:
            del stored["direction"]
        return stored

    @classmethod
    def from_stored(
        cls, stored: Table, objects: LiveObjects | None = None, trials: Iterable[RunFolder] = ()
    ) -> "Plan":
        """Reads what `stored` gave. The trials tell what an earlier release left out of that."""
        stored = migrations.upgrade_plan(stored, trials)
        overrides = tuple(Override(**each) for each in stored["source"]["overrides"])
        source = replace(
            Source(**stored["source"]), overrides=overrides, objects=objects or LiveObjects()
        )
        return replace(cls(**stored), source=source)


def make_plan(
    source: Source, vary: Mapping[str, list[Any]], executor: Table, registry: Registry
) -> Plan:
    """Reads and checks the [sweep] table, to which `vary` adds the caller's keys."""
    options, space, folders = _read_sweep_table(source, vary)
    space = _with_float_ranges(space, source, registry)
    if options.trials and not space:
        option = spelling.option("vary")
        raise InputError(f"a search needs something to vary: give {option} or keys in [sweep]")
    source = _with_folds(source, space, options.folds)

    settings_count = math.prod(map(_count_values, space.values()))
    budget = None
    if options.trials:
        budget = int(min(options.trials, settings_count))
    seeds = options.seeds * (options.folds or 1)
    trial_count = seeds * (budget or settings_count)
    if trial_count > MAX_TRIALS:
        raise InputError(
            f"that is {trial_count:,} trials, and a sweep has at most {MAX_TRIALS:,}. "
            f"Vary less, or search with {spelling.option('trials', 'N')}."
        )
    return Plan(
        source=source,
        space=space,
        folders=folders,
        seeds=seeds,
        folds=options.folds or 0,
        metric=options.metric,
        direction=options.direction,
        budget=budget,
        prune=options.prune,
        executor=executor,
    )


def _read_sweep_table(
    source: Source, vary: Mapping[str, list[Any]]
) -> tuple[Sweep, Table, dict[str, str]]:
    """Returns the table's own options, and a Plan's `space` and `folders`."""
    checker = Checker(source)
    table = checker.table("sweep", source.merged().get("sweep", {}))
    written_options = {key: table.pop(key) for key in Sweep.model_fields if key in table}
    options = checker.options("sweep", Sweep, written_options)
    source.refuse_varying((spelling.option("vary"), *each) for each in _as_choices(vary).items())
    space = _not_outranked(dict(_dimensions(table)), source, vary)
    folders = {key: str(source.folder_of(f"sweep.{key}")) for key in space}
    for key, values in vary.items():
        space[key] = values
        if len(values) == 1 and _is_range(values[0]):
            space[key] = values[0]
        folders[key] = str(Path.cwd())
    for key, values in space.items():
        with checker.at(f"sweep.{key}"):
            _check_dimension(key, values, is_search=bool(options and options.trials))
    checker.finish()
    assert options
    return options, space, folders


def _as_choices(space: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Returns each key's values, with one stand-in for a range or for what is no list."""
    choices = {}
    for key, values in space.items():
        is_listed = isinstance(values, list) and values and not any(map(_is_range, values))
        choices[key] = values if is_listed else [0]
    return choices


def _not_outranked(table_space: Table, source: Source, vary: Mapping[str, list[Any]]) -> Table:
    """Returns the [sweep] table's keys, less those that an override or `vary` sets."""
    flagged = {key for override in source.overrides for key in override.settings}
    for key, values in _as_choices(vary).items():
        flagged.update(*(settings_in(key, value) for value in values))
    kept = {}
    for key, values in _as_choices(table_space).items():
        settings = {inner for value in values for inner in settings_in(key, value)}
        shared = sorted(settings & flagged)
        if not shared:
            kept[key] = table_space[key]
        elif key not in vary and (settings - flagged or source.override_of(f"sweep.{key}")):
            raise clash(source.blame(f"sweep.{key}"), source.blame(shared[0]), shared[0])
        elif key not in vary:
            note(f"{key} in [sweep] is not varied, since it is overridden.")
    return kept


def _with_float_ranges(space: Table, source: Source, registry: Registry) -> Table:
    """Makes a range between whole numbers one of floats, where its key takes those."""
    if not any(map(_is_range, space.values())):
        return space
    for key, values in space.items():
        if isinstance(values, list):
            # The first choice of a component shows which options there are.
            source = source.overridden({key: values[0]})
    typed = dict(space)
    for key, ends in space.items():
        if _is_range(ends):
            typed[key] = typed_range(source, registry, key, ends)
    return typed


def _with_folds(source: Source, space: Table, folds: int | None) -> Source:
    """Passes the sweep's folds on to train.folds, which the user must leave to it."""
    train = source.merged().get("train")
    is_written = isinstance(train, dict) and "folds" in train
    if "train.folds" in space or (is_written and not folds):
        option = spelling.option("folds", "K")
        raise InputError(
            f"to cross-validate, give {option} or folds = K in [sweep], not train.folds"
        )
    if folds and train is not None:
        return source.overridden({"train.folds": folds})
    return source


def _dimensions(table: Table, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each dotted key with its values. TOML nests the tables of `optimizer.lr = [...]`."""
    for key, value in table.items():
        if isinstance(value, dict) and not _is_range(value):
            yield from _dimensions(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _is_range(value: Any) -> bool:
    return isinstance(value, dict) and ("low" in value or "high" in value)


def is_whole_range(ends: Table) -> bool:
    """Whether a range is of whole numbers."""
    return isinstance(ends["low"], int) and isinstance(ends["high"], int)


def _count_values(values: Any) -> float:
    if isinstance(values, list):
        return len(values)
    if is_whole_range(values):
        return int(values["high"] - values["low"] + 1)
    return math.inf


def _values_to_check(values: Any) -> list[Any]:
    if isinstance(values, list):
        return values
    return [values["low"], values["high"]]


def _check_dimension(key: str, values: Any, is_search: bool) -> None:
    if key == "seed":
        seeds = spelling.option("seeds", "N")
        raise InputError(f"seeds are not a setting. Give {seeds}, or seeds = N in [sweep].")
    if secrets.missing(secrets.masked(values, key)):
        raise InputError("a sweep stores no secret, so it can vary only those in the environment")
    if _is_range(values):
        _check_range(values, is_search)
    elif not isinstance(values, list) or not values:
        raise InputError(
            "should be a list of values or {low = ..., high = ...}. "
            f"The table's own keys are {', '.join(Sweep.model_fields)}."
        )
    elif len(set(map(repr, values))) < len(values):
        raise InputError("lists a value twice")


def _check_range(ends: Table, is_search: bool) -> None:
    low: Any = ends.get("low")
    high: Any = ends.get("high")
    log = ends.get("log", False)
    are_numbers = type(low) in (int, float) and type(high) in (int, float)
    unknown_keys = ends.keys() - {"low", "high", "log"}
    if not are_numbers or low >= high or type(log) is not bool or unknown_keys:
        raise InputError(
            "a range has the numbers low and high, in that order, and perhaps log = true"
        )
    if log and low <= 0:
        raise InputError("a log range must start above 0")
    if not is_search:
        trials = spelling.option("trials", "N")
        raise InputError(f"a range needs a search: give {trials}, or trials = N in [sweep]")
