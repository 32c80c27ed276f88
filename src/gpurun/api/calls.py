"""What the functions share: their context, the wording of messages, and how a run is named."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

from gpurun.components.registry import discover
from gpurun.contract import messages, spelling
from gpurun.contract.errors import Error, InputError, Interrupted
from gpurun.process.context import Observer, RunContext
from gpurun.store import catalog
from gpurun.views import notebook, text
from gpurun.views.keywords import as_keywords
from gpurun.views.progress import Terminal

PathLike = str | os.PathLike[str]
Settings = Mapping[str, Any]


class Stored(Protocol):
    """A Result or a Study."""

    @property
    def path(self) -> Path | None: ...


Reference = PathLike | Stored


@dataclass
class Call:
    runs_dir: Path
    observer: Observer
    unstored: list[str] = field(default_factory=list)
    """The keywords that a resume would need."""

    @cached_property
    def context(self) -> RunContext:
        """Loads the plugins, which a look at stored runs can do without."""
        return RunContext(registry=discover(), runs_dir=self.runs_dir, observer=self.observer)

    def find(self, run: Reference) -> Path:
        return catalog.find(self.runs_dir, reference(run))


def reference(run: Reference) -> str:
    place = run if isinstance(run, str | os.PathLike) else getattr(run, "path", None)
    if not isinstance(place, str | os.PathLike):
        raise InputError(f'{run!r:.60} is not a run. Give a Result, an id, a folder or "last".')
    return os.fspath(place)


@contextmanager
def calling(runs_dir: PathLike | None, quiet: bool = False) -> Iterator[Call]:
    kind = notebook.Notebook if notebook.is_running() else Terminal
    observer = kind(quiet, as_keywords)
    call = Call(catalog.runs_dir(runs_dir), observer)
    try:
        with messages.sent_to(observer.show), spelling.for_python():
            yield call
    except (Error, Interrupted) as error:
        error.args = (as_keywords(Exception.__str__(error), call.unstored),)
        message = str(error)
        if error.__cause__ is None:
            # IPython then shows the message alone. gpurun's own frames would tell nothing.
            lines = [text.printable(f"gpurun.{type(error).__name__}: {message}")]
            vars(error)["_render_traceback_"] = partial(list, lines)
        raise
    finally:
        observer.ended()


def with_shorthands(overrides: Settings | None, shorthands: Settings) -> dict[str, Any]:
    """`shorthands` has the keys that keywords stand for, with None where one was left out."""
    if not isinstance(overrides, Mapping | None):
        raise InputError('overrides: give a dict, such as {"train.epochs": 3}')
    return {**(overrides or {}), **{k: v for k, v in shorthands.items() if v is not None}}
