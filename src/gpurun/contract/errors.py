import difflib
import importlib
import signal
from collections.abc import Iterable
from types import ModuleType


class Error(Exception):
    """A failure that gpurun can explain. The message names the cause and the way out."""

    exit_status = 1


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


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or else lists them."""
    names = sorted(choices)
    by_lower_case = {name.lower(): name for name in names}
    if close := difflib.get_close_matches(wrong.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    if not names:
        return "There are none to choose from."
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else '.'}"


def require(library: str, purpose: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(library)
    except ModuleNotFoundError as error:
        if error.name != library:
            raise
        raise InputError(f"{purpose} needs {library}: pip install {library}") from error
