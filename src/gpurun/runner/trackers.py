"""Passes a run's events on to its trackers, such as TensorBoard. No step waits for them.

Each kind of tracker has a process of its own, which this process's runs share. In a thread, a
tracker's library could draw from the random generators that the training uses.
"""

import multiprocessing
import multiprocessing.util
import os
import queue
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpurun.config.parts import Part
from gpurun.contract.errors import Error
from gpurun.contract.messages import warn
from gpurun.process import workers
from gpurun.process.workers import Worker
from gpurun.runner import tracker_process
from gpurun.usercode import by_value

PATIENCE_SECONDS = 60
"""At a run's end, how long a tracker may take over one call."""
PATIENCE_WHEN_STOPPED_SECONDS = 10
"""After a stop request, how long it may take over one call, or over all that are left."""
_MOST_WAITING_BYTES = 256 << 20
_POLL_SECONDS = 0.01


class _Channel:
    """A tracker's process, and the thread that hands it one call after another."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self.busy_since: float | None = None
        """When the call began that the tracker is working on."""
        self._calls: queue.SimpleQueue[tuple[_Link, bytes] | None] = queue.SimpleQueue()
        this_process = multiprocessing.current_process()
        was_daemon = this_process.daemon
        # A daemon, such as a Pool's worker, may have no child. This one ends with its parent.
        this_process.daemon = False
        try:
            self._worker = Worker()
        finally:
            this_process.daemon = was_daemon
        # Or multiprocessing would wait for the process at exit.
        multiprocessing.util.Finalize(None, self.close, ("the program has ended",), exitpriority=0)
        threading.Thread(target=self._hand_over, daemon=True).start()

    @property
    def is_open(self) -> bool:
        return not self.failure and self._worker.is_alive

    def put(self, link: "_Link", call: bytes) -> None:
        link.sent_bytes += len(call)
        self._calls.put((link, call))

    def close(self, reason: str) -> None:
        """Ends the process, and with it the tracking of every run that shares it."""
        self.failure = self.failure or reason
        self._calls.put(None)
        workers.kill(self._worker)

    def _hand_over(self) -> None:
        for link, call in iter(self._calls.get, None):
            self.busy_since = time.monotonic()
            try:
                if not link.failure:
                    link.failure = self._worker.call(tracker_process.perform, call)
            except Error as error:
                self.failure = self.failure or str(error)
                return
            self.busy_since = None
            link.done_bytes += len(call)


_channels: dict[tuple[int, str], _Channel] = {}
"""By this process's id, since a fork has none of the threads, and the tracker's full name."""


@dataclass(eq=False)
class _Link:
    """One tracker of one run."""

    part: Part
    channel: _Channel
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    failure: str | None = None
    sent_bytes: int = 0
    done_bytes: int = 0

    @property
    def waiting_bytes(self) -> int:
        return self.sent_bytes - self.done_bytes

    def send(self, method: str, *arguments: Any) -> None:
        self.channel.put(self, by_value.dumps((self.token, method, arguments)))


class Trackers:
    """A run's trackers. One that fails costs a warning, and is not called again."""

    def __init__(self, parts: Iterable[Part], silent: set[str]) -> None:
        """Starts the trackers, apart from the `silent` ones, which have stopped answering."""
        self.warnings: list[str] = []
        self._silent = silent
        self._links: list[_Link] = []
        for part in parts:
            if part.entry.full_name in silent:
                self._warn(part, "it stopped answering in an earlier trial")
                continue
            try:
                self._links.append(_open(part))
            except Exception as error:
                self._warn(part, str(error))

    def call(self, method: str, *arguments: Any) -> None:
        """Queues a call of each tracker's method."""
        self._drop_failed()
        for link in self._links:
            link.send(method, *arguments)
            if link.waiting_bytes > _MOST_WAITING_BYTES:
                link.failure = f"it has fallen {_MOST_WAITING_BYTES >> 20} MB behind"

    def wait(self, is_stopped: Callable[[], bool]) -> None:
        """Lets the trackers take the calls that are left, and gives up on one that does not."""
        began = time.monotonic()
        self._drop_failed()
        while any(link.waiting_bytes for link in self._links):
            time.sleep(_POLL_SECONDS)
            for link in self._links:
                patience = PATIENCE_SECONDS
                since = link.channel.busy_since or time.monotonic()
                if is_stopped():
                    patience = PATIENCE_WHEN_STOPPED_SECONDS
                    since = min(since, began)
                if link.waiting_bytes and time.monotonic() - since > patience:
                    link.channel.close(f"it did not answer within {patience} s")
                    self._silent.add(link.part.entry.full_name)
            self._drop_failed()
        self._drop_failed()

    def _drop_failed(self) -> None:
        for link in list(self._links):
            failure = link.failure or link.channel.failure
            if failure:
                self._links.remove(link)
                self._warn(link.part, failure)

    def _warn(self, part: Part, failure: str) -> None:
        text = f"The tracker {part.name!r} failed, and the run goes on without it: {failure}"
        self.warnings.append(text)
        warn(text)


def _open(part: Part) -> _Link:
    """Has the tracker built in its process, with this one's environment, folder and path."""
    part.require_secrets()
    pickled_part = by_value.dumps(part)
    key = (os.getpid(), part.entry.full_name)
    if key not in _channels or not _channels[key].is_open:
        with suppress(KeyError):
            _channels[key].close("its process has ended")
        _channels[key] = _Channel()
    link = _Link(part, _channels[key])
    link.send("build", pickled_part, dict(os.environ), str(Path.cwd()), list(sys.path))
    return link
