"""Reads TOML as people save and type it, explains its syntax errors, and writes single keys."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli

from gpurun.contract.errors import InputError, suggest
from gpurun.contract.text import decode_text

MAX_FILE_BYTES = 1 << 20
PATH_HINT = "A backslash in double quotes starts an escape: put a Windows path in 'single quotes'."
_SPACE_HINT = "The line holds a no-break or other special space: type it again with plain spaces."


def read_text(path: Path) -> tuple[str, str]:
    """Returns the file's text with plain line ends, and the encoding that it was in."""
    content = _read_bytes(path)
    try:
        text, encoding = decode_text(content)
    except InputError as error:
        error.at(str(path))
        raise
    assert encoding
    return re.sub("\r\n?", "\n", text), encoding


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        advice = "`gpurun new experiment` writes one."
        neighbours = [str(other) for other in path.parent.glob("*.toml")]
        if neighbours:
            advice = suggest(str(path), neighbours)
        raise InputError(f"{path}: there is no such file. {advice}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path}: an experiment file has at most 1 MiB. Is this the right file?")
    return content


def parse(text: str, path: Path, notes: Sequence[str]) -> dict[str, Any]:
    """Parses TOML. An error quotes the line, and says what may be wrong with it.

    `notes` say that the file was not in UTF-8, which is blamed if nothing else explains the error.
    """
    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        line = text.split("\n")[error.lineno - 1]
        hint = _hint(line, error.colno)
        if not hint:
            hint = "".join(f"{note} Save it as UTF-8." for note in notes)
        raise InputError(
            f"{path}, line {error.lineno}: not valid TOML: {error.msg}\n"
            f"  {line.strip():.200}\n{hint}".rstrip()
        ) from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}: {error}") from error


def _is_odd_space(character: str) -> bool:
    return character != " " and unicodedata.category(character) in ("Zs", "Zl", "Zp", "Cf")


def _hint(line: str, column: int) -> str:
    """Returns advice on a common typing mistake in the line, or "" if it shows none."""
    if any(map(_is_odd_space, line[column - 1 : column])):
        return _SPACE_HINT
    if line.lstrip().startswith("```"):
        return "That is a Markdown fence: remove the lines that start with ```."
    if re.search(r'"[^"]*\\', line):
        return PATH_HINT
    if re.search("[\u201c\u201d\u2018\u2019]", line):
        return 'Those are typographic quotes: use plain " ones.'
    outside_strings_and_comments = re.sub(r""""[^"]*"|'[^']*'|#.*""", "", line)
    if any(map(_is_odd_space, outside_strings_and_comments)):
        return _SPACE_HINT
    if re.search(r"=\s*(True|False|TRUE|FALSE)\b", line):
        return "TOML writes true and false in lower case."
    if re.search(r"=\s*-?(\d+,\d|\.\d)", line):
        return "Write a number with a point and a digit before it, such as 0.5."
    if re.search(r"=\s*[A-Za-z]", line):
        return 'Text needs "quotes".'
    return ""


def assignments(table: Mapping[str, Any]) -> list[str]:
    """Writes each key as `key = value`. tomli_w would spread a table or a list over many lines."""
    lines = []
    for key, value in table.items():
        if not key.isascii():
            key = _inline(key)
        lines.append(f"{key} = {_inline(value)}")
    return lines


def _inline(value: Any) -> str:
    """Writes a value on one line. JSON spells all but a table as TOML does."""
    if isinstance(value, dict):
        return "{" + ", ".join(assignments(value)) + "}"
    return json.dumps(value, ensure_ascii=False)
