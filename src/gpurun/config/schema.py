"""Describes experiment files as JSON Schema, and a component's options as rows of a table."""

from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

from gpurun.components.registry import Registry
from gpurun.config import settings
from gpurun.config.part_tables import MAY_BE_CODE
from gpurun.config.parts import NamedSplits
from gpurun.contract.component import Options

Schema = dict[str, Any]

_CODE = {"type": "string", "pattern": ":", "description": "Python code, such as net.py:Net"}
_SPLIT = {"anyOf": [_CODE, {"type": "array", "items": _CODE}]}
_NAMED_SPLITS = {
    "type": "object",
    "properties": {
        "name": {"const": NamedSplits.NAME},
        **dict.fromkeys(NamedSplits.KEYS, _SPLIT),
    },
    "required": ["train"],
    "additionalProperties": False,
}


def experiment_schema(registry: Registry) -> Schema:
    """Returns the schema of an experiment file, with the options of every installed component."""
    part = partial(_part_schema, registry=registry)
    train = _table_schema(
        settings.Train,
        loss=part("loss"),
        objective=part("objective"),
        step_function=part("step_function"),
        sampler={"anyOf": [{"const": "balanced"}, part("sampler")]},
        metrics={"type": "array", "items": part("metric")},
    )
    top = _table_schema(
        settings.Top,
        trackers={"type": "array", "items": part("tracker")},
        callbacks={"type": "array", "items": part("callback")},
        model=part("model"),
        dataset={"anyOf": [part("dataset"), _NAMED_SPLITS]},
        preprocess=_table_schema(settings.Preprocess),
        device={"anyOf": [{"type": "string"}, _device_schema(registry)]},
        train=train,
        optimizer=part("optimizer"),
        optimizers={"type": "object", "additionalProperties": {"type": ["object", "string"]}},
        scheduler=part("scheduler"),
        sweep=_table_schema(settings.Sweep) | {"additionalProperties": True},
    )
    variant = top | {
        "properties": {key: {"$ref": f"#/properties/{key}"} for key in top["properties"]}
    }
    names = {"type": "array", "items": {"type": "string"}}
    top["properties"]["extends"] = {"anyOf": [{"type": "string"}, names]}
    top["properties"]["variants"] = {"type": "object", "additionalProperties": variant}
    return top | {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "gpurun experiment",
    }


def _device_schema(registry: Registry) -> Schema:
    backends = _options_by_name("backend", registry)
    schema = _table_schema(settings.DeviceSettings)
    schema["additionalProperties"] = any(options.model_fields for options in backends.values())
    schema["properties"]["name"]["examples"] = ["auto", *backends]
    return schema


def _part_schema(kind: str, registry: Registry) -> Schema:
    """Returns the schema of a name, or of a table with a name and that component's options."""
    choices = _options_by_name(kind, registry)
    name: Schema = {"enum": list(choices)}
    if kind in MAY_BE_CODE:
        name = {"anyOf": [name, _CODE]}
    common: Schema = {}
    if kind == "scheduler":
        common["warmup_steps"] = _schema_of(settings.Scheduling)["properties"]["warmup_steps"]
    table: Schema = {"type": "object", "properties": {"name": name, **common}}
    cases = []
    for choice, options in choices.items():
        # One plugin's broken options must not cost the others theirs. `plugins --check` says why.
        with suppress(Exception):
            is_chosen = {"properties": {"name": {"const": choice}}, "required": ["name"]}
            cases.append({"if": is_chosen, "then": _table_schema(options, name={}, **common)})
    if cases:
        table["allOf"] = cases
    return {"anyOf": [name, table]}


def _options_by_name(kind: str, registry: Registry) -> dict[str, type[Options]]:
    """Returns the options of each component of a kind, by the name that picks it."""
    entries = registry.of_kind(kind)
    counts = Counter(entry.component.name for entry in entries)
    found = {}
    for entry in entries:
        name = entry.component.name
        if counts[name] > 1:
            name = entry.full_name
        found[name] = entry.component.options
    for entry in registry.displaced:
        if entry.kind == kind:
            found[entry.full_name] = entry.component.options
    return found


def _table_schema(options: type[Options], **more_keys: Schema) -> Schema:
    schema = _schema_of(options)
    schema["properties"] = more_keys | schema.get("properties", {})
    return schema


def _schema_of(options: type[Options]) -> Schema:
    """Returns a schema that is self-contained, and without null, which TOML lacks."""
    schema = options.model_json_schema()
    definitions = schema.pop("$defs", {})
    tidied: Schema = _tidy(schema, definitions)
    tidied.pop("description", None)
    return tidied


def _tidy(node: Any, definitions: Schema, enclosing: tuple[str, ...] = ()) -> Any:
    """Puts definitions in the place of references, and drops titles and nulls.

    `enclosing` names the definitions around this node, since one may refer to itself.
    """
    if isinstance(node, list):
        return [_tidy(item, definitions, enclosing) for item in node]
    if not isinstance(node, dict):
        return node
    reference = node.get("$ref")
    if isinstance(reference, str):
        name = reference.rpartition("/")[2]
        rest = {key: value for key, value in node.items() if key != "$ref"}
        if name in enclosing:
            return rest
        return _tidy(definitions[name] | rest, definitions, (*enclosing, name))
    tidied = {}
    for key, value in node.items():
        # An option that is called "title" has a schema for its value.
        is_title = key == "title" and not isinstance(value, dict)
        if value is not None and not is_title:
            tidied[key] = _tidy(value, definitions, enclosing)
    choices = [choice for choice in tidied.pop("anyOf", ()) if choice.get("type") != "null"]
    if len(choices) == 1:
        return choices[0] | tidied
    if choices:
        return {"anyOf": choices} | tidied
    return tidied


def describe_options(options: type[Options]) -> list[dict[str, Any]]:
    """Returns a row for each option, with its type, its default and its help text."""
    schema = _schema_of(options)
    return [
        {
            "name": name,
            "type": _type_name(field),
            "required": name in schema.get("required", ()),
            "default": field.get("default"),
            "description": " ".join(field.get("description", "").split()),
        }
        for name, field in schema.get("properties", {}).items()
    ]


def _type_name(field: Schema) -> str:
    if "enum" in field:
        return " | ".join(map(str, field["enum"]))
    if "anyOf" in field:
        return " | ".join(dict.fromkeys(map(_type_name, field["anyOf"])))
    if field.get("type") == "array":
        item = field.get("items") or field.get("prefixItems", [{}])[0]
        return f"[{_type_name(item)}]"
    name: str = field.get("format") or field.get("type", "any")
    return "table" if name == "object" else name
