"""Fills in a model's defaults where the file and the flags give no value."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gpurun.config.layers import BY_STEPS, DEFAULT_OPTIMIZER, RIVALS, Table, as_table
from gpurun.config.parts import Part
from gpurun.config.source import plain
from gpurun.contract.component import load_callable
from gpurun.contract.errors import InputError

OptionKeys = Callable[[str, str], set[str]]
"""Returns the keys of a component's options, given its kind and name."""

_BESIDE_TRAIN = ("optimizer", "optimizers", "scheduler", "callbacks")
_OF_TRAINING = ("train", *_BESIDE_TRAIN)
_TABLES = ("dataset", "preprocess", *_OF_TRAINING)
_OPTIONAL_IN_TRAIN = ("clip_norm", "early_stop")


def declared_by(model: Part) -> Table:
    """Returns the model's defaults for the other tables, after checking their form."""
    declared = model.component.defaults or {}
    if not isinstance(declared, Mapping):
        declared = load_callable(declared)(model.options)
    tables: Table = plain(declared, "defaults")
    for key, value in tables.items():
        if not _is_allowed(key, value):
            raise InputError(
                f"{model.name} has the default {key} = {value!r:.60}. A model may have a list of "
                f"callbacks, and the tables {', '.join(_TABLES[:-1])}."
            )
    return tables


def _is_allowed(key: str, default: Any) -> bool:
    if key == "callbacks":
        return isinstance(default, list)
    return key in _TABLES and isinstance(default, dict | str)


def apply(defaults: Table, tables: Table, option_keys: OptionKeys) -> Table:
    """Fills `tables` in, and returns the defaults that it has taken, by their dotted keys."""
    taken: Table = {}
    for key, default in defaults.items():
        is_unused = key in _OF_TRAINING and "train" not in tables
        if is_unused or _is_off(tables.get(key)):
            continue
        if not isinstance(default, list):
            taken |= _apply_table(key, as_table(default), tables, option_keys)
        elif key not in tables:
            tables[key] = default
            taken[key] = default
    # With or without a default, so that one file serves a sweep over models.
    _drop_what_is_off(tables, _BESIDE_TRAIN)
    train = tables.get("train")
    if isinstance(train, dict):
        _drop_what_is_off(train, _OPTIONAL_IN_TRAIN)
    return taken


def _apply_table(key: str, default: Table, tables: Table, option_keys: OptionKeys) -> Table:
    """Fills one table in, and returns what it has taken."""
    table = as_table(tables.get(key, {}))
    if not isinstance(table, dict) or not _suits(key, default, table, option_keys):
        return {}
    tables[key] = table
    written = set(table)
    taken = {}
    for name, value in default.items():
        has_rival = key == "train" and RIVALS.get(name) in written
        if name not in table and not has_rival:
            taken[f"{key}.{name}"] = value
            # Where the model gives both steps and epochs, the data decides between them.
            if not (key == "train" and name in BY_STEPS.values() and RIVALS[name] in default):
                table[name] = value
        elif _is_off(table.get(name)) and key != "preprocess" and not isinstance(value, bool):
            del table[name]
    return taken


def _suits(key: str, default: Table, table: Table, option_keys: OptionKeys) -> bool:
    """Whether a default table applies to the component that the user's table picks."""
    if "name" in default:
        return bool(table.get("name", default["name"]) == default["name"])
    if key not in ("dataset", "optimizer", "scheduler"):
        return True
    name = str(table.get("name", DEFAULT_OPTIMIZER))
    # All or none: alone, a key such as `size` may mean anything.
    if name.startswith("torch.optim:"):
        return default.keys() <= {"lr"}
    return default.keys() <= option_keys(key, name)


def _drop_what_is_off(table: Table, names: Iterable[str]) -> None:
    for name in names:
        if _is_off(table.get(name)):
            del table[name]


def _is_off(value: Any) -> bool:
    """Whether the value is false, which a flag gives as a word where a name is expected."""
    return value is False or value == "false"
