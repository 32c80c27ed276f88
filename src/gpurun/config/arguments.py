"""The arguments of the user's code, whose types no Options class declares."""

import inspect
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpurun.config import literals, shapes
from gpurun.config.shapes import Shape
from gpurun.config.source import absolute, plain
from gpurun.contract.errors import InputError
from gpurun.usercode.live import is_live

_PATH_ARGUMENT = re.compile(r"(.*_)?(path|root|file|folder|dir)")


def located(name: str, value: Any, folder: Path) -> Any:
    """The value, made absolute if it is a path."""
    # A name like `name_or_path` or `repo_or_dir` takes a hub's id too.
    are_paths = [bool(_PATH_ARGUMENT.fullmatch(each)) for each in name.split("_or_")]
    if (
        not (isinstance(value, str) and value and any(are_paths))
        or "://" in value
        or is_live(value)
    ):
        return value
    # Path.exists raises on some text that is no path.
    exists = os.path.exists(folder / value)  # noqa: PTH110
    is_path = all(are_paths) or value.startswith((".", "~")) or exists
    return str(absolute(value, folder)) if is_path else value


def suggested_by(example: Any) -> Shape:
    """A word, such as "auto", often stands beside numbers or False. A quoted number is text."""
    is_word = isinstance(example, str) and not re.fullmatch(r"[\d.]+", example)
    return shapes.declared(bool | float | str) if is_word else shapes.like(example)


def read_argument(text: str, shape: Shape) -> Any:
    """`shape` is only evidence: the code may take other values too."""
    value = literals.parse_value(text)
    is_quoted = isinstance(value, str) and value != text
    if (is_quoted or isinstance(value, list | dict)) and not shapes.fits([], shape):
        return value
    try:
        return literals.read(text, shape)
    except InputError as error:
        if is_quoted:
            return value
        way_out = f" For text, write '\"{text:.60}\"'." if shapes.is_known(shape) else ""
        raise InputError(f"{error}{way_out}") from None


@dataclass(frozen=True)
class FlagArgument:
    """One from the command line, to be read again once the code's signature is known."""

    name: str
    text: str
    folder: Path
    written: Any
    """The file's value for it, if any."""

    def value(self, parameter: inspect.Parameter | None) -> Any:
        evidence = [suggested_by(self.written)]
        if parameter:
            declared = shapes.declared(parameter.annotation)
            evidence = [declared, *evidence, suggested_by(parameter.default)]
        shape = next(filter(shapes.is_known, evidence), shapes.ANYTHING)
        return located(self.name, plain(read_argument(self.text, shape)), self.folder)
