"""Experiment files as JSON Schema, and options as rows of a table."""

from contextlib import suppress
from functools import partial
from typing import Any

from gpurun.components.registry import Registry
from gpurun.config import settings
from gpurun.config.part_tables import MAY_BE_CODE
from gpurun.contract.component import Options

Schema = dict[str, Any]

_CODE = {"type": "string", "pattern": ":", "description": "Python code, such as net.py:Net"}


def _schema_of(options: type[Options]) -> Schema:
    """Self-contained, and without null, which TOML lacks."""
    schema = options.model_json_schema()
    definitions = schema.pop("$defs", {})

    def tidy(node: Any, inside: tuple[str, ...] = ()) -> Any:
        if isinstance(node, list):
            return [tidy(item, inside) for item in node]
        if not isinstance(node, dict):
            return node
        if isinstance(reference := node.get("$ref"), str):
            name = reference.rpartition("/")[2]
            rest = {key: value for key, value in node.items() if key != "$ref"}
            return rest if name in inside else tidy(definitions[name] | rest, (*inside, name))
        node = {
            k: tidy(v, inside)
            for k, v in node.items()
            if v is not None and (k != "title" or isinstance(v, dict))
        }
        if choices := [choice for choice in node.pop("anyOf", ()) if choice.get("type") != "null"]:
            node = (choices[0] if len(choices) == 1 else {"anyOf": choices}) | node
        return node

    tidied: Schema = tidy(schema)
    tidied.pop("description", None)
    return tidied


def _table(options: type[Options], **more: Schema) -> Schema:
    schema = _schema_of(options)
    return schema | {"properties": more | schema.get("properties", {})}


def _named(kind: str, registry: Registry) -> Schema:
    """A name, or a table with a name and that component's options."""
    choices = _choices(kind, registry)
    name: Schema = {"enum": list(choices)}
    if kind in MAY_BE_CODE:
        name = {"anyOf": [name, _CODE]}
    common: Schema = {}
    if kind == "scheduler":
        common["warmup_steps"] = _schema_of(settings.Scheduling)["properties"]["warmup_steps"]
    cases = []
    for choice, options in choices.items():
        # One plugin's broken options must not cost the others theirs. `plugins --check` says why.
        with suppress(Exception):
            is_chosen = {"properties": {"name": {"const": choice}}, "required": ["name"]}
            cases.append({"if": is_chosen, "then": _table(options, name={}, **common)})
    required = [] if kind == "optimizer" else ["name"]
    table = {"type": "object", "properties": {"name": name, **common}, "required": required}
    return {"anyOf": [name, table | ({"allOf": cases} if cases else {})]}


def _choices(kind: str, registry: Registry) -> dict[str, type[Options]]:
    entries = registry.of_kind(kind)
    names = [entry.component.name for entry in entries]
    return {
        entry.full_name if names.count(name) > 1 else name: entry.component.options
        for name, entry in zip(names, entries, strict=True)
    } | {e.full_name: e.component.options for e in registry.displaced if e.kind == kind}


def experiment_schema(registry: Registry) -> Schema:
    named = partial(_named, registry=registry)
    backends = _choices("backend", registry)
    device: Schema = _table(settings.DeviceSettings) | {
        "additionalProperties": any(o.model_fields for o in backends.values())
    }
    device["properties"]["name"]["examples"] = ["auto", *backends]
    top = _table(
        settings.Top,
        trackers={"type": "array", "items": named("tracker")},
        callbacks={"type": "array", "items": named("callback")},
        model=named("model"),
        dataset=named("dataset"),
        preprocess=_table(settings.Preprocess),
        device={"anyOf": [{"type": "string"}, device]},
        train=_table(
            settings.Train,
            loss=named("loss"),
            objective=named("objective"),
            step_function=named("step_function"),
            sampler={"anyOf": [{"const": "balanced"}, named("sampler")]},
            metrics={"type": "array", "items": named("metric")},
        ),
        optimizer=named("optimizer"),
        optimizers={"type": "object", "additionalProperties": {"type": ["object", "string"]}},
        scheduler=named("scheduler"),
        sweep=_table(settings.Sweep) | {"additionalProperties": True},
    )
    return top | {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "gpurun experiment",
        "required": ["model", "dataset"],
    }


def describe_options(options: type[Options]) -> list[dict[str, Any]]:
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
    kind: str = field.get("format") or field.get("type", "any")
    return "table" if kind == "object" else kind
