"""What a sweep tries of one experiment: its [sweep] table and the flags, checked."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from gpurun.components.registry import Registry
from gpurun.config.flags import typed_range
from gpurun.config.layers import Table, settings_in
from gpurun.config.settings import Sweep
from gpurun.config.source import NAME_KEYS, Override, Source, clash
from gpurun.config.validation import Checker
from gpurun.contract import secrets, spelling
from gpurun.contract.errors import InputError
from gpurun.contract.messages import note
from gpurun.usercode.live import LiveObjects


@dataclass(frozen=True, kw_only=True)
class Grid:
    """One experiment or variant, and what it varies. Stored sweeps hold these fields by name."""

    source: Source
    space: dict[str, Any]
    """For each key, a list of choices or a range {low, high, log}."""
    folders: dict[str, str]
    """For each key, what its relative paths are relative to."""
    seeds: int
    """Trials of each setting. With folds, each of the user's seeds counts once for every fold."""
    metric: str | None
    trials: int | None
    """Settings to try in a search."""
    prune: bool
    direction: str | None = None
    folds: int = 0
    first_seed: int = 0
    is_compared: bool = True
    """Its settings are chosen among, so their scores must not be the test rows'."""
    model_prepares_data: bool = False
    """Its defaults set options of the data set, which may so follow from any of the model's."""

    @property
    def size(self) -> float:
        """The number of its settings. A range of floats has no end of them."""
        return math.prod(map(_count_values, self.space.values()))

    def to_check(self) -> list[Table]:
        """Returns every setting; for a search, each choice and each range's ends once."""
        names = dict(self.source.names)
        if not self.trials:
            combinations = itertools.product(*self.space.values())
            return [names | dict(zip(self.space, each, strict=True)) for each in combinations]
        first = names | {key: _values_to_check(values)[0] for key, values in self.space.items()}
        settings = [first]
        for key, values in self.space.items():
            settings += [first | {key: value} for value in _values_to_check(values)[1:]]
        return settings

    def checked_like(self, settings: Table) -> list[Table]:
        """Returns the checked settings that between them make each of this one's choices."""
        if not self.trials:
            return [settings]
        all_checked = self.to_check()
        first = all_checked[0]
        alike = []
        for checked in all_checked:
            changed_keys = [key for key in checked if checked[key] != first[key]]
            if all(settings[key] == checked[key] for key in changed_keys):
                alike.append(checked)
        return alike

    def source_for(self, settings: Mapping[str, Any]) -> Source:
        source = self.source
        for key, value in settings.items():
            if key not in NAME_KEYS:
                source = source.overridden({key: value}, self.folders.get(key))
        return source

    def overridden(self, values: Table) -> "Grid":
        """Returns a copy in which every trial's experiment has these overrides."""
        return replace(self, source=self.source.overridden(values))

    def stored(self) -> Table:
        stored = asdict(replace(self, source=replace(self.source, objects=LiveObjects())))
        del stored["source"]["objects"]
        return stored

    @classmethod
    def from_stored(cls, stored: Table, objects: LiveObjects) -> "Grid":
        overrides = tuple(Override(**each) for each in stored["source"]["overrides"])
        source = replace(Source(**stored["source"]), overrides=overrides, objects=objects)
        return replace(cls(**stored), source=source)


def make_grid(source: Source, vary: Mapping[str, list[Any]], registry: Registry) -> Grid:
    """Reads and checks the [sweep] table, to which `vary` adds the caller's keys."""
    options, space, folders = _read_sweep_table(source, vary)
    space = _with_float_ranges(space, source, registry)
    if options.trials and not space:
        option = spelling.option("vary")
        raise InputError(f"a search needs something to vary: give {option} or keys in [sweep]")
    grid = Grid(
        source=_with_folds(source, space, options.folds),
        space=space,
        folders=folders,
        seeds=options.seeds * (options.folds or 1),
        folds=options.folds or 0,
        metric=options.metric,
        direction=options.direction,
        trials=options.trials,
        prune=options.prune,
    )
    if grid.trials and grid.trials > grid.size:
        return replace(grid, trials=int(grid.size))
    return grid


def _read_sweep_table(
    source: Source, vary: Mapping[str, list[Any]]
) -> tuple[Sweep, Table, dict[str, str]]:
    """Returns the table's own options, and a Grid's `space` and `folders`."""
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
    if key in NAME_KEYS:
        raise InputError("is no key of an experiment. A sweep runs each variant of each file.")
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
