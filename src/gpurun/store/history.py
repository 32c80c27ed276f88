"""metrics.jsonl, which is never read whole: a long run's has millions of lines."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from gpurun.contract.errors import InputError
from gpurun.store import files, saving
from gpurun.store.records import HistoryLine, Metrics

_MAX_LINE_BYTES = 16 << 20
_TAIL_BYTES = (16 << 10, 4 << 20)
_TAIL_LINES = 1000
_AS_APPENDED = re.compile(rb'\{"format": %d, "step": (\d{1,18}), .*\}\}\n' % files.FORMAT)


def append(path: Path, step: int, epoch: int, metrics: Metrics) -> None:
    line = {"format": files.FORMAT, "step": step, "epoch": epoch, "metrics": metrics}
    with saving.writing(path), path.open("ab") as file:
        file.write(saving.json_line(line))


def lines(path: Path) -> Iterator[HistoryLine]:
    """A line cut by a crash is left out."""
    return (line for text in _texts(path) if (line := _parsed(text, path)))


def last_step(path: Path) -> int:
    """That of the last whole line, or 0 if there is none near the file's end."""
    with _opened(path) as file:
        size = file.seek(0, os.SEEK_END)
        for count in _TAIL_BYTES:
            file.seek(max(0, size - count))
            for text in reversed(file.read(count).rsplit(b"\n", _TAIL_LINES)):
                if line := _parsed(text, path):
                    return line.step
    return 0


def cut(path: Path, last_step: int) -> None:
    with saving.replacing(path) as unfinished, unfinished.open("wb") as kept:
        for text in _texts(path):
            # Parsing every line would take several times as long.
            if (usual := _AS_APPENDED.fullmatch(text)) and int(usual[1]) <= last_step:
                kept.write(text)
            elif (line := _parsed(text, path)) and line.step <= last_step:
                kept.write(saving.json_line(line.as_json()))


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") if path.is_file() else BytesIO() as file:
            yield file
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error


def _texts(path: Path) -> Iterator[bytes]:
    with _opened(path) as file:
        # A damaged file may have no line breaks at all.
        yield from iter(partial(file.readline, _MAX_LINE_BYTES), b"")


def _parsed(text: bytes, path: Path) -> HistoryLine | None:
    try:
        line: HistoryLine = HistoryLine.__pydantic_validator__.validate_json(text)
    except ValueError:
        return _parsed_leniently(text, path) if b'"format"' in text else None
    if line.format != files.FORMAT:
        files.check_format(line.format, path)
    return line


def _parsed_leniently(text: bytes, path: Path) -> HistoryLine | None:
    """An editor may have put a byte order mark first, and a newer format may have other fields."""
    with suppress(ValueError):
        stored = files.parse_json(text)
        if isinstance(stored, dict) and type(stored.get("format")) is int:
            files.check_format(stored["format"], path)
        return HistoryLine.model_validate(stored)
    return None
