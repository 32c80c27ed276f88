"""What a whole sweep will try: a grid for each variant of each experiment."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpurun.config.layers import Table
from gpurun.config.source import NAME_KEYS, Source
from gpurun.contract import spelling
from gpurun.contract.errors import InputError
from gpurun.store import catalog, migrations
from gpurun.store.folder import RunFolder
from gpurun.studies.sweep.grid import Grid
from gpurun.usercode import live
from gpurun.usercode.live import LiveObjects

MAX_TRIALS = 10_000
# The model's file may make the data as well, and the device and its threads decide the last bits.
_OTHER_KEYS_OF_THE_DATA = (*NAME_KEYS, "model", "model.name", "device", "device.threads")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A sweep's settings, and how they are run. Stored sweeps hold these fields by name.

    A setting is a table: the names of its experiment and its variant, and its varied keys.
    """

    grids: tuple[Grid, ...]
    executor: Table
    budget: int | None = None
    """Settings to try in a search, which has one grid. None where all are tried."""
    ranks: bool = True
    """There are several settings, and they can be compared."""
    code_folders: dict[str, str] = field(default_factory=dict)
    """The folders and files of the user's code, and their copies' paths in the sweep's folder."""
    csv_coding: int | None = None
    """The table coding that an earlier release began the sweep with. Found when it is read."""
    kept_namesakes: frozenset[tuple[str, str]] = frozenset()
    """The kind and the full name of each plugin's component that the sweep's trials know by a name
    that a built-in has since taken. Found when it is resumed."""

    @property
    def objects(self) -> LiveObjects:
        """A Python caller's objects, which all the grids share."""
        return self.grids[0].source.objects

    @property
    def trial_count(self) -> int:
        return sum(grid.seeds * int(self.budget or grid.size) for grid in self.grids)

    def grid_of(self, settings: Mapping[str, Any]) -> Grid:
        names = {key: settings[key] for key in NAME_KEYS if key in settings}
        return next(grid for grid in self.grids if grid.source.names == names)

    def data_key(self, settings: Table) -> str:
        """Returns a text that is equal for settings that share their data."""
        tables = ["dataset", "start_from"]
        if self.grid_of(settings).model_prepares_data:
            tables.append("model")
        of_the_data = {
            key: value
            for key, value in settings.items()
            if key.partition(".")[0] in tables or key in _OTHER_KEYS_OF_THE_DATA
        }
        return json.dumps(of_the_data, sort_keys=True)

    def to_check(self) -> list[Table]:
        """Returns every setting; for a search, each choice and each range's ends once."""
        return [settings for grid in self.grids for settings in grid.to_check()]

    def source_for(self, settings: Mapping[str, Any], sweep_folder: Path | None = None) -> Source:
        """Returns a setting's experiment. With `sweep_folder`, it reads the code's copies there."""
        source = self.grid_of(settings).source_for(settings)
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

    def choices(self) -> Table:
        """Returns the experiment, with all that its varied keys may be, by dotted key."""
        return catalog.sweep_choices((grid.source, grid.space) for grid in self.grids)

    def stored(self) -> Table:
        """Returns the plan as sweep.json holds it."""
        return {
            "grids": [grid.stored() for grid in self.grids],
            "executor": self.executor,
            "budget": self.budget,
            "ranks": self.ranks,
            "code_folders": self.code_folders,
        }

    @classmethod
    def from_stored(
        cls, stored: Table, objects: LiveObjects | None = None, trials: Iterable[RunFolder] = ()
    ) -> "Plan":
        """Reads what `stored` gave. The trials tell what an earlier release left out of that."""
        stored = migrations.upgrade_plan(stored, trials)
        objects = objects or LiveObjects()
        grids = tuple(Grid.from_stored(each, objects) for each in stored["grids"])
        return replace(cls(**stored), grids=grids)


def make_plan(grids: Sequence[Grid], executor: Table) -> Plan:
    """Joins the grids into one sweep, and refuses one that is too large."""
    is_search = any(grid.trials for grid in grids)
    if is_search and len(grids) > 1:
        raise InputError(
            "a search takes one experiment. Give one file, "
            f"and choose one of its variants with {spelling.option('variant')}."
        )
    ranks = is_search or sum(grid.size for grid in grids) > 1
    plan = Plan(
        grids=tuple(replace(grid, is_compared=ranks) for grid in grids),
        executor=executor,
        budget=grids[0].trials,
        ranks=ranks,
    )
    if plan.trial_count > MAX_TRIALS:
        raise InputError(
            f"that is {plan.trial_count:,} trials, and a sweep has at most {MAX_TRIALS:,}. "
            f"Vary less, or search with {spelling.option('trials', 'N')}."
        )
    return plan
