"""Reads an experiment file as people save and type it, and explains its syntax errors."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import charset_normalizer
import tomli

from gpurun.contract.errors import InputError, suggest

MAX_FILE_BYTES = 1 << 20
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
PATH_HINT = "A backslash in double quotes starts an escape: put a Windows path in 'single quotes'."
_SPACE_HINT = "The line holds a no-break or other special space: type it again with plain spaces."


def read_text(path: Path) -> tuple[str, str]:
    """The file's text, and the encoding that it was in."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        beside = [str(other) for other in path.parent.glob("*.toml")]
        way_out = suggest(str(path), beside) if beside else "`gpurun new experiment` writes one."
        raise InputError(f"{path}: there is no such file. {way_out}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    if len(raw) > MAX_FILE_BYTES:
        raise InputError(f"{path}: an experiment file has at most 1 MiB. Is this the right file?")
    # All the readings that are not mostly control characters. The library's own favourite would
    # now and then take UTF-8 that is full of symbols for something else.
    readings = charset_normalizer.from_bytes(
        raw, cp_isolation=_ENCODINGS, threshold=2, preemptive_behaviour=False
    )
    match = min(readings, key=lambda reading: reading.encoding != "utf_8", default=None)
    if match is None:
        raise InputError(f"{path}: this is not text in a known encoding. Save it as UTF-8.")
    return re.sub("\r\n?", "\n", str(match)), match.encoding


def parse(text: str, path: Path, notes: Sequence[str]) -> dict[str, Any]:
    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        line = text.split("\n")[error.lineno - 1]
        hint = _hint(line, error.colno) or "".join(f"{note} Save it as UTF-8." for note in notes)
        raise InputError(
            f"{path}, line {error.lineno}: not valid TOML: {error.msg}\n"
            f"  {line.strip():.200}\n{hint}".rstrip()
        ) from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}: {error}") from error


def _is_odd_space(character: str) -> bool:
    return character != " " and unicodedata.category(character) in ("Zs", "Zl", "Zp", "Cf")


def _hint(line: str, column: int) -> str:
    if any(map(_is_odd_space, line[column - 1 : column])):
        return _SPACE_HINT
    if line.lstrip().startswith("```"):
        return "That is a Markdown fence: remove the lines that start with ```."
    if re.search(r'"[^"]*\\', line):
        return PATH_HINT
    if re.search("[\u201c\u201d\u2018\u2019]", line):
        return 'Those are typographic quotes: use plain " ones.'
    if any(map(_is_odd_space, re.sub(r""""[^"]*"|'[^']*'|#.*""", "", line))):
        return _SPACE_HINT
    if re.search(r"=\s*(True|False|TRUE|FALSE)\b", line):
        return "TOML writes true and false in lower case."
    if re.search(r"=\s*-?(\d+,\d|\.\d)", line):
        return "Write a number with a point and a digit before it, such as 0.5."
    if re.search(r"=\s*[A-Za-z]", line):
        return 'Text needs "quotes".'
    return ""
