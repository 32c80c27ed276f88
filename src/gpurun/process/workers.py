"""Spawned processes that end when their parent does."""

import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, NamedTuple

from gpurun.contract import spelling
from gpurun.contract.errors import Error, RanOutOfMemory, RunError
from gpurun.process.signals import FROM_KEYBOARD
from gpurun.usercode import by_value

_GRACE_SECONDS = 20
_POLL_SECONDS = 0.5


class _Spawned(NamedTuple):
    process: Any
    connection: Any
    lifeline: Any
    """Closing this asks the worker to stop, on any system and even if this process is killed."""


_started_early: list[_Spawned] = []


def _spawn(preloaded_module: str | None = None) -> _Spawned:
    # A fork would inherit a CUDA context and thread pools that no longer work.
    context = multiprocessing.get_context("spawn")
    connection, workers_connection = context.Pipe()
    workers_lifeline, lifeline = context.Pipe(duplex=False)
    arguments = (workers_connection, workers_lifeline, preloaded_module)
    process = context.Process(target=_serve, args=arguments)
    with by_value.main_hidden():
        process.start()
    workers_connection.close()
    workers_lifeline.close()
    return _Spawned(process, connection, lifeline)


@contextmanager
def starting_early(preloaded_module: str) -> Iterator[None]:
    """Starts the next Worker's process now, to import a module while the caller imports its own."""
    _started_early.append(_spawn(preloaded_module))
    try:
        yield
    finally:
        if _started_early:
            unused = _started_early.pop()
            unused.process.kill()
            unused.process.join()
            unused.connection.close()
            unused.lifeline.close()


class Worker:
    """Provisional: a long-lived process that runs one call at a time, for executors."""

    is_retiring: ClassVar[bool] = False
    """Whether the process that reads this has called `retire`."""

    @classmethod
    def retire(cls) -> None:
        """Marks the calling process as unfit for more work. A worker ends after its reply."""
        cls.is_retiring = True

    def __init__(self) -> None:
        spawned = _started_early.pop() if _started_early else _spawn()
        self._process, self._connection, self._lifeline = spawned

    @property
    def is_alive(self) -> bool:
        return bool(self._process.is_alive())

    def submit(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Starts a call in the worker, and returns without waiting for it."""
        request = (function, arguments, spelling.is_python())
        try:
            self._connection.send_bytes(by_value.dumps(request))
        except OSError:
            # It has died, which `result` reports.
            return

    def result(self) -> Any:
        """Waits for the call. Raises its error, or a RunError if the process died."""
        try:
            Worker.wait([self])
            if not self._connection.poll():
                raise EOFError
            value, error, is_retiring = self._connection.recv()
        except (EOFError, OSError):
            self._await_end(time.monotonic() + _GRACE_SECONDS)
            raise describe_death(self._process.exitcode or 0) from None
        if is_retiring:
            Worker.stop([self])
        if error:
            raise error
        return value

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a call in the worker, and returns its result."""
        self.submit(function, *arguments)
        return self.result()

    @staticmethod
    def wait(workers: Iterable["Worker"]) -> list["Worker"]:
        """Waits until some of the workers have a result or have died, and returns those."""
        by_connection: dict[Any, Worker] = {worker._connection: worker for worker in workers}
        while True:
            ready = multiprocessing.connection.wait(by_connection, _POLL_SECONDS)
            done = []
            for connection, worker in by_connection.items():
                # A dead worker's own children can keep its end of the pipe open.
                if connection in ready or not worker.is_alive:
                    done.append(worker)
            if done:
                return done

    def _await_end(self, deadline: float) -> None:
        while self.is_alive and time.monotonic() < deadline:
            self._process.join(_POLL_SECONDS)

    @staticmethod
    def stop(workers: Iterable["Worker"]) -> None:
        """Ends the workers. A run in progress gets time to save, unless Ctrl-C comes again."""
        everyone = list(workers)
        deadline = time.monotonic() + _GRACE_SECONDS
        try:
            for worker in everyone:
                worker._connection.close()
                worker._lifeline.close()
            for worker in everyone:
                worker._await_end(deadline)
        finally:
            for worker in everyone:
                worker._process.kill()
                worker._process.join()


def kill(worker: Worker) -> None:
    """Ends a worker at once, also while another thread waits for its result."""
    worker._process.kill()


def describe_death(status: int) -> RunError:
    """Returns the error for a process's exit status, which is negative after a signal."""
    if status >= 0:
        return RunError(f"its process exited with status {status}")
    killed = f"its process was killed by signal {-status} ({signal.strsignal(-status)})"
    if status == -9:
        return RanOutOfMemory(f"{killed}, as when memory runs out")
    return RunError(killed)


def _serve(connection: Any, lifeline: Any, preloaded_module: str | None) -> None:
    """Answers the parent's calls until it closes the connection. This is a worker's main loop."""
    # A keystroke reaches the whole process group, and the parent decides what stops.
    for number in FROM_KEYBOARD:
        signal.signal(number, signal.SIG_IGN)
    # Standard output is for the parent's result.
    os.dup2(2, 1)
    threading.Thread(target=_follow_parent, args=(lifeline,), daemon=True).start()
    if preloaded_module:
        # An import makes no garbage to speak of, so looking for some is wasted time.
        gc.disable()
        importlib.import_module(preloaded_module)
        gc.freeze()
        gc.enable()
    try:
        while True:
            _answer_one_call(connection)
    except (EOFError, OSError):
        os._exit(0)


def _answer_one_call(connection: Any) -> None:
    """Receives a call, runs it and replies.

    Its variables end with it. In the loop, an error's traceback would keep a model in memory
    through the next call.
    """
    function, arguments, is_python = connection.recv()
    value, error = _run(function, arguments, is_python)
    try:
        connection.send_bytes(by_value.dumps((value, error, Worker.is_retiring)))
    finally:
        # The traceback leads back to this frame, and only the collector would free that cycle.
        del error


def _run(
    function: Callable[..., Any], arguments: Iterable[Any], is_python: bool
) -> tuple[Any, Error | None]:
    """Runs one call, with messages spelled as the parent spells them."""
    from gpurun.process.explain import explain

    with spelling.for_python(is_python):
        try:
            return function(*arguments), None
        except (Exception, SystemExit) as error:
            return None, explain(error)
        finally:
            sys.stdout.flush()


def _follow_parent(lifeline: Any) -> None:
    """Stops this worker once the parent closes the lifeline or dies: gently, and then by force."""
    with suppress(EOFError, OSError):
        lifeline.recv()
    signal.raise_signal(signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)
