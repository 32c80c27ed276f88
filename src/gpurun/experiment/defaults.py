"""Lays a model's defaults under what the file and the flags say."""

from collections.abc import Callable, Mapping
from typing import Any

from gpurun.contract.component import load_callable
from gpurun.contract.errors import InputError
from gpurun.experiment.flags import DEFAULT_OPTIMIZER
from gpurun.experiment.parts import Part
from gpurun.experiment.settings import BY_STEPS
from gpurun.experiment.source import Table, plain

_OF_TRAINING = ("train", "optimizer", "optimizers", "scheduler", "callbacks")
_TABLES = ("dataset", "preprocess", *_OF_TRAINING)
_RIVALS = {**BY_STEPS, "loss": "objective"}
_RIVALS |= {second: first for first, second in _RIVALS.items()}


def declared_by(model: Part) -> Table:
    given = model.component.defaults or {}
    tables: Table = plain(
        given if isinstance(given, Mapping) else load_callable(given)(model.options), "defaults"
    )
    if others := tables.keys() - set(_TABLES):
        raise InputError(
            f"{model.name} has a default for {min(others)}. A model may have them for "
            f"{', '.join(_TABLES)}."
        )
    return tables


def apply(defaults: Table, tables: Table, dataset_keys: Callable[[str], set[str]]) -> Table:
    """Fills `tables` in, and returns the defaults that it has taken, by their dotted keys."""
    taken: Table = {}
    for key, default in defaults.items():
        given = tables.get(key)
        if key in _OF_TRAINING and "train" not in tables:
            continue
        if _is_off(given) and key in ("scheduler", "optimizers", "callbacks"):
            del tables[key]
        elif isinstance(default, list):
            if given is None:
                tables[key] = taken[key] = default
        else:
            table, default = {} if given is None else _as_table(given), _as_table(default)
            if isinstance(table, dict) and _suits(key, default, table, dataset_keys):
                tables[key] = table
                taken |= {f"{key}.{name}": table[name] for name in _fill(key, table, default)}
    return taken


def _as_table(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


def _is_off(value: Any) -> bool:
    """A flag gives the word where a name is expected."""
    return value is False or value == "false"


def _suits(key: str, default: Table, table: Table, dataset_keys: Callable[[str], set[str]]) -> bool:
    if key == "dataset":
        # All or none: alone, a key such as `size` may mean anything.
        return default.keys() <= dataset_keys(str(table.get("name")))
    name = default.get("name", DEFAULT_OPTIMIZER if key == "optimizer" else None)
    return name is None or table.get("name", name) == name


def _fill(key: str, table: Table, default: Table) -> list[str]:
    filled = []
    for name, value in default.items():
        if name not in table and not (key == "train" and _RIVALS.get(name) in table):
            table[name] = value
            filled.append(name)
        elif _is_off(table.get(name)) and key != "preprocess" and not isinstance(value, bool):
            del table[name]
    return filled
