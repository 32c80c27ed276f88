"""The files that a model or a data set keeps in the run, such as a tokenizer."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpurun.contract.data import Context
from gpurun.process.context import data_context
from gpurun.store.folder import RunFolder


@dataclass
class KeptFiles:
    """Lends a part the folder `Context.files`, and collects what it leaves there."""

    owner: str
    """The kind of part: a model or a dataset."""
    earlier: RunFolder | None = None
    """The run whose files it begins with."""
    restoring: bool = False
    contents: dict[str, bytes] = field(default_factory=dict)
    """What the latest call has left, by its place in a run's folder."""

    @contextmanager
    def context(self, seed: int, kind: type[Context] = Context, **more: Any) -> Iterator[Context]:
        """Gives a call its Context.

        The folder is a copy, since a new run has none yet and a stored one must not change.
        """
        place = f"files/{self.owner}"
        with tempfile.TemporaryDirectory(prefix="gpurun-") as scratch:
            folder = Path(scratch)
            if self.earlier:
                _copy_files(self.earlier.path / place, folder)
            yield data_context(seed, kind, restoring=self.restoring, files=folder, **more)
            self.contents = {
                f"{place}/{file.relative_to(folder).as_posix()}": file.read_bytes()
                for file in _files_in(folder)
            }


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _copy_files(source: Path, target: Path) -> None:
    """Copies contents alone, so that the copy of a read-only run can be written to."""
    for file in _files_in(source):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
