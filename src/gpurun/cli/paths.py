"""Expands `~` and wildcards in the arguments that are paths, where the shell does not.

click would do so on Windows for every argument, also for `--name "xor*"`.
"""

import glob
import os
from pathlib import Path
from typing import Any

import click

SHELL_EXPANDS = os.name != "nt"


def _with_home(word: str) -> str:
    if SHELL_EXPANDS:
        return word
    # Path.expanduser raises for an unknown user, and Excel's own files start with ~$.
    return os.path.expanduser(word)  # noqa: PTH111


def _matches(word: str) -> list[str]:
    """Returns the paths that fit a pattern, or else the word itself."""
    if SHELL_EXPANDS:
        return [word]
    # On Windows only * and ? are wildcards, and brackets are common in names.
    pattern = _with_home(word).replace("[", "[[]")
    found = glob.glob(pattern, recursive=True)  # noqa: PTH207
    return sorted(found) or [_with_home(word)]


def _only_match(word: str) -> str:
    found = _matches(word)
    if len(found) > 1:
        raise click.BadParameter(f"{word} fits {len(found)} paths. Name one, such as {found[0]}")
    return found[0]


def expand(
    context: click.Context, parameter: click.Parameter, value: str | tuple[str, ...] | None
) -> str | tuple[str, ...] | None:
    """Expands an argument whose words may be paths. It is a click callback."""
    if value is None:
        return None
    if isinstance(value, str):
        return _only_match(value)
    paths = []
    for word in value:
        paths += _matches(word)
    return tuple(paths)


class _FileToRead(click.Path):
    """A path that may be a pattern, if only one file fits it."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(_only_match(os.fspath(value)), param, ctx)


class FileToWrite(click.Path):
    """A path that may start with `~`, and is never a pattern."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(_with_home(os.fspath(value)), param, ctx)


INPUT = _FileToRead(path_type=Path, readable=False)
OUTPUT = FileToWrite(path_type=Path, readable=False)
