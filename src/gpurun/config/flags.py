"""Reads the values of --set, --vary and --contenders by their keys' types."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from gpurun.components.registry import Registry
from gpurun.config import literals, settings, shapes
from gpurun.config.arguments import read_argument, suggested_by
from gpurun.config.parts import is_code
from gpurun.config.shapes import Shape
from gpurun.config.source import (
    Flag,
    Source,
    flatten,
    is_within,
    lookup,
    plain,
    split_assignment,
)
from gpurun.contract.errors import InputError
from gpurun.contract.images import Resize

DEFAULT_OPTIMIZER = "adam"

# The tables whose `name` picks a component, and its kind.
_NAMED = {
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
# A key has the first of these that it lies within.
_CORE: dict[str, Any] = {
    **dict.fromkeys(("trackers", "callbacks", "train.metrics"), list[str | dict[str, Any]]),
    **{f"{key}.name": str for key in _NAMED},
    "preprocess.normalize": bool | settings.Normalize,
    "preprocess.resize": bool | int | list[int] | Resize,
    "preprocess": settings.Preprocess,
    "train": settings.Train,
    "sweep": settings.Sweep,
}
_CLASS_WEIGHTS = Literal["balanced"] | list[float]
_RANGE = {"type": "object"}


def read_flags(source: Source, registry: Registry) -> tuple[Source, dict[str, str]]:
    """The source with its flags' values typed, and by key why some could not be.

    Those stay as they are, since a plugin's validator may take more than its type says.
    """
    overrides, misread = [], {}
    for override in source.overrides:
        key, value = override.key, override.value
        if override.text is not None:
            try:
                value = _read(key, override.text, source, registry)
            except InputError as error:
                if _lacks_a_later_check(key, source, registry):
                    raise InputError(f"{override.flag}: {error}") from None
                value, misread[key] = literals.parse_value(override.text), str(error)
        overrides.append(replace(override, value=plain(value, key)))
    return replace(source, overrides=tuple(overrides)), misread


def read_alternatives(
    source: Source, registry: Registry, flags: Iterable[tuple[str, str]]
) -> tuple[Source, list[tuple[str, list[Any]]]]:
    """The key and values of each (flag, "KEY=A,B"), and a source that knows how they were typed."""
    given = [_alternatives(flag, assignment) for flag, assignment in flags]
    # A varied name picks the component, and so the types of the other keys.
    table = source.merged().get("sweep")
    listed = flatten(table) if isinstance(table, dict) else {}
    firsts = {key: each[0] for key, each in listed.items() if each and isinstance(each, list)}
    firsts |= {key: texts[0] for key, texts in given}
    first = source.overridden(
        {k: v for k, v in firsts.items() if k.removesuffix(".name") in _NAMED}
    )
    varied, found = {}, []
    for key, choices in given:
        values = [_alternative(key, choice.text, first, registry) for choice in choices]
        texts = {json.dumps(v): choice.text for v, choice in zip(values, choices, strict=True)}
        varied[key] = {"flag": choices[0].shown, "texts": texts}
        found.append((key, values))
    typed = read_flags(first, registry)[0].overrides[: len(source.overrides)]
    return replace(source, overrides=typed, varied=varied), found


def _alternatives(flag: str, assignment: str) -> tuple[str, list[Flag]]:
    key, values = split_assignment(assignment, flag)
    if not all(texts := literals.split(values)):
        raise InputError(f"{flag} {assignment}: a value is empty. Write KEY=A,B")
    return key, [Flag(f"{flag} {key}={values:.200}", text) for text in texts]


def _alternative(key: str, text: str, source: Source, registry: Registry) -> Any:
    value = literals.guess(text)
    if not (isinstance(value, dict) and value.keys() & {"low", "high"}):
        # Resolving the setting reads the text again, and says what is wrong with it.
        with suppress(InputError):
            value = _read(key, text, source, registry)
    return plain(value, key)


def _read(key: str, text: str, source: Source, registry: Registry) -> Any:
    read = read_argument if _code_table(key, source) else literals.read
    return read(text, _shape(key, source, registry))


def _lacks_a_later_check(key: str, source: Source, registry: Registry) -> bool:
    is_known, table = shapes.is_known(_shape(key, source, registry)), _code_table(key, source)
    if table:
        # What the file gives no evidence for, the code's signature may settle.
        return is_known or key.rpartition(".")[0] != table
    return not is_known or key in _NAMED or key.startswith("sweep.")


def _table_of(key: str) -> str | None:
    """The named table that this key is, or is an option of."""
    if key.startswith("optimizers."):
        owner, _, last = key.rpartition(".")
        return key if owner == "optimizers" else None if last == "name" else owner
    return next((t for t in _NAMED if is_within(key, t) and key != f"{t}.name"), None)


def _name_in(table: str, source: Source) -> str:
    value = lookup(source.merged(), table)
    name = value.get("name") if isinstance(value, dict) else value
    if not isinstance(name, str) and table.startswith("optimizers."):
        return _name_in("optimizer", source)
    if not isinstance(name, str):
        return DEFAULT_OPTIMIZER if table == "optimizer" else ""
    return name.partition(":")[0] if table == "device" else name


def _code_table(key: str, source: Source) -> str | None:
    if key.removeprefix("scheduler.") in settings.Scheduling.model_fields:
        return None
    table = _table_of(key)
    return table if table and key != table and is_code(_name_in(table, source)) else None


def _shape(key: str, source: Source, registry: Registry) -> Shape:
    if _code_table(key, source):
        return suggested_by(lookup(source.document, key))
    if key.startswith("optimizers.") and key.endswith(".name"):
        return shapes.declared(str)
    if table := _table_of(key):
        whole = _named_shape(table, _name_in(table, source), registry)
        shape = shapes.of_key(whole, key.removeprefix(table))
        is_weights = key == "train.loss.class_weights" and not shapes.is_known(shape)
        return shapes.declared(_CLASS_WEIGHTS) if is_weights else shape
    table, _, inner = key.partition(".")
    if table == "sweep" and inner and inner not in settings.Sweep.model_fields:
        if inner.endswith((".low", ".high", ".log")) or inner.startswith("sweep."):
            return shapes.ANYTHING
        return shapes.either({"type": "array", "items": _shape(inner, source, registry)}, _RANGE)
    table = next((each for each in _CORE if is_within(key, each)), "")
    return shapes.of_key(shapes.declared(_CORE.get(table, settings.Top)), key.removeprefix(table))


def _named_shape(table: str, name: str, registry: Registry) -> Shape:
    choices = [shapes.declared(str)]
    if table == "device":
        choices.append(shapes.declared(settings.DeviceSettings))
    if table == "scheduler":
        choices.append(shapes.declared(settings.Scheduling))
    if is_code(name):
        choices.append(shapes.declared(dict))
    kind = _NAMED.get(table, "optimizer")
    choices += [shapes.declared(e.component.options) for e in registry.named(name, kind)]
    return shapes.either(*choices, {"type": "object", "additionalProperties": False})
