"""Handles the signals that ask a process to stop, such as Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from gpurun.contract.errors import Interrupted


def _available(*names: str) -> set[int]:
    """Returns the numbers of those signals that this system has."""
    return {getattr(signal, name) for name in names if hasattr(signal, name)}


# Ctrl-C, and Windows' Ctrl-Break. They reach every process of the terminal.
FROM_KEYBOARD = _available("SIGINT", "SIGBREAK")
# A closed terminal sends SIGHUP, and batch schedulers warn of a time limit with SIGUSR1 or SIGUSR2.
# Windows has none of these three.
STOPPING = FROM_KEYBOARD | _available("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


@dataclass
class Stop:
    """A request to stop, which the work looks at when it can save."""

    signal_number: int = 0
    """0 until a stop is asked for."""


@contextmanager
def deferred() -> Iterator[Stop]:
    """Turns the stopping signals into a request to stop. A second keystroke does not wait."""
    stop = Stop()

    def handle(number: int, frame: object) -> None:
        if number in FROM_KEYBOARD and stop.signal_number in FROM_KEYBOARD:
            raise KeyboardInterrupt
        if not stop.signal_number:
            stop.signal_number = number

    with _handled_by(handle):
        yield stop


@contextmanager
def raising() -> Iterator[None]:
    """Makes each stopping signal unwind like Ctrl-C, for a process whose workers do the saving."""

    def handle(number: int, frame: object) -> None:
        raise Interrupted("", number)

    with _handled_by(handle):
        yield


@contextmanager
def _handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Handles the stopping signals inside the block, if this is the main thread.

    A signal that is ignored, as under nohup, or that C code handles, is left alone.
    """
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in STOPPING:
                earlier = signal.getsignal(number)
                if earlier not in (signal.SIG_IGN, None):
                    undo.callback(signal.signal, number, earlier)
                    signal.signal(number, handler)
        yield
