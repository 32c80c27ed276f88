"""Python's hash seed, which decides the order of a set of strings.

A vocabulary that is made from a set comes back the same only under the same seed, and only a new
process can be given one.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from gpurun.process.signals import FROM_KEYBOARD

VARIABLE = "PYTHONHASHSEED"
USUAL = "0"
_LAUNCHER_VARIABLE = "GPURUN_LAUNCHER_PID"


class Relaunch(BaseException):
    """Unwinds the command, which then starts again under this seed."""

    def __init__(self, seed: str) -> None:
        super().__init__(seed)
        self.seed = seed


def sample() -> str:
    """Returns what shows the seed that is in force. The variable may have been set too late."""
    return str(hash("gpurun"))


def given() -> str | None:
    """Returns the seed that the environment names, which a new process would get."""
    seed = os.environ.get(VARIABLE, "")
    return seed if seed.isdecimal() else None


def for_workers() -> str:
    return given() or USUAL


def relaunch(seed: str) -> NoReturn:
    """Runs this process's command line again, under the seed."""
    command = [sys.executable, *sys.orig_argv[1:]]
    environment = os.environ | {VARIABLE: seed}
    sys.stdout.flush()
    if os.name != "nt":
        os.execve(sys.executable, command, environment)
    # Windows cannot replace a process. A keystroke reaches both, and is the child's to handle.
    for number in FROM_KEYBOARD:
        signal.signal(number, lambda *_: None)
    sys.exit(subprocess.call(command, env=environment | {_LAUNCHER_VARIABLE: str(os.getpid())}))


def end_with_the_launcher() -> None:
    """Makes a process that `relaunch` has started on Windows end if its parent is killed."""
    launcher = os.environ.pop(_LAUNCHER_VARIABLE, None)
    if not launcher:
        return
    import psutil

    def wait_and_exit() -> None:
        psutil.Process(int(launcher)).wait()
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()


@contextmanager
def for_children(seed: str) -> Iterator[None]:
    """Gives this seed to the processes that start inside."""
    before = os.environ.get(VARIABLE)
    os.environ[VARIABLE] = seed
    try:
        yield
    finally:
        if before is None:
            del os.environ[VARIABLE]
        else:
            os.environ[VARIABLE] = before
