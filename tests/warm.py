"""Real processes that start at once: forks of a server which has imported torch.

A new interpreter takes seconds for that. A test marked `cold` gets new interpreters all the same.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

IS_POSSIBLE = sys.platform == "linux"
is_on = False

if IS_POSSIBLE:
    _base = multiprocessing.get_context("forkserver")
    _base.set_forkserver_preload(["gpurun.runner.run", "torch._dynamo", "pandas"])
else:
    # Windows has no fork server, and the classes below are not used.
    _base = multiprocessing.get_context("spawn")


class _Process(_base.Process):
    """With the environment that a spawned one would inherit."""

    def start(self):
        self._environment = dict(os.environ)
        super().start()

    def run(self):
        os.environ.clear()
        os.environ.update(self._environment)
        super().run()


class Context(type(_base)):
    Process = _Process


def _command(arguments, folder):
    from gpurun.cli import main

    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (1, 2):
        os.dup2(os.open(f"{folder}/{number}", os.O_WRONLY | os.O_CREAT), number)
    sys.argv = ["gpurun", *arguments]
    sys.orig_argv = [sys.executable, "-m", *sys.argv]
    main()


class Command:
    """The gpurun command, with as much of Popen as the tests use."""

    def __init__(self, arguments):
        self._folder = tempfile.TemporaryDirectory()
        self._process = _Process(target=_command, args=(arguments, self._folder.name))
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        psutil.Process(self.pid).send_signal(number)

    def communicate(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("gpurun", timeout)
        return tuple(Path(self._folder.name, name).read_text() for name in "12")
