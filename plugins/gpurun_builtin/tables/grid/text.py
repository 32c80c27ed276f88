"""A table's file as lines of text, whatever its encoding and line ends."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import gpurun
from gpurun_builtin.common import files, wording
from gpurun_builtin.tables.errors import TableError, check_limit

MAX_BYTES = 2 * files.GIB
MAX_LINES = 20_000_000
MAX_CELLS = 1_000_000_000
DELIMITERS = ",;\t|"
SEPARATOR = "\x1f"
"""Never in the lines, so it can stand between cells without quoting."""
_INVISIBLE = "\0\x1a\ufeff\u200b"
"""Padding, DOS's end mark, and zero-width spaces."""
_TERMINAL_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# macOS packs a hidden twin of each file.
_FOLDER_OR_HIDDEN = re.compile(r"/$|(^|/)\.[^./]")


def read_lines(
    path: Path, encoding: str | None, code_page: str | None
) -> tuple[list[str], str | None]:
    """Reads a text file, which may be gzipped or zipped.

    Also returns the encoding that was detected, unless that is UTF-8.
    """
    text, detected = _decode(path, _read_bytes(path), encoding, code_page)
    if detected == "utf_8":
        detected = None
    return as_lines(path, text), detected


def as_lines(path: Path, text: str) -> list[str]:
    """Splits text at any kind of line end, and removes the characters that no editor shows."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace(SEPARATOR, " ")
    for character in _INVISIBLE:
        text = text.replace(character, "")
    text = _TERMINAL_COLOUR.sub("", text)
    check_limit(path, text.count("\n"), MAX_LINES, "lines")
    return text.split("\n")


def _read_bytes(path: Path) -> bytes:
    """Measures the content before it keeps any, so that what is over a limit takes no memory."""
    size = 0
    for chunk in _chunks(path):
        size += len(chunk)
        check_limit(path, max(size, path.stat().st_size), MAX_BYTES, "bytes of text")
    if size > MAX_CELLS:
        _check_lines_and_cells(path)
    return b"".join(_chunks(path))


def _check_lines_and_cells(path: Path) -> None:
    lines = 0
    delimiters = 0
    for chunk in _chunks(path):
        lines += chunk.count(b"\n")
        delimiters += max(map(chunk.count, DELIMITERS.encode()))
    check_limit(path, lines, MAX_LINES, "lines")
    check_limit(path, lines + delimiters, MAX_CELLS, "cells")


def _chunks(path: Path) -> Iterator[bytes]:
    if path.suffix.lower() == ".zip":
        return _unzipped_chunks(path)
    return files.chunks(path)


def _unzipped_chunks(path: Path) -> Iterator[bytes]:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not _FOLDER_OR_HIDDEN.search(name)]
            if len(names) != 1:
                listed = wording.some(names) or "no file"
                raise gpurun.InputError(f"{path} holds {listed}. Unpack it, and name one.")
            check_limit(path, archive.getinfo(names[0]).file_size, MAX_BYTES, "bytes of text")
            with archive.open(names[0]) as file:
                yield from iter(lambda: file.read(2**22), b"")
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise gpurun.InputError(f"{path} can't be unpacked: {error}.") from error


def _decode(
    path: Path, content: bytes, encoding: str | None, code_page: str | None
) -> tuple[str, str | None]:
    """Decodes the file, and words any failure for a table.

    A byte-order mark outranks `encoding`, since a table for `predict` may differ from training's.
    """
    code_pages = [code_page] if code_page else None
    try:
        return gpurun.decode_text(content, encoding, code_pages)
    except gpurun.InputError as error:
        other = f"the run's {code_page}" if code_page else "a common code page"
        raise TableError(
            f"{path} is not text in UTF-8, UTF-16 or {other}. Save the table as CSV in UTF-8.",
            "Or set dataset.encoding.",
        ) from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise TableError(
            f"{path}, line {line}: the text is not valid {encoding}. Save it in that encoding.",
            "Or change dataset.encoding.",
        ) from error
    except (LookupError, ValueError) as error:
        raise gpurun.InputError(f"{error}.", key="dataset.encoding") from error
