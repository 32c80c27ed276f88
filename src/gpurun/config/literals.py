"""Reads text from the command line as a value of its key's type.

The text has a few possible readings: `1` may be a number, a text, true or a list of one item.
Each is offered to pydantic in turn, and the first that the type takes is the value.
"""

import json
import math
import re
from dataclasses import dataclass, replace
from typing import Any

import pydantic
import tomli

from gpurun.contract.errors import InputError

# A quoted text, or else one character.
_TOKEN = re.compile(r"""(?<!\w)(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", re.DOTALL)
# With no leading zero, so that 0,01 and 1,024 never pass for two numbers.
_DECIMAL = re.compile(r"[+-]?((0|[1-9][0-9]*)\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_NUMBERS_WITH_COMMAS = re.compile(r"[+-]?\.?\d[\d.eE+-]*(,\s*[+-]?\.?\d[\d.eE+-]*)+")
_SWITCHES = {"yes": True, "on": True, "1": True, "no": False, "off": False, "0": False}
_MAX_BRACKETS = 100
# A tuple's items differ in type. Later ones are read like this one, so a long list reads quickly.
_LAST_TYPED_INDEX = 15

# The errors by which pydantic refuses a value's type, and what each calls for.
_WANTED_TYPES = {
    "bool_type": "boolean",
    "int_type": "integer",
    "float_type": "number",
    "string_type": "string",
    "path_type": "string",
    "list_type": "list",
    "tuple_type": "list",
    "set_type": "list",
    "frozen_set_type": "list",
    "dict_type": "table",
    "model_type": "table",
    "dataclass_type": "table",
}
# The errors that a value of the right type gets for its size or its form.
_OUT_OF_BOUNDS = re.compile(r"(greater|less)_than.*|multiple_of|.*too_(short|long)|.*_mismatch")

_Path = tuple[str | int, ...]


@dataclass(frozen=True)
class KeyType:
    """The type of one key, which is found out by validating values for that key alone."""

    adapter: pydantic.TypeAdapter[Any] | None = None
    """For the table or the list that holds the key. None takes anything."""
    path: _Path = ()
    """The names and indices that lead to the key."""

    @classmethod
    def of(cls, annotation: Any) -> "KeyType":
        try:
            return cls(pydantic.TypeAdapter(annotation))
        except Exception:
            # Such as a Tensor. An annotation is not ours, and may fail in any way.
            return cls()

    def inside(self, *path: str | int) -> "KeyType":
        """Returns the type of an entry of this table or list."""
        return replace(self, path=(*self.path, *path))

    def takes(self, value: Any) -> bool:
        """Whether the value has this type. It may yet be out of bounds."""
        errors = self.error_types(value)
        return not errors or any(map(_OUT_OF_BOUNDS.fullmatch, errors))

    def takes_a_list(self) -> bool:
        return self._looks_inside([None], entry=0)

    def takes_a_table(self) -> bool:
        return self._looks_inside({"": None}, entry="")

    def takes_anything(self) -> bool:
        return not any(self._errors(sample) for sample in ([None], {"": None}, 0.5, ""))

    def error_types(self, value: Any) -> list[str]:
        return [error_type for error_type, _ in self._errors(value)]

    def _looks_inside(self, container: Any, entry: str | int) -> bool:
        """Whether pydantic takes the container, or at least gets as far as its entry."""
        errors = self._errors(container)
        entry_path = (*self.path, entry)
        return not errors or any(_leads_through(place, entry_path) for _, place in errors)

    def _errors(self, value: Any) -> list[tuple[str, _Path]]:
        """Returns the type and the place of each error that the value gets at this key."""
        if self.adapter is None:
            return []
        try:
            self.adapter.validate_json(json.dumps(_placed_at(self.path, value)), strict=True)
        except pydantic.ValidationError as failure:
            errors = [(error["type"], error["loc"]) for error in failure.errors()]
        except Exception:
            # A plugin's validator need not expect such a value, and may fail in any way.
            return [("value_error", self.path)]
        else:
            return []
        # The table's other keys are missing, which is no matter. An unknown key on the way is.
        return [
            (error_type, place)
            for error_type, place in errors
            if error_type == "extra_forbidden" or _leads_through(place, self.path)
        ]


ANYTHING = KeyType()


def _placed_at(path: _Path, value: Any) -> Any:
    """Returns the tables and lists that have the value at this path."""
    # A list's earlier items are copies of the value, so that one side of a union can take them
    # all. Further out they are None, or the size would multiply with each level.
    earlier_item = value
    for step in reversed(path):
        if isinstance(step, int):
            earlier_items = [earlier_item] * step
            value = [*earlier_items, value]
        else:
            value = {step: value}
        earlier_item = None
    return value


def _leads_through(place: _Path, path: _Path) -> bool:
    """Whether an error's place has the path's steps in order. A union puts labels between them."""
    steps = iter(place)
    return all(step in steps for step in path)


def read(text: str, key_type: KeyType, is_item: bool = False) -> Any:
    """Returns the reading of the text that the key's type takes.

    A bare word that does not fit is an error. Any other misfit is left to the key's own check.
    """
    value = _by_its_look(text)
    pairs = _inline_table(text)
    if pairs and key_type.takes_a_table():
        return {name: read(item, key_type.inside(name)) for name, item in pairs.items()}
    if isinstance(value, dict) and key_type.takes_a_table():
        return value
    inner = _inside_brackets(text)
    if inner is not None and key_type.takes_a_list():
        return _read_list(inner, key_type)
    if key_type.takes_anything():
        _refuse_ambiguous(text)
        return value
    readings = _single_readings(text, value)
    for reading in readings:
        if key_type.takes(reading):
            return reading
    if not is_item and key_type.takes_a_list():
        # `false` may turn a list off.
        is_switch = isinstance(value, bool) and not key_type.inside(0).takes(value)
        if not is_switch:
            return _read_list(text, key_type)
    return _nearest_reading(text, readings, key_type)


def read_choices(text: str, key_type: KeyType) -> Any:
    """Reads a key of [sweep]: a list of values of the varied key's type, or a range."""
    if _inline_table(text) or isinstance(parse_value(text), dict):
        return read(text, ANYTHING)
    inner = _inside_brackets(text)
    if inner is not None:
        text = inner
    return [read(item, key_type, is_item=True) for item in _list_items(text)]


def guess(text: str) -> Any:
    """Returns a stand-in for the value, until the key's type is known."""
    try:
        return read(text, ANYTHING)
    except InputError:
        return text


def parse_value(text: str) -> Any:
    """Reads TOML, or else returns the text. So it does for a date or `nan`: no key takes one."""
    try:
        (value,) = tomli.loads(f"value = {text}").values()
        json.dumps(value, allow_nan=False)
    except (ValueError, TypeError, RecursionError):
        return text
    return value


def _by_its_look(text: str) -> Any:
    """Reads TOML, but also `True` and `.5` as Python writes them."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if _DECIMAL.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return parse_value(text)


def _single_readings(text: str, value: Any) -> list[Any]:
    """Returns what the text may mean as one value, the likeliest first."""
    readings = [value]
    if not isinstance(value, str):
        readings.append(text)
    if text.lower() in _SWITCHES:
        readings.append(_SWITCHES[text.lower()])
    return readings


def _read_list(text: str, key_type: KeyType) -> list[Any]:
    values = []
    for index, item in enumerate(_list_items(text)):
        item_type = key_type.inside(min(index, _LAST_TYPED_INDEX))
        values.append(read(item, item_type, is_item=True))
    return values


def _nearest_reading(text: str, readings: list[Any], key_type: KeyType) -> Any:
    """Returns the reading that the key's own check should refuse, where none was taken."""
    for reading in readings:
        errors = key_type.error_types(reading)
        if not all(error in _WANTED_TYPES for error in errors):
            return reading
    value = readings[0]
    if value != text:
        return value
    wanted = list(dict.fromkeys(_WANTED_TYPES[error] for error in key_type.error_types(text)))
    problem = f'should be a valid {" or ".join(wanted)}, not "{text:.60}".'
    wants_a_number = "number" in wanted or "integer" in wanted
    if wants_a_number and re.search(r"^0\d|\d,\s*\d", text):
        problem += " A comma separates values: a number has a decimal point, and no leading 0."
    raise InputError(problem)


def _refuse_ambiguous(text: str) -> None:
    if _NUMBERS_WITH_COMMAS.fullmatch(text):
        raise InputError(
            "the key's type is not known, so the comma is ambiguous. Write a number with a "
            f"decimal point, or a list in brackets. {how_to_quote(text)}"
        )
    if text == "None":
        raise InputError(f"an experiment cannot hold None: leave the key out. {how_to_quote(text)}")


def how_to_quote(text: str) -> str:
    return f"For text, write '\"{text:.60}\"'."


def split(text: str) -> list[str]:
    """Splits the text at each comma outside brackets and quotes."""
    pieces = [""]
    depth = 0
    for token in _TOKEN.findall(text):
        if token in ("[", "{"):
            depth += 1
        elif token in ("]", "}"):
            depth -= 1
        if depth > _MAX_BRACKETS:
            raise InputError(f"is nested more than {_MAX_BRACKETS} deep")
        if token == "," and depth == 0:
            pieces.append("")
        else:
            pieces[-1] += token
    return [piece.strip() for piece in pieces]


def _split_allowing_last_comma(text: str) -> list[str]:
    pieces = split(text)
    if not pieces[-1]:
        pieces.pop()
    return pieces


def _list_items(text: str) -> list[str]:
    items = _split_allowing_last_comma(text)
    if not all(items):
        raise InputError("an item of the list is empty")
    return items


def _inside_brackets(text: str) -> str | None:
    """Returns `a, b` for `[a, b]` or `(a, b)`, and None for anything else."""
    is_list = re.fullmatch(r"\[.*\]", text, re.DOTALL) and len(split(text)) == 1
    is_tuple = re.fullmatch(r"\([^()]*,[^()]*\)", text)
    if is_list or is_tuple:
        return text[1:-1]
    return None


def _inline_table(text: str) -> dict[str, str]:
    """Returns the texts of `{a=1, b=2}` by key. Empty unless each key is plain and given once."""
    if not re.fullmatch(r"\{.*\}", text, re.DOTALL) or len(split(text)) > 1:
        return {}
    pairs: dict[str, str] = {}
    for piece in _split_allowing_last_comma(text[1:-1]):
        match = re.fullmatch(r"([\w-]+)\s*=\s*(.+)", piece, re.DOTALL)
        if not match or match[1] in pairs:
            return {}
        pairs[match[1]] = match[2]
    return pairs
