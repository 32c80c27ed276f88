"""The errors that gpurun can explain, and helpers that word them."""

import difflib
import importlib
import signal
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Self, TypeVar

_MOST_CHOICES = 30
_MOST_NAMED = 5

SomeError = TypeVar("SomeError", bound="Error")


class Error(Exception):
    """A failure that gpurun can explain. The message names the cause and the way out.

    It is shown as `place: key: problem`. The parts stay apart until then, so that the command line
    can name the flag that set the key, in place of the file.
    """

    exit_status = 1
    key: str | None = None
    """The experiment's key that is at fault, such as "train.epochs"."""
    places: tuple[str, ...] = ()
    """Where it happened, such as the experiment's file. The outermost comes first."""

    def __init__(self, *args: object, key: str | None = None) -> None:
        super().__init__(*args)
        self.key = key

    def __str__(self) -> str:
        parts = (*self.places, self.key, super().__str__())
        return ": ".join(str(part) for part in parts if part)

    def at(self, place: str) -> Self:
        """Adds a place in front of the others, unless it is among them."""
        if place not in self.places:
            self.places = (place, *self.places)
        return self

    def as_a(self, kind: type[SomeError]) -> SomeError:
        """Returns an error of another class with the same message."""
        error = kind(super().__str__(), key=self.key)
        error.places = self.places
        return error

    def add_line(self, line: str) -> None:
        """Adds a line to the end of the message."""
        self.args = (f"{super().__str__()}\n{line}",)


class InputError(Error):
    """The experiment, the data or the call is wrong."""

    exit_status = 2


class RunError(Error):
    """The input looked right, and the work failed."""


class OutOfMemory(Error):
    """The work does not fit this machine, which bench and sweep count as a result."""


class TooLarge(OutOfMemory, InputError):
    """Memory ran out, or would, while the run was being built."""


class RanOutOfMemory(OutOfMemory, RunError):
    """Memory ran out during the work."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work, which was saved. Not an Error, so `except` loops still stop."""

    def __init__(self, message: str, signal_number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def counted(count: int, noun: str) -> str:
    """Writes a count with its noun: 1 trial, 2 trials."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def some_of(names: Sequence[str], most: int = _MOST_NAMED) -> str:
    """Lists the first few names, and counts the rest."""
    listed = ", ".join(names[:most])
    if len(names) > most:
        listed += f" and {len(names) - most:,} more"
    return listed


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the closest choice, or else lists them."""
    names = sorted(choices)
    by_lower_case = {name.lower(): name for name in names}
    close = difflib.get_close_matches(wrong.lower(), by_lower_case, n=1)
    if close:
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    if not names:
        return "There are none to choose from."
    if len(names) > _MOST_CHOICES:
        return f"Choose from: {', '.join(names[:_MOST_CHOICES])}, ..."
    return f"Choose from: {', '.join(names)}."


def require(library: str, purpose: str) -> ModuleType:
    """Imports an optional library, or says how to install it."""
    try:
        return importlib.import_module(library)
    except ModuleNotFoundError as error:
        if error.name != library:
            raise
        raise InputError(f"{purpose} needs {library}: pip install {library}") from error
