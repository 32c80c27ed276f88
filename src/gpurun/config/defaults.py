"""Lays a model's defaults under what the file and the flags say."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gpurun.config.flags import DEFAULT_OPTIMIZER
from gpurun.config.parts import Part
from gpurun.config.settings import BY_STEPS
from gpurun.config.source import Table, plain
from gpurun.contract.component import load_callable
from gpurun.contract.errors import InputError

OptionKeys = Callable[[str, str], set[str]]
"""Those of a component, by its kind and name."""

_BESIDE_TRAIN = ("optimizer", "optimizers", "scheduler", "callbacks")
_OF_TRAINING = ("train", *_BESIDE_TRAIN)
_TABLES = ("dataset", "preprocess", *_OF_TRAINING)
_OPTIONAL = ("clip_norm", "early_stop")
_RIVALS = {**BY_STEPS, "loss": "objective"}
_RIVALS |= {second: first for first, second in _RIVALS.items()}


def declared_by(model: Part) -> Table:
    given = model.component.defaults or {}
    tables: Table = plain(
        given if isinstance(given, Mapping) else load_callable(given)(model.options), "defaults"
    )
    for key, value in tables.items():
        if key not in _TABLES or not isinstance(value, list if key == "callbacks" else dict | str):
            raise InputError(
                f"{model.name} has the default {key} = {value!r:.60}. A model may have a list of "
                f"callbacks, and the tables {', '.join(_TABLES[:-1])}."
            )
    return tables


def apply(defaults: Table, tables: Table, option_keys: OptionKeys) -> Table:
    """Fills `tables` in, and returns the defaults that it has taken, by their dotted keys."""
    taken: Table = {}
    for key, default in defaults.items():
        given = tables.get(key)
        if _is_off(given) or (key in _OF_TRAINING and "train" not in tables):
            continue
        if isinstance(default, list):
            if given is None:
                tables[key] = taken[key] = default
        else:
            table, default = {} if given is None else _as_table(given), _as_table(default)
            if isinstance(table, dict) and _suits(key, default, table, option_keys):
                tables[key] = table
                taken |= {f"{key}.{name}": table[name] for name in _fill(key, table, default)}
    # With or without a default, so that one file serves a sweep over models.
    _drop_what_is_off(tables, _BESIDE_TRAIN)
    if isinstance(train := tables.get("train"), dict):
        _drop_what_is_off(train, _OPTIONAL)
    return taken


def _drop_what_is_off(table: Table, names: Iterable[str]) -> None:
    for name in names:
        if _is_off(table.get(name)):
            del table[name]


def _as_table(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


def _is_off(value: Any) -> bool:
    """A flag gives the word where a name is expected."""
    return value is False or value == "false"


def _suits(key: str, default: Table, table: Table, option_keys: OptionKeys) -> bool:
    if "name" in default:
        return bool(table.get("name", default["name"]) == default["name"])
    if key not in ("dataset", "optimizer", "scheduler"):
        return True
    name = str(table.get("name", DEFAULT_OPTIMIZER))
    # All or none: alone, a key such as `size` may mean anything.
    return default.keys() <= ({"lr"} if name.startswith("torch.optim:") else option_keys(key, name))


def _fill(key: str, table: Table, default: Table) -> list[str]:
    filled = []
    for name, value in default.items():
        if name not in table and not (key == "train" and _RIVALS.get(name) in table):
            table[name] = value
            filled.append(name)
        elif _is_off(table.get(name)) and key != "preprocess" and not isinstance(value, bool):
            del table[name]
    return filled
