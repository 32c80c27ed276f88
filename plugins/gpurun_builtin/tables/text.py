"""A table's file as lines of text, whatever its encoding and line ends."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

import gpurun
from gpurun_builtin.common import files, wording
from gpurun_builtin.tables.errors import TableError, check_limit

MAX_BYTES = 2 * files.GIB
MAX_LINES = 20_000_000
MAX_CELLS = 1_000_000_000
DELIMITERS = ",;\t|"
SEPARATOR = "\x1f"
"""Never in the lines, so it can stand between cells without quoting."""
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def read_lines(path: Path, encoding: str | None, notes: list[str]) -> list[str]:
    return as_lines(path, _decode(path, _read_bytes(path), encoding, notes))


def as_lines(path: Path, text: str) -> list[str]:
    for old, new in (("\r\n", "\n"), ("\r", "\n"), (SEPARATOR, " ")):
        text = text.replace(old, new)
    for invisible in "\0\x1a\ufeff\u200b":  # Padding, DOS's end mark, and zero-width spaces.
        text = text.replace(invisible, "")
    text = re.sub(r"\x1b\[[\d;]*m", "", text)  # Colours, in text copied from a terminal.
    check_limit(path, text.count("\n"), MAX_LINES, "lines")
    return text.split("\n")


def _read_bytes(path: Path) -> bytes:
    chunks = _unzipped if path.suffix.lower() == ".zip" else files.chunks
    # Measured before it is kept, so that what is over a limit takes no memory.
    size = 0
    for chunk in chunks(path):
        size += len(chunk)
        check_limit(path, max(size, path.stat().st_size), MAX_BYTES, "bytes of text")
    if size > MAX_CELLS:
        lines = cells = 0
        for chunk in chunks(path):
            lines += chunk.count(b"\n")
            cells += max(map(chunk.count, DELIMITERS.encode()))
        check_limit(path, lines, MAX_LINES, "lines")
        check_limit(path, lines + cells, MAX_CELLS, "cells")
    return b"".join(chunks(path))


def _unzipped(path: Path) -> Iterator[bytes]:
    try:
        with zipfile.ZipFile(path) as archive:
            # macOS packs a hidden twin of each file.
            names = [n for n in archive.namelist() if not re.search(r"/$|(^|/)\.[^./]", n)]
            if len(names) != 1:
                raise gpurun.InputError(
                    f"{path} holds {wording.some(names) or 'no file'}. Unpack it, and name one."
                )
            check_limit(path, archive.getinfo(names[0]).file_size, MAX_BYTES, "bytes of text")
            with archive.open(names[0]) as file:
                yield from iter(lambda: file.read(2**22), b"")
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise gpurun.InputError(f"{path} can't be unpacked: {error}.") from error


def _decode(path: Path, content: bytes, encoding: str | None, notes: list[str]) -> str:
    # All the readings that are not mostly control characters. The library's own favourite would
    # now and then take UTF-8 that is full of symbols for something else.
    readings = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=2, preemptive_behaviour=False
    )
    match = min(readings, key=lambda reading: reading.encoding != "utf_8", default=None)
    if encoding and not (match and match.bom):  # A table for `predict` may differ from training's.
        return _decode_as(path, content, encoding)
    if match is None:
        raise TableError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save the table as CSV in UTF-8.",
            "Or set dataset.encoding.",
        )
    if match.encoding != "utf_8":
        notes.append(f"{path.name} is not UTF-8: read as {match.encoding} (dataset.encoding).")
    return str(match)


def _decode_as(path: Path, content: bytes, encoding: str) -> str:
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise TableError(
            f"{path}, line {line}: the text is not valid {encoding}. Save it in that encoding.",
            "Or change dataset.encoding.",
        ) from error
    except (LookupError, ValueError) as error:
        raise gpurun.InputError(f"dataset.encoding: {error}.") from error
