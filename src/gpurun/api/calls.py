"""What the functions share: their context, the wording of messages, and how a run is named."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

from gpurun.components.registry import discover
from gpurun.config.source import SHORTHANDS, clash, plain
from gpurun.contract import messages, spelling
from gpurun.contract.errors import Error, InputError, Interrupted, RunError
from gpurun.process.context import Observer, RunContext
from gpurun.store import catalog
from gpurun.usercode.importing import modules_restored
from gpurun.views import notebook, text
from gpurun.views.progress import Terminal

_PUBLIC_ERRORS = (InputError, RunError, Interrupted, Error)

PathLike = str | os.PathLike[str]
Settings = Mapping[str, Any]


class Stored(Protocol):
    """A Result or a Study."""

    @property
    def path(self) -> Path | None: ...


Reference = PathLike | Stored


@dataclass
class Call:
    """One call of a public function: where its runs are kept, and what shows its progress."""

    runs_dir: Path
    observer: Observer

    @cached_property
    def context(self) -> RunContext:
        """What a run needs. It loads the plugins, which a look at stored runs can do without."""
        return RunContext(registry=discover(), runs_dir=self.runs_dir, observer=self.observer)

    def find(self, run: Reference) -> Path:
        """Returns the folder of a run or a sweep."""
        return catalog.find(self.runs_dir, reference(run))


def reference(run: Reference) -> str:
    """Returns the id or the path that names a run, as it would be typed for a command."""
    if isinstance(run, str | os.PathLike):
        return os.fspath(run)
    path = getattr(run, "path", None)
    if not isinstance(path, str | os.PathLike):
        raise InputError(f'{run!r:.60} is not a run. Give a Result, an id, a folder or "last".')
    return os.fspath(path)


def references(arguments: Sequence[Any]) -> list[str]:
    """Names each of the runs. A list, or a column of gpurun.runs(), stands for its items."""
    return [reference(run) for run in flattened(arguments)]


def flattened(arguments: Sequence[Any]) -> list[Any]:
    """Returns the arguments, with each list's items in its place."""
    items: list[Any] = []
    for argument in arguments:
        if isinstance(argument, Iterable) and not isinstance(argument, str):
            items += list(argument)
        else:
            items.append(argument)
    return items


@contextmanager
def calling(runs_dir: PathLike | None, quiet: bool = False) -> Iterator[Call]:
    """Surrounds a public function's work: shows its messages, and spells them for Python."""
    observer = _new_observer(quiet)
    call = Call(catalog.runs_dir(runs_dir), observer)
    try:
        with messages.sent_to(observer.show), spelling.for_python(), modules_restored():
            yield call
    except (Error, Interrupted) as error:
        if error.__cause__ is None:
            _hide_traceback_in_ipython(error)
        raise
    finally:
        observer.ended()


def _new_observer(quiet: bool) -> Observer:
    if notebook.is_running():
        return notebook.Notebook(quiet)
    return Terminal(quiet)


def _hide_traceback_in_ipython(error: BaseException) -> None:
    """Makes IPython show the message alone, since gpurun's own frames would tell nothing."""
    public = next(kind for kind in _PUBLIC_ERRORS if isinstance(error, kind))
    lines = [text.printable(f"gpurun.{public.__name__}: {error}")]
    vars(error)["_render_traceback_"] = partial(list, lines)


def optional_path(path: PathLike | None) -> Path | None:
    if path is None:
        return None
    return Path(path)


def given_options(**options: object) -> dict[str, Any]:
    """Returns the keywords that were not left out, as a file would have them."""
    given: dict[str, Any] = plain(options)
    return given


def with_shorthands(overrides: Settings | None, **shorthands: object) -> dict[str, Any]:
    """Adds to the overrides the keys that keywords stand for, such as `device.name` for `device`.

    `shorthands` has None for a keyword that was left out.
    """
    if not isinstance(overrides, Mapping | None):
        raise InputError('give a dict, such as {"train.epochs": 3}', key="overrides")
    combined = dict(overrides or {})
    for name, value in shorthands.items():
        key = SHORTHANDS[name]
        if value is not None and combined.setdefault(key, value) != value:
            raise clash("`overrides`", f"`{name}`", key)
    return combined
