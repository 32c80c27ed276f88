"""Finds what other runs and sweeps read from a run's folder, so that `rm` can spare it."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gpurun.contract.errors import InputError
from gpurun.contract.messages import warn
from gpurun.store import catalog
from gpurun.store.records import RunOrSweep, RunRecord, SweepRecord
from gpurun.usercode.moving import relocated

_FREE_TEXT = ("tags", "note")


class Need(NamedTuple):
    """A file or a folder that a run or a sweep names."""

    reader: RunOrSweep
    key: str
    """The setting that names it, or the link that leads to it."""
    path: Path

    @property
    def is_past(self) -> bool:
        """Whether it is a finished run's start_from, which that no longer reads."""
        return self.key == "start_from" and not is_unfinished(self.reader)


def is_unfinished(record: RunOrSweep) -> bool:
    return record.status != "finished" or catalog.is_running(record)


def find(roots: Iterable[Path]) -> list[Need]:
    """Returns the needs of every run, sweep and trial in these runs folders."""
    needs: list[Need] = []
    for root in roots:
        finder = _Finder(root)
        for record in _records_in(root):
            needs += finder.needs_of(record)
    return needs


def _records_in(root: Path) -> Iterator[RunOrSweep]:
    records, problems = catalog.listing(root)
    for problem in problems:
        warn(f"cannot tell what this run needs: {problem}")
    for record in records:
        yield record
        if isinstance(record, SweepRecord):
            yield from catalog.listing(Path(record.path))[0]


class _Finder:
    """Finds a run's needs. It tries each setting as a path or an id, since any may be one."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._found_runs: dict[str, list[Path]] = {}

    def needs_of(self, record: RunOrSweep) -> Iterator[Need]:
        folder = Path(record.path)
        settings = record.experiment if isinstance(record, RunRecord) else record.plan
        if record.moved_from:
            settings = relocated(settings, folder)
        texts = list(_texts(settings, key=""))
        bases = {self._root.parent, Path.cwd()}
        if isinstance(record, SweepRecord):
            # A plan keeps its paths as they were written, and the folders that they start from.
            bases.update(Path(text) for _, text in texts if Path(text).is_absolute())
        for key, text in texts:
            # A finished sweep's trials have all that it needs.
            if key == "start_from" or isinstance(record, RunRecord) or is_unfinished(record):
                for path in self._paths(key, text, bases):
                    yield Need(record, key, path)
        with suppress(OSError):
            for link in filter(Path.is_symlink, folder.iterdir()):
                yield Need(record, f"link {link.name}", _real(link))

    def _paths(self, key: str, text: str, bases: Iterable[Path]) -> list[Path]:
        """Returns what a setting may stand for. A plain word, as "relu", names no run by chance."""
        if text.startswith("--"):
            text = text.partition("=")[2]
        is_a_start = key == "start_from" and text != "last"
        paths = []
        if is_a_start or re.search(r"[/\\]", text):
            # ValueError is for text that no path can hold.
            with suppress(ValueError, OSError, RuntimeError):
                paths += [_real(base / Path(text).expanduser()) for base in bases]
        if is_a_start or catalog.is_generated(text):
            paths += self._runs_named(text)
        return list(dict.fromkeys(paths))

    def _runs_named(self, reference: str) -> list[Path]:
        if reference not in self._found_runs:
            self._found_runs[reference] = []
            with suppress(InputError):
                self._found_runs[reference] = [_real(catalog.find(self._root, reference))]
        return self._found_runs[reference]


def _real(path: Path) -> Path:
    # Path.resolve raises for a loop of links before Python 3.13.
    return Path(os.path.realpath(path))


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Yields each text in stored settings with its dotted key, or "start_from" for any of those."""
    last_word = key.rpartition(".")[2]
    if last_word in _FREE_TEXT:
        return
    if isinstance(value, str):
        yield ("start_from" if last_word == "start_from" else key), value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, key)
    elif isinstance(value, dict):
        for name, item in value.items():
            if name in ("value", "text") and isinstance(value.get("key"), str):
                # A sweep stores an override beside its key.
                yield from _texts(item, value["key"])
            else:
                yield from _texts(item, f"{key}.{name}".lstrip("."))
