"""Reads and writes metrics.jsonl, a line at a time: a long run's has millions of them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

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
    """Yields the history's lines, without any that a crash has cut short."""
    for raw in _raw_lines(path):
        line = _parse(raw, path)
        if line:
            yield line


def last_step(path: Path) -> int:
    """Returns the step of the last whole line, or 0 if there is none near the file's end."""
    with _opened(path) as file:
        size = file.seek(0, os.SEEK_END)
        for count in _TAIL_BYTES:
            file.seek(max(0, size - count))
            tail = file.read(count).rsplit(b"\n", _TAIL_LINES)
            for raw in reversed(tail):
                line = _parse(raw, path)
                if line:
                    return line.step
    return 0


def cut(path: Path, last_step: int) -> None:
    """Drops the damaged lines, and those after `last_step`, which a resume logs again."""
    with saving.replacing(path) as unfinished, unfinished.open("wb") as kept:
        for raw in _raw_lines(path):
            # Parsing every line would take several times as long.
            match = _AS_APPENDED.fullmatch(raw)
            if match and int(match[1]) <= last_step:
                kept.write(raw)
                continue
            line = _parse(raw, path)
            if line and line.step <= last_step:
                kept.write(saving.json_line(line.as_json()))


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    """Opens the history to read. A missing file reads as an empty one."""
    try:
        if path.is_file():
            with path.open("rb") as file:
                yield file
        else:
            yield BytesIO()
    except OSError as error:
        raise files.unreadable(path, error.strerror) from error


def _raw_lines(path: Path) -> Iterator[bytes]:
    with _opened(path) as file:
        # A damaged file may have no line breaks at all.
        yield from iter(partial(file.readline, _MAX_LINE_BYTES), b"")


def _parse(raw: bytes, path: Path) -> HistoryLine | None:
    """Parses one line, or returns None if it is damaged."""
    try:
        line: HistoryLine = HistoryLine.__pydantic_validator__.validate_json(raw)
    except ValueError:
        if b'"format"' in raw:
            return _parse_leniently(raw, path)
        return None
    if line.format != files.FORMAT:
        files.check_format(line.format, path)
    return line


def _parse_leniently(raw: bytes, path: Path) -> HistoryLine | None:
    """Parses a line that the quick parser refused.

    An editor may have put a byte order mark first, and a newer format may have other fields.
    """
    with suppress(ValueError):
        stored = files.parse_json(raw)
        if isinstance(stored, dict) and type(stored.get("format")) is int:
            files.check_format(stored["format"], path)
        return HistoryLine.model_validate(stored)
    return None
