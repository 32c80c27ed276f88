"""What a key can hold, as JSON Schema: pydantic gives one for any annotation."""

from collections.abc import Iterator
from typing import Any

import pydantic

Shape = dict[str, Any]

ANYTHING: Shape = {}
_KINDS = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    tuple: "array",
    dict: "object",
}


def either(*shapes: Shape) -> Shape:
    return {"anyOf": shapes}


def declared(annotation: Any) -> Shape:
    try:
        shape = pydantic.TypeAdapter(annotation).json_schema()
    except Exception:
        # Such as a Tensor. An annotation is not ours, and may fail in any way.
        return ANYTHING
    for node in list(_nodes(shape)):
        if isinstance(reference := node.get("$ref"), str):
            node |= either(shape["$defs"][reference.rpartition("/")[2]])
    return shape


def _nodes(node: Any) -> Iterator[Shape]:
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    for inner in node if isinstance(node, list) else ():
        yield from _nodes(inner)


def like(example: Any) -> Shape:
    kind = _KINDS.get(type(example))
    if kind == "array":
        return {"type": kind, "items": either(*map(like, example)) if example else ANYTHING}
    if kind == "object":
        return {"type": kind, "properties": {key: like(item) for key, item in example.items()}}
    return {"type": "number" if kind == "integer" else kind} if kind else ANYTHING


def _choices(shape: Shape) -> list[Shape]:
    if (inner := shape.get("anyOf", shape.get("oneOf"))) is not None:
        return [choice for each in inner for choice in _choices(each)]
    if "enum" in shape:
        return [
            {"type": _KINDS.get(type(value), "null"), "const": value} for value in shape["enum"]
        ]
    return [shape]


def kinds(shape: Shape) -> list[str]:
    """Empty for a key that does not exist."""
    found = (str(choice.get("type", "any")) for choice in _choices(shape))
    return [kind for kind in dict.fromkeys(found) if kind != "null"]


def is_known(shape: Shape) -> bool:
    return "any" not in kinds(shape)


def fits(value: Any, shape: Shape) -> bool:
    wanted = (_KINDS[type(value)], "number" if type(value) is int else "any", "any")
    return any(
        choice.get("type", "any") in wanted and choice.get("const", value) == value
        for choice in _choices(shape)
    )


def of_key(shape: Shape, key: str) -> Shape:
    for name in filter(None, key.split(".")):
        tables = (each for each in _choices(shape) if each.get("type", "object") == "object")
        found = (
            t.get("properties", {}).get(name, t.get("additionalProperties", True)) for t in tables
        )
        shape = either(*(ANYTHING if each is True else each for each in found if each is not False))
    return shape


def of_item(shape: Shape, index: int) -> Shape:
    lists = (each for each in _choices(shape) if each.get("type", "array") == "array")
    found = ([*each.get("prefixItems", ())[index:], each.get("items", ANYTHING)] for each in lists)
    return either(*(first for first, *_ in found))
