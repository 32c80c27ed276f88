"""Upgrades what earlier releases stored, as it is read. The files themselves stay as they are.

Any module of the store may call this one, which imports neither them nor torch. Two migrations need
a run's data or model, and so lie elsewhere: setup/old_runs.py, and `restore_weights` in
model/state.py.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol

from gpurun.config.layers import lookup
from gpurun.config.source import Source
from gpurun.contract.errors import Error

if TYPE_CHECKING:
    from gpurun.components.registry import Registry

Json = dict[str, Any]

SEEDS_EACH_BATCH = "seeds_each_batch"
"""A condition that a checkpoint lacks if its Dataset drew from the training's own generators."""


class _Record(Protocol):
    def as_json(self) -> Json: ...


class _TrialFolder(Protocol):
    """What is needed of a trial's `RunFolder`."""

    def data(self) -> Json: ...

    def record(self) -> _Record: ...


def checkpoint_from_format_1(tensors: Mapping[str, Any], values: Json) -> Json:
    """Returns a checkpoint of format 1 as the nested dict that later formats hold."""
    progress = values["progress"]
    best_scores = progress.pop("best")
    early_stop = {
        "best": best_scores.get("early_stop"),
        "weights": _section(tensors, "best"),
        "epoch": progress.pop("best_epoch"),
        "metrics": progress.pop("best_metrics"),
    }
    stored_optimizer = values["optimizer"] or {"values": {}, "on_cpu": []}
    optimizer = _section(tensors, "optimizer") | stored_optimizer["values"]
    optimizer["on_cpu"] = stored_optimizer["on_cpu"]
    ranks = {key.partition("/")[0] for key in _section(tensors, "random")}
    return {
        "model": _section(tensors, "model"),
        "modules": {"buffers": _section(tensors, "buffers"), "in_eval_mode": [], "frozen": []},
        "optimizer": optimizer,
        "loss": {},
        "scaler": _section(tensors, "scaler"),
        "early_stop": early_stop,
        "plateau": {"best": best_scores.get("plateau"), "reductions": values["reductions"]},
        "progress": progress,
        "random": {rank: _section(tensors, f"random/{rank}") for rank in ranks},
        "callbacks": {"states": []},
        "conditions": values["conditions"],
    }


def _section(tensors: Mapping[str, Any], name: str) -> Json:
    """Returns the tensors whose keys start with `name/`, by the rest of their keys."""
    prefix = f"{name}/"
    return {
        key.removeprefix(prefix): tensor
        for key, tensor in tensors.items()
        if key.startswith(prefix)
    }


def has_old_rules(data: Json) -> bool:
    """Whether a run's data.json is of release 0.2.0 or earlier, which stored no held-out rows."""
    return "held_out" not in data


def upgrade_sweep(stored: Json) -> Json:
    """Gives a sweep's record its `metrics`, which are always empty. Release 0.1.0 wrote none."""
    return stored | {"metrics": {}}


def upgrade_plan(stored: Json, trials: Iterable[_TrialFolder] = ()) -> Json:
    """Returns a sweep's stored plan as this release reads it.

    Release 0.2.0 and earlier had one grid, whose fields stood among the plan's own.
    A sweep that began with table coding 1 gets `csv_coding`, so that its remaining trials have the
    same inputs as its first ones. Release 0.1.0 had no other coding. Release 0.2.0 chose one for
    `csv` by looking at the model, so only the trials tell which it was.
    """
    if "grids" in stored:
        return stored
    plan = copy.deepcopy(stored)
    source = plan["source"]
    if "is_stored" not in source:
        # Release 0.1.0 had no model's defaults, so its sweeps go on without them.
        source["is_stored"] = True
        plan["csv_coding"] = 1
    elif "is_legacy" in source and any(map(_has_coding_1, trials)):
        plan["csv_coding"] = 1
    source.pop("is_legacy", None)
    source.setdefault("has_old_rules", True)
    # Release 0.2.0 kept digests of the bytecode of a notebook's objects.
    plan.pop("object_digests", None)
    of_the_sweep = ("executor", "budget", "code_folders", "csv_coding")
    upgraded = {key: plan.pop(key) for key in of_the_sweep if key in plan}
    return upgraded | {"grids": [plan | {"trials": upgraded.get("budget")}]}


def with_csv_coding(source: Source, coding: int) -> Source:
    """Sets a trial's `dataset.coding` if its data set is `csv`, which a sweep may vary."""
    if lookup(source.merged(), "dataset.name") != "csv":
        return source
    return source.overridden({"dataset.coding": coding})


def _has_coding_1(trial: _TrialFolder) -> bool:
    # A trial that has not begun has no data.json. A damaged one is reported when it is resumed.
    with suppress(Error):
        state = trial.data().get("state") or {}
        return "features" in state and "coding" not in state
    return False


def namesakes_used_by(
    trials: Iterable[_TrialFolder], registry: "Registry"
) -> frozenset[tuple[str, str]]:
    """Returns the plugins' components that a sweep's trials had under a built-in's short name.

    Each is given by its kind and full name. Release 0.2.0 let a plugin keep the name of a built-in
    that 0.1.0 lacked, and the sweep's remaining trials must get the same component.
    """
    if not registry.displaced:
        return frozenset()
    # It takes long to import, and a command that only lists runs has no other use for it.
    from gpurun.config.part_tables import had_the_name

    used = set()
    for trial in trials:
        # A trial that has not begun has no record. A damaged one is reported when it is resumed.
        with suppress(Error):
            record = trial.record().as_json()
            names = set(_part_names(list(record["experiment"].values())))
            for plugin in registry.displaced:
                name = plugin.component.name
                built_in = registry.find(plugin.kind, name)
                if name in names and had_the_name(plugin, built_in=built_in, record=record):
                    used.add((plugin.kind, plugin.full_name))
    return frozenset(used)


def _part_names(value: object) -> Iterator[str]:
    """Yields the `name` of each table in a piece of a stored experiment."""
    if isinstance(value, dict):
        if "name" in value:
            # A device's name may end in an index.
            yield str(value["name"]).partition(":")[0]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _part_names(item)
