"""Tables with dotted keys, and how one layer of settings is laid over another."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from gpurun.contract.errors import InputError
from gpurun.usercode.live import MAX_DEPTH

Table = dict[str, Any]

DEFAULT_OPTIMIZER = "adam"
NAMED_SPLITS = "splits"
"""The name of a data set whose keys name its splits, which need not be written."""
# Each key of [train] stands in place of the other.
BY_STEPS = {"steps": "epochs", "evaluate_every_steps": "evaluate_every_epochs"}
# The keys of [train] that exclude each other, both ways round.
RIVALS = {**BY_STEPS, "loss": "objective"}
RIVALS |= {second: first for first, second in RIVALS.items()}
# `model = "mlp"` is short for a table with that name.
_NAMED_TABLES = (
    "model",
    "dataset",
    "device",
    "optimizer",
    "scheduler",
    "loss",
    "objective",
    "step_function",
    "sampler",
)
_DEFAULT_NAMES = {"optimizer": DEFAULT_OPTIMIZER}


class Origin(TypedDict):
    """Where a key was written."""

    label: str
    folder: str
    """What a relative path in its value is relative to."""
    prefix: str
    """What comes before the key there, such as "variants.small."."""


@dataclass(frozen=True)
class Layer:
    """The settings of one file, or of one of its variants."""

    label: str
    folder: str
    table: Table
    prefix: str = ""

    @property
    def origin(self) -> Origin:
        return Origin(label=self.label, folder=self.folder, prefix=self.prefix)


def stack(
    below: Table, origins: Mapping[str, Origin], layers: Iterable[Layer]
) -> tuple[Table, dict[str, Origin]]:
    """Lays each layer over those before it. Returns the result, and the origins of its keys."""
    document = below
    found = dict(origins)
    for layer in layers:
        table = layer.table
        if document:
            table = _with_tables(table)
        document = laid_over(document, table, "")
        found |= dict.fromkeys(keys_in(layer.table), layer.origin)
    return document, {key: found[key] for key in keys_in(document) if key in found}


def _with_tables(table: Table, prefix: str = "") -> Table:
    """Returns a file's table with each bare name as the table that it is short for."""
    expanded = {}
    for name, value in table.items():
        key = prefix + name
        if _is_named_table(key):
            value = as_table(value)
        elif isinstance(value, dict):
            value = _with_tables(value, f"{key}.")
        expanded[name] = value
    return expanded


def keys_in(document: Table) -> list[str]:
    """Returns the dotted keys of a document's values. A bare name has the key of `name`."""
    values = flatten(document).items()
    return [inner for key, value in values for inner in settings_in(key, value)]


def is_within(key: str, *tables: str) -> bool:
    """Whether a dotted key is one of the tables, or lies inside one."""
    return any(f"{key}.".startswith(f"{table}.") for table in tables)


def leaving_out(settings: Mapping[str, Any], *tables: str) -> Table:
    """Returns settings by dotted key, without those that are within the tables."""
    return {key: value for key, value in settings.items() if not is_within(key, *tables)}


def lookup(document: Table, key: str) -> Any:
    """Returns the value at a dotted key, or None."""
    found: Any = document
    for name in key.split("."):
        if not isinstance(found, dict):
            return None
        found = found.get(name)
    return found


def flatten(table: Mapping[str, Any], prefix: str = "") -> Table:
    """Turns nested tables into dotted keys."""
    flat: Table = {}
    for key, value in table.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def as_table(value: Any) -> Any:
    """Turns a bare name into the table that it is short for. Anything else stays as it is."""
    if isinstance(value, str):
        return {"name": value}
    return value


def settings_in(key: str, value: Any) -> Table:
    """Returns what a value at this key sets, by dotted keys. A bare name sets `name`."""
    if _is_named_table(key):
        value = as_table(value)
    return flatten({key: value})


def _is_named_table(key: str) -> bool:
    table, _, last = key.rpartition(".")
    if table == "optimizers":
        return True
    return last in _NAMED_TABLES and table in ("", "train")


def laid_over(below: Any, value: Any, key: str) -> Any:
    """Merges two tables by key. A bare name, or another component's table, replaces the lower."""
    if _is_named_table(key):
        below = as_table(below)
    if not (isinstance(below, dict) and isinstance(value, dict)):
        return value
    old = _component_in(key, below) or _DEFAULT_NAMES.get(key)
    new = _component_in(key, value)
    if old and new and old != new:
        return value
    merged = dict(below)
    if key == "train":
        for name in value.keys() & RIVALS:
            merged.pop(RIVALS[name], None)
    for inner, item in value.items():
        merged[inner] = laid_over(below.get(inner), item, f"{key}.{inner}".lstrip("."))
    return merged


def _component_in(key: str, table: Table) -> Any:
    """Returns the name of the component that a table picks, if it picks one."""
    if key == "dataset" and isinstance(table.get("train"), str | list):
        return table.get("name", NAMED_SPLITS)
    return _is_named_table(key) and table.get("name")


def assign(document: Table, key: str, value: Any) -> None:
    """Sets a dotted key, and makes the tables on the way to it."""
    names = key.split(".")
    if not all(names) or len(names) > MAX_DEPTH:
        raise InputError(f"{key!r:.60} is not a key. Write one like train.epochs")
    table = document
    for parent in names[:-1]:
        inner = table.get(parent, {})
        if parent in _NAMED_TABLES or names[0] == "optimizers":
            inner = as_table(inner)
        if parent == "normalize" and isinstance(inner, bool):
            inner = {}
        if not isinstance(inner, dict):
            raise InputError(f"cannot set {key}: {parent} is not a table")
        table[parent] = inner
        table = inner
    table[names[-1]] = value
