"""Reads text from the command line as a value of a given shape."""

import json
import math
import re
from typing import Any

import tomli

from gpurun.config import shapes
from gpurun.config.shapes import Shape
from gpurun.contract.errors import InputError

_TOKEN = re.compile(r"""(?<!\w)(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", re.DOTALL)
# With no leading zero, so that 0,01 and 1,024 never pass for two numbers.
_DECIMAL = re.compile(r"[+-]?((0|[1-9][0-9]*)\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_SWITCHES = {"yes": True, "on": True, "1": True, "no": False, "off": False, "0": False}
_KIND_NAMES = {"array": "list", "object": "table"}
_MAX_BRACKETS = 100


def parse_value(text: str) -> Any:
    """TOML, else a string. A date or `nan` is a string too: no key takes one."""
    try:
        (value,) = tomli.loads(f"value = {text}").values()
        json.dumps(value, allow_nan=False)
    except (ValueError, TypeError, RecursionError):
        return text
    return value


def split(text: str) -> list[str]:
    """At each comma outside brackets and quotes."""
    pieces, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if depth > _MAX_BRACKETS:
            raise InputError(f"is nested more than {_MAX_BRACKETS} deep")
        if token == "," and depth == 0:
            pieces.append("")
        else:
            pieces[-1] += token
    return [piece.strip() for piece in pieces]


def guess(text: str) -> Any:
    """A stand-in, until the key's shape is known."""
    try:
        return read(text, shapes.ANYTHING)
    except InputError:
        return text


def read(text: str, shape: Shape, is_item: bool = False) -> Any:
    """Bare words that do not fit are an error. Any other misfit is left to the key's own check."""
    kinds, value = shapes.kinds(shape), _scalar(text)
    if isinstance(value, int | float) and shapes.fits(value, shape):
        return value
    if shapes.fits({}, shape) and (pairs := _pairs(text)):
        return {key: read(item, shapes.of_key(shape, key)) for key, item in pairs}
    if shapes.fits([], shape) and (inner := _in_brackets(text)) is not None:
        return _items(inner, shape)
    if isinstance(value, dict) and shapes.fits(value, shape):
        return value
    if "any" in kinds:
        _refuse_ambiguous(text)
        return value
    if shapes.fits(word := value if isinstance(value, str) else text, shape):
        return word
    if "boolean" in kinds and text.lower() in _SWITCHES:
        return _SWITCHES[text.lower()]
    is_switch = isinstance(value, bool) and not shapes.fits(value, shapes.of_item(shape, 0))
    if "array" in kinds and not (is_item or is_switch):
        return _items(text, shape)
    if value == text and kinds and "string" not in kinds:
        raise InputError(_misfit(text, kinds))
    return value


def _scalar(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if _DECIMAL.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return parse_value(text)


def _in_brackets(text: str) -> str | None:
    is_list = re.fullmatch(r"\[.*\]", text, re.DOTALL) and len(split(text)) == 1
    return text[1:-1] if is_list or re.fullmatch(r"\([^()]*,[^()]*\)", text) else None


def _pieces(text: str) -> list[str]:
    *pieces, last = split(text)
    return [*pieces, last] if last else pieces


def _items(text: str, shape: Shape) -> list[Any]:
    if not all(pieces := _pieces(text)):
        raise InputError("an item of the list is empty")
    return [read(piece, shapes.of_item(shape, at), True) for at, piece in enumerate(pieces)]


def _pairs(text: str) -> list[tuple[str, str]]:
    """Empty unless this is an inline table with plain keys, each given once."""
    if not re.fullmatch(r"\{.*\}", text, re.DOTALL) or len(split(text)) > 1:
        return []
    found = [re.fullmatch(r"([\w-]+)\s*=\s*(.+)", each, re.DOTALL) for each in _pieces(text[1:-1])]
    pairs = {match[1]: match[2] for match in found if match}
    return list(pairs.items()) if len(pairs) == len(found) else []


def _refuse_ambiguous(text: str) -> None:
    as_text = f"For text, write '\"{text:.60}\"'."
    if re.fullmatch(r"[+-]?\.?\d[\d.eE+-]*(,\s*[+-]?\.?\d[\d.eE+-]*)+", text):
        raise InputError(
            "the key's type is not known, so the comma is ambiguous. Write a number with a "
            f"decimal point, or a list in brackets. {as_text}"
        )
    if text == "None":
        raise InputError(f"an experiment cannot hold None: leave the key out. {as_text}")


def _misfit(text: str, kinds: list[str]) -> str:
    wanted = " or ".join(_KIND_NAMES.get(kind, kind) for kind in kinds)
    problem = f'should be a valid {wanted}, not "{text:.60}".'
    if {"number", "integer"} & set(kinds) and re.search(r"^0\d|\d,\s*\d", text):
        return (
            f"{problem} A comma separates values: a number has a decimal point, and no leading 0."
        )
    return problem
