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
    owner: str
    """The kind of part: a model or a dataset."""
    earlier: RunFolder | None = None
    """The run whose files it begins with."""
    restoring: bool = False
    contents: dict[str, bytes] = field(default_factory=dict)
    """What the latest call has left, by its place in a run's folder."""

    @contextmanager
    def context(self, seed: int, kind: type[Context] = Context, **more: Any) -> Iterator[Context]:
        """The call gets a copy: a new run has no folder yet, and a stored one must not change."""
        place = f"files/{self.owner}"
        with tempfile.TemporaryDirectory(prefix="gpurun-") as scratch:
            folder = Path(scratch)
            if self.earlier and (stored := self.earlier.path / place).is_dir():
                for file in filter(Path.is_file, stored.rglob("*")):
                    (copy := folder / file.relative_to(stored)).parent.mkdir(
                        parents=True, exist_ok=True
                    )
                    shutil.copyfile(file, copy)
            yield data_context(seed, kind, restoring=self.restoring, files=folder, **more)
            self.contents = {
                f"{place}/{file.relative_to(folder).as_posix()}": file.read_bytes()
                for file in sorted(filter(Path.is_file, folder.rglob("*")))
            }
