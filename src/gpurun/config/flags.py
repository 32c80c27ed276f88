"""Finds the type of each key that --set, --vary or --contenders gives, and reads its value."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from gpurun.components.registry import Registry
from gpurun.config import literals, settings
from gpurun.config.arguments import read_argument, type_suggested_by
from gpurun.config.layers import DEFAULT_OPTIMIZER, Table, flatten, is_within, lookup
from gpurun.config.literals import KeyType
from gpurun.config.parts import is_code
from gpurun.config.source import Flag, Source, plain, split_assignment
from gpurun.contract.component import Options
from gpurun.contract.errors import InputError
from gpurun.contract.images import Resize

# The tables whose `name` picks a component, and its kind.
_KIND_BY_TABLE = {
    "model": "model",
    "dataset": "dataset",
    "optimizer": "optimizer",
    "scheduler": "scheduler",
    "device": "backend",
    "train.loss": "loss",
    "train.objective": "objective",
    "train.step_function": "step_function",
    "train.sampler": "sampler",
}
# The keys that such a table has beside its component's options.
_COMMON_KEYS: dict[str, type[Options]] = {
    "device": settings.DeviceSettings,
    "scheduler": settings.Scheduling,
}
_LIST_OF_PARTS = list[str | dict[str, Any]]
# The core's keys. Each has the first of these types that it lies within.
_CORE_TYPES: dict[str, Any] = {
    "trackers": _LIST_OF_PARTS,
    "callbacks": _LIST_OF_PARTS,
    "train.metrics": _LIST_OF_PARTS,
    "preprocess.normalize": bool | settings.Normalize,
    "preprocess.resize": bool | int | list[int] | Resize,
    "preprocess": settings.Preprocess,
    "train": settings.Train,
    "sweep": settings.Sweep,
}
_CLASS_WEIGHTS = Literal["balanced"] | list[float]
_JUST_INSIDE = 1e-9
_SWEEP_KEYS = settings.Sweep.model_fields


def read_flags(source: Source, registry: Registry) -> tuple[Source, dict[str, str]]:
    """Returns the source with its flags' values typed, and by key why some could not be.

    Those are read as TOML and left to the key's own check, which reports all problems at once.
    """
    reader = _FlagReader(source, registry)
    overrides = []
    misread = {}
    for override in source.overrides:
        key = override.key
        value = override.value
        if override.text is not None:
            try:
                value = reader.read(key, override.text)
            except InputError as error:
                if not reader.is_checked_later(key):
                    raise error.at(override.flag) from None
                value = literals.parse_value(override.text)
                misread[key] = str(error)
        overrides.append(replace(override, value=plain(value, key)))
    return replace(source, overrides=tuple(overrides)), misread


def read_alternatives(
    source: Source, registry: Registry, flags: Iterable[tuple[str, str]]
) -> tuple[Source, list[tuple[str, list[Any]]]]:
    """Reads each (flag, "KEY=A,B") into its key and values.

    The source that comes back with them knows how each value was typed.
    """
    given = [_split_alternatives(flag, assignment) for flag, assignment in flags]
    first_setting = _with_first_names(source, given)
    reader = _FlagReader(first_setting, registry)
    varied = {}
    alternatives = []
    for key, choices in given:
        values = []
        texts = {}
        for choice in choices:
            value = reader.read_alternative(key, choice.text)
            values.append(value)
            texts[json.dumps(value)] = choice.text
        varied[key] = {"flag": choices[0].shown, "texts": texts}
        alternatives.append((key, values))
    typed, _ = read_flags(first_setting, registry)
    overrides = typed.overrides[: len(source.overrides)]
    return replace(source, overrides=overrides, varied=varied), alternatives


def typed_range(source: Source, registry: Registry, key: str, ends: Table) -> Table:
    """Returns a range with floats for its ends, if its key takes fractions.

    An end that the key's bounds just exclude, as 1 is for a dropout, moves inside them.
    """
    key_type = _FlagReader(source, registry).float_type(key)
    if not key_type:
        return ends
    typed = dict(ends)
    for name, other in (("low", "high"), ("high", "low")):
        end = float(ends[name])
        inside = end + (ends[other] - end) * _JUST_INSIDE
        is_excluded = key_type.error_types(end) and not key_type.error_types(inside)
        typed[name] = inside if is_excluded else end
    return typed


def _split_alternatives(flag: str, assignment: str) -> tuple[str, list[Flag]]:
    key, values = split_assignment(assignment, flag)
    texts = literals.split(values)
    if not all(texts):
        raise InputError("a value is empty. Write KEY=A,B").at(f"{flag} {assignment}")
    return key, [Flag(f"{flag} {key}={values:.200}", text) for text in texts]


def _with_first_names(source: Source, given: list[tuple[str, list[Flag]]]) -> Source:
    """Gives each varied name its first value: that picks the component, and so its keys' types."""
    firsts = {}
    table = source.merged().get("sweep")
    if isinstance(table, dict):
        for key, values in flatten(table).items():
            if values and isinstance(values, list):
                firsts[key] = values[0]
    for key, choices in given:
        firsts[key] = choices[0]
    names = {key: firsts[key] for key in firsts if key.removesuffix(".name") in _KIND_BY_TABLE}
    for key, name in names.items():
        source = source.overridden({key: name})
    return source


class _FlagReader:
    """Reads flags' texts by the types that their keys have in one experiment."""

    def __init__(self, source: Source, registry: Registry) -> None:
        self._source = source
        self._registry = registry

    def read(self, key: str, text: str) -> Any:
        varied_key = _varied_key(key)
        if varied_key:
            return literals.read_choices(text, self._type_of(varied_key))
        if self._code_table_of(key):
            return read_argument(text, self._type_of(key))
        return literals.read(text, self._type_of(key))

    def read_alternative(self, key: str, text: str) -> Any:
        """Reads one value of --vary, which may be a range."""
        value = literals.guess(text)
        is_range = isinstance(value, dict) and ("low" in value or "high" in value)
        if not is_range:
            # Resolving the setting reads the text again, and says what is wrong with it.
            with suppress(InputError):
                value = self.read(key, text)
        return plain(value, key)

    def float_type(self, key: str) -> KeyType | None:
        """Returns the key's type if that is a float. The user's code goes by the file's value."""
        key_type = self._type_of(key)
        if self._code_table_of(key):
            is_float = isinstance(lookup(self._source.document, key), float)
        else:
            is_float = key_type.takes(0.5) and not key_type.takes_anything()
        return key_type if is_float else None

    def is_checked_later(self, key: str) -> bool:
        """Whether a later check would notice that this key's text could not be read."""
        if key in _KIND_BY_TABLE or key.startswith("sweep."):
            return False
        is_typed = not self._type_of(key).takes_anything()
        code_table = self._code_table_of(key)
        if not code_table:
            return is_typed
        # What the file gives no evidence for, the code's signature may settle.
        is_an_argument = key.rpartition(".")[0] == code_table
        return is_an_argument and not is_typed

    def _type_of(self, key: str) -> KeyType:
        if self._code_table_of(key):
            return type_suggested_by(lookup(self._source.document, key))
        if _is_a_name(key):
            return KeyType.of(str)
        table = _named_table_of(key)
        if table:
            return self._type_in_named_table(table, key)
        if key.startswith("sweep.") and key.removeprefix("sweep.") not in _SWEEP_KEYS:
            return literals.ANYTHING
        for table, annotation in _CORE_TYPES.items():
            if is_within(key, table):
                return KeyType.of(annotation).inside(*_path_from(table, key))
        return KeyType.of(settings.Top).inside(*key.split("."))

    def _type_in_named_table(self, table: str, key: str) -> KeyType:
        name = self._name_in(table)
        path = _path_from(table, key)
        common = _COMMON_KEYS.get(table)
        if path and common and path[0] in common.model_fields:
            return KeyType.of(common).inside(*path)
        entries = self._registry.named(name, _KIND_BY_TABLE.get(table, "optimizer"))
        options: Any = Options
        if is_code(name):
            options = dict
        elif entries:
            options = entries[0].component.options
        if not path:
            return KeyType.of(str | options)
        key_type = KeyType.of(options).inside(*path)
        if key == "train.loss.class_weights" and key_type.takes_anything():
            return KeyType.of(_CLASS_WEIGHTS)
        return key_type

    def _name_in(self, table: str) -> str:
        """Returns the name that picks the table's component, or "" if there is none."""
        name = lookup(self._source.merged(), table)
        if isinstance(name, dict):
            name = name.get("name")
        if isinstance(name, str):
            if table == "device":
                return name.partition(":")[0]
            return name
        if table.startswith("optimizers."):
            return self._name_in("optimizer")
        if table == "optimizer":
            return DEFAULT_OPTIMIZER
        return ""

    def _code_table_of(self, key: str) -> str | None:
        """Returns the table that names the user's code, if the key is among its arguments."""
        if key.removeprefix("scheduler.") in settings.Scheduling.model_fields:
            return None
        table = _named_table_of(key)
        if table and key != table and is_code(self._name_in(table)):
            return table
        return None


def _varied_key(key: str) -> str | None:
    """Returns optimizer.lr for sweep.optimizer.lr. None for the sweep's own keys and a range's."""
    table, _, inner = key.partition(".")
    if table != "sweep" or not inner or inner in _SWEEP_KEYS:
        return None
    if inner.endswith((".low", ".high", ".log")) or inner.startswith("sweep."):
        return None
    return inner


def _is_a_name(key: str) -> bool:
    """Whether the key is the `name` that picks a component."""
    table, _, last = key.rpartition(".")
    return last == "name" and (table in _KIND_BY_TABLE or is_within(table, "optimizers"))


def _named_table_of(key: str) -> str | None:
    """Returns the named table that this key is, or is an option of."""
    if _is_a_name(key):
        return None
    if key.startswith("optimizers."):
        table = key.rpartition(".")[0]
        return key if table == "optimizers" else table
    for table in _KIND_BY_TABLE:
        if is_within(key, table):
            return table
    return None


def _path_from(table: str, key: str) -> list[str]:
    return [name for name in key.removeprefix(table).split(".") if name]
