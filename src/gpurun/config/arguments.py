"""The arguments of the user's code, whose types no Options class declares."""

import functools
import inspect
import operator
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic

from gpurun.config import literals
from gpurun.config.literals import KeyType
from gpurun.config.source import absolute, plain
from gpurun.contract.errors import InputError
from gpurun.usercode.live import is_live

_PATH_ARGUMENT = re.compile(r"(.*_)?(path|root|file|folder|dir)")


def absolute_if_path(name: str, value: Any, folder: Path) -> Any:
    """Returns the value, made absolute if the argument's name says that it is a path."""
    if not isinstance(value, str) or not value or "://" in value or is_live(value):
        return value
    # A name like `name_or_path` or `repo_or_dir` takes a hub's id too.
    are_paths = [bool(_PATH_ARGUMENT.fullmatch(each)) for each in name.split("_or_")]
    if not any(are_paths):
        return value
    # Path.exists raises on some text that is no path.
    exists = os.path.exists(folder / value)  # noqa: PTH110
    if all(are_paths) or value.startswith((".", "~")) or exists:
        return str(absolute(value, folder))
    return value


def type_suggested_by(example: Any) -> KeyType:
    """Returns the type that an argument seems to have, from its default or the file's value.

    A word, such as "auto", often stands beside numbers or False. A quoted number is text.
    """
    is_word = isinstance(example, str) and not re.fullmatch(r"[\d.]+", example)
    if is_word:
        return KeyType.of(bool | float | str)
    return KeyType.of(_annotation_like(example))


def _annotation_like(example: Any) -> Any:
    if type(example) in (list, tuple):
        item_types = [_annotation_like(item) for item in example] or [Any]
        item_type = functools.reduce(operator.or_, item_types)
        return list[item_type]  # type: ignore[valid-type]
    annotations: dict[type, Any] = {bool: bool, int: float, float: float, str: str, dict: dict}
    return annotations.get(type(example), Any)


def _annotated_type(parameter: inspect.Parameter) -> KeyType:
    """Returns the parameter's declared type, unless no file could hold it, as with a Callable."""
    try:
        adapter = pydantic.TypeAdapter(parameter.annotation)
        adapter.json_schema()
    except Exception:
        # An annotation is not ours, and may fail in any way.
        return literals.ANYTHING
    return KeyType(adapter)


def read_argument(text: str, likely_type: KeyType) -> Any:
    """Reads a flag's text. The type is only evidence: the code may take other values too."""
    value = literals.parse_value(text)
    is_quoted = isinstance(value, str) and value != text
    is_explicit = is_quoted or isinstance(value, list | dict)
    if is_explicit and not likely_type.takes_a_list():
        return value
    try:
        return literals.read(text, likely_type)
    except InputError as error:
        if is_quoted:
            return value
        if likely_type.takes_anything():
            raise
        raise InputError(f"{error} {literals.how_to_quote(text)}") from None


@dataclass(frozen=True)
class FlagArgument:
    """An argument from the command line, to be read again once the code's signature is known."""

    name: str
    text: str
    folder: Path
    value_in_file: Any

    def value(self, parameter: inspect.Parameter | None) -> Any:
        value = read_argument(self.text, self._likely_type(parameter))
        return absolute_if_path(self.name, plain(value), self.folder)

    def _likely_type(self, parameter: inspect.Parameter | None) -> KeyType:
        """Goes by the annotation, then by the file's value, then by the default."""
        evidence = [type_suggested_by(self.value_in_file)]
        if parameter:
            evidence.insert(0, _annotated_type(parameter))
            evidence.append(type_suggested_by(parameter.default))
        for key_type in evidence:
            if not key_type.takes_anything():
                return key_type
        return literals.ANYTHING
